"""The files that `init` writes: a bench for an add-on, and a CI workflow."""
