"""The sizes and limits of the packed format. `engine.device.packed` has its layout.

A weight's code is a sign, four exponent bits and seven mantissa bits, or ten for genuine float16. It is cut
into planes from the top, so the first planes alone are a coarser copy of the weight.
"""

from itertools import accumulate
from math import gcd

from engine.core.sizes import ITEM_BYTES, DType, KiB, MiB
from engine.core.spec import ModelSpec, Weight

PLANE_WIDTHS = (4, 2, 1, 1, 4, 2, 1)
NARROW_BITS, WIDE_BITS = 12, 15
MIN_DRAFT_BITS, MAX_DRAFT_BITS = 6, 8

BAND_ROWS = 16
_WORD_BITS, _MAX_GROUP_COLUMNS = 32, 512
_MAX_COLUMNS = 2**16  # an escape names its column in 16 bits
_WEIGHTS_PER_ESCAPE, _MIN_ESCAPES = 1024, 64

_FUSED_TOKENS = 256
_MIN_FUSED_GROUP_COLUMNS = 256


def widths_of(bits: int) -> tuple[int, ...]:
    """The planes that hold a code's top `bits`."""
    return PLANE_WIDTHS[: list(accumulate(PLANE_WIDTHS)).index(bits) + 1]


def group_columns(columns: int) -> int:
    return gcd(columns, _MAX_GROUP_COLUMNS)


def escape_capacity(rows: int, columns: int) -> int:
    return max(rows * columns // _WEIGHTS_PER_ESCAPE, _MIN_ESCAPES)


def slice_weights(on_cpu: bool) -> int:
    """How many weights torch's ops pack or unpack at a time, which bounds their temporaries."""
    return 256 * KiB if on_cpu else 2 * MiB


def fuses(tokens: int, columns: int, item_bytes: int) -> bool:
    """Whether the kernels multiply straight from planes. Otherwise the weights are unpacked first."""
    return tokens <= _FUSED_TOKENS and item_bytes == 2 and group_columns(columns) >= _MIN_FUSED_GROUP_COLUMNS


def stored_dtype(spec: ModelSpec, dtype: DType) -> DType | None:
    """The 16-bit type that holds the weights exactly when computing in `dtype`, if there is one."""
    return next((each for each in (dtype, spec.dtype) if each and ITEM_BYTES[each] == 2), None)


def possible_bits(spec: ModelSpec, matrix: Weight, dtype: DType) -> tuple[int, ...]:
    """The code lengths that could hold the matrix, judging by its type and shape, shortest first."""
    stored = stored_dtype(spec, dtype)
    fits = matrix.rows % BAND_ROWS == matrix.columns % _WORD_BITS == 0 and matrix.columns <= _MAX_COLUMNS
    if stored is None or matrix.scheme or not fits:
        return ()
    return (NARROW_BITS,) if "bfloat16" in (stored, spec.dtype) else (NARROW_BITS, WIDE_BITS)


def packed_bits(spec: ModelSpec, matrix: Weight, dtype: DType) -> int | None:
    """The matrix's code length, or None if it stays raw."""
    return spec.surveyed_bits.get(matrix.name, max(possible_bits(spec, matrix, dtype), default=None))
