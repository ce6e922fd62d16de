"""Byte sizes and element types."""

import re
from typing import Literal

KiB, MiB, GiB = 2**10, 2**20, 2**30

DType = Literal["bfloat16", "float16", "float32"]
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

DEVICE_ALIGNMENT_BYTES = 256
PAGE_BYTES = 4096

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def parse_size(text: str) -> int:
    """Bytes in a size. `16GB` is decimal; `16GiB`, `16Gi` and `16g` are binary."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 15.5GiB or 512MB")
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.lower() == "b" else 1024
    exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * base**exponent)


def format_size(nbytes: float) -> str:
    if nbytes >= GiB:
        return f"{nbytes / GiB:.2f} GiB"
    if nbytes >= MiB:
        return f"{nbytes / MiB:.1f} MiB"
    return f"{nbytes / KiB:.1f} KiB" if nbytes >= KiB else f"{nbytes:.0f} B"
