"""The `hcgnet` command: argument parsing, with one module for each subcommand."""
