"""The `headrace` command.

Each command imports its heavy dependencies only when it runs, so that `--help` is quick.
"""
