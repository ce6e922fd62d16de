"""Blanks API keys in this process's command line, which every user of the machine can read.

Ray would also copy the command line into a cluster's list of jobs.
"""

import ctypes
import os
import sys

_FLAG = b"--api-key"


def hide_api_keys() -> None:
    """The arguments lie end to end in memory, where `ps` reads them. `sys.argv` is only a copy."""
    offset = 0
    previous = b""
    for argument in map(os.fsencode, sys.orig_argv):
        if previous == _FLAG:
            _blank(offset, len(argument))
        elif argument.startswith(_FLAG + b"="):
            flag_bytes = len(_FLAG) + 1
            _blank(offset + flag_bytes, len(argument) - flag_bytes)
        offset += len(argument) + 1
        previous = argument


def _blank(offset: int, nbytes: int) -> None:
    first_argument = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "program_invocation_name").value
    ctypes.memset(first_argument + offset, ord("*"), nbytes)
