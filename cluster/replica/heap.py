"""Gives freed RAM back to the system."""

import ctypes

# Only glibc has this function, or needs it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps the pages of a freed buffer while anything above it lives, so RSS would creep up."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
