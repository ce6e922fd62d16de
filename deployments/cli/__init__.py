"""The `headrace` command. Commands import their heavy dependencies late, so that `--help` is quick."""
