"""Byte sizes, as numbers and as text, and the sizes of element types."""

import re
from typing import Literal

KiB = 2**10
MiB = 2**20
GiB = 2**30

DType = Literal["bfloat16", "float16", "float32"]
"""The types that a model can compute in."""

ITEM_BYTES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "fp8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
}
"""The size of one element of each type."""

DEVICE_ALIGNMENT_BYTES = 256
PAGE_BYTES = 4096

_SIZE_PATTERN = re.compile(
    r"""
    (?P<number> \d{1,18} (?:\.\d*)? | \.\d+ )
    \s*
    (?: (?P<prefix> [kmgt] ) (?P<suffix> ib | i | b )? | b )?
    """,
    re.VERBOSE,
)
_PREFIX_EXPONENTS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def parse_size(text: str) -> int:
    """Returns a size in bytes. `16GB` is decimal; `16GiB`, `16Gi` and `16g` are binary."""
    match = _SIZE_PATTERN.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 15.5GiB or 512MB")

    base = 1000 if match["suffix"] == "b" else 1024
    exponent = _PREFIX_EXPONENTS[match["prefix"]]
    return int(float(match["number"]) * base**exponent)


def format_size(nbytes: float) -> str:
    if nbytes >= GiB:
        return f"{nbytes / GiB:.2f} GiB"
    if nbytes >= MiB:
        return f"{nbytes / MiB:.1f} MiB"
    if nbytes >= KiB:
        return f"{nbytes / KiB:.1f} KiB"
    return f"{nbytes:.0f} B"
