"""One pure decoder per model protocol, and the prices of models."""
