"""Import and export: captures, external runs, fixtures and ATIF."""
