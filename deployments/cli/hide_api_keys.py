"""Overwrites API keys in this process's command line.

Every user of the machine can read a command line, as `ps` does. Ray would also copy
it into a cluster's list of jobs.
"""

import ctypes
import os
import sys

_FLAG = b"--api-key"
_FLAG_WITH_EQUALS = _FLAG + b"="


def hide_api_keys() -> None:
    """Replaces the value of each `--api-key` with asterisks, in the C runtime's `argv`.

    Its strings lie end to end in memory, where `ps` reads them. `sys.argv` is a copy,
    so the command still gets the keys.
    """
    offset = 0
    previous_argument = b""
    for argument in map(os.fsencode, sys.orig_argv):
        end = offset + len(argument)
        if previous_argument == _FLAG:
            _overwrite_argv(offset, end)
        elif argument.startswith(_FLAG_WITH_EQUALS):
            _overwrite_argv(offset + len(_FLAG_WITH_EQUALS), end)

        offset = end + 1  # A NUL byte ends each argument.
        previous_argument = argument


def _overwrite_argv(start: int, end: int) -> None:
    # The C library's `program_invocation_name` points at the first argument.
    libc = ctypes.CDLL(None)
    argv_address = ctypes.c_size_t.in_dll(libc, "program_invocation_name").value
    ctypes.memset(argv_address + start, ord("*"), end - start)
