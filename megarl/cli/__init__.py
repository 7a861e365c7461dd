"""The `megarl` command, with one module for each subcommand."""
