"""The Cursor client."""
