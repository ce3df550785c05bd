"""User files (benches, scenarios and scripts), and the selection of runs from them."""
