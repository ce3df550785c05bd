"""One module per subcommand, each defining `command`. Other packages are imported lazily to keep `--help` fast."""
