"""The sizes and limits of the lossless packed format. `engine.device.packed` has its layout.

A weight's code is a sign, four exponent bits and seven mantissa bits, or ten mantissa bits
if the weight needs all of float16's precision. The code is divided into planes from its top
bit down, so the first planes alone are a coarser copy of the weight, which a draft pass can read.

The few weights that no code equals are called escapes, and are stored whole in a list.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from math import gcd

from engine.core.buffers import Buffer
from engine.core.formats.base import WeightFormat
from engine.core.sizes import ITEM_BYTES, DType
from engine.core.spec import ModelSpec, Weight

PLANE_BITS = (4, 2, 1, 1, 4, 2, 1)
"""How many bits of a code each plane holds. A shorter code has only the first planes."""
BFLOAT16_CODE_BITS = 12
FLOAT16_CODE_BITS = 15
MIN_DRAFT_BITS = 6
MAX_DRAFT_BITS = 8

BAND_ROWS = 16
"""The layout interleaves this many rows, so a matrix can be sliced only at multiples of it."""

_COLUMN_MULTIPLE = 32
_MAX_GROUP_COLUMNS = 512
# An escape stores its column in 16 bits.
_MAX_COLUMNS = 2**16
_WEIGHTS_PER_ESCAPE = 1024
_MIN_ESCAPES = 64

_MAX_FUSED_TOKENS = 256
_MIN_FUSED_GROUP_COLUMNS = 256
# Fitted on an H100: the fused matmul takes this many clocks to unpack a byte of planes,
# and takes them again for every `_TOKENS_PER_UNPACK` tokens.
_UNPACK_CLOCKS_PER_BYTE = 0.11
_TOKENS_PER_UNPACK = 64

# Measured on real weights, by the bits that the draft reads. See docs/speculation.md.
_DRAFT_MISS_RATES = {8: 0.03, 7: 0.07, 6: 0.15}


@dataclass(frozen=True)
class PackedFormat(WeightFormat):
    code_bits: int
    """The length of a code or, in draft weights, how many of its top bits are read."""

    @cached_property
    def plane_bits(self) -> tuple[int, ...]:
        num_planes = list(accumulate(PLANE_BITS)).index(self.code_bits) + 1
        return PLANE_BITS[:num_planes]

    def plane_row_bytes(self, columns: int) -> tuple[int, ...]:
        return _plane_row_bytes(self.plane_bits, columns)

    def plane_dtype(self, compute_dtype: str) -> str:
        return "int16"

    def metadata_buffers(self, rows: int, columns: int) -> tuple[Buffer, ...]:
        row_index = Buffer((rows + 1,), "int32")
        escapes = Buffer((escape_capacity(rows, columns),), "int32")
        return row_index, escapes

    def has_fused_matmul(self, num_tokens: int, columns: int, item_bytes: int) -> bool:
        return (
            num_tokens <= _MAX_FUSED_TOKENS
            and item_bytes == 2
            and group_columns(columns) >= _MIN_FUSED_GROUP_COLUMNS
        )

    def unpack_clocks(self, rows: int, columns: int, num_tokens: int) -> float:
        nbytes = rows * columns * self.code_bits // 8
        return nbytes * _UNPACK_CLOCKS_PER_BYTE * (1 + num_tokens / _TOKENS_PER_UNPACK)

    def can_hold_experts(self, rows: int, columns: int, item_bytes: int) -> bool:
        return rows % BAND_ROWS == 0 and self.has_fused_matmul(1, columns, item_bytes)

    @property
    def min_draft_bits(self) -> int:
        return MIN_DRAFT_BITS

    @property
    def max_draft_bits(self) -> int:
        return MAX_DRAFT_BITS

    def draft_format(self, num_resident_planes: int) -> WeightFormat | None:
        resident_bits = sum(self.plane_bits[:num_resident_planes])
        if resident_bits < MIN_DRAFT_BITS:
            return None
        return PackedFormat(min(resident_bits, MAX_DRAFT_BITS))

    @property
    def draft_miss_rate(self) -> float:
        return _DRAFT_MISS_RATES[self.code_bits]


@cache
def _plane_row_bytes(plane_bits: tuple[int, ...], columns: int) -> tuple[int, ...]:
    """This is cached because the planner asks for it for every tile of every candidate."""
    return tuple(columns * bits // 8 for bits in plane_bits)


def group_columns(columns: int) -> int:
    """Returns how many consecutive columns the layout interleaves."""
    return gcd(columns, _MAX_GROUP_COLUMNS)


def escape_capacity(rows: int, columns: int) -> int:
    """Returns how many escapes a matrix has room for."""
    return max(rows * columns // _WEIGHTS_PER_ESCAPE, _MIN_ESCAPES)


def escape_dtype(spec: ModelSpec, compute_dtype: DType) -> DType | None:
    """Returns the 16-bit type that holds the weights as they are used, if there is one."""
    for dtype in (compute_dtype, spec.dtype):
        if dtype is not None and ITEM_BYTES[dtype] == 2:
            return dtype
    return None


def possible_code_bits(spec: ModelSpec, matrix: Weight, compute_dtype: DType) -> tuple[int, ...]:
    """Returns the code lengths that the matrix's type and shape allow, shortest first."""
    dtype = escape_dtype(spec, compute_dtype)
    if dtype is None or matrix.scheme is not None:
        return ()
    if matrix.rows % BAND_ROWS or matrix.columns % _COLUMN_MULTIPLE:
        return ()
    if matrix.columns > _MAX_COLUMNS:
        return ()
    if "bfloat16" in (dtype, spec.dtype):
        return (BFLOAT16_CODE_BITS,)
    # Float16 weights that were converted from bfloat16 fit the shorter code.
    return (BFLOAT16_CODE_BITS, FLOAT16_CODE_BITS)


def choose_packed_format(spec: ModelSpec, matrix: Weight, compute_dtype: DType) -> PackedFormat | None:
    """Returns the format that the matrix would pack into, or None if it cannot be packed.

    Until the weights have been surveyed, this assumes the longest code that they may need.
    """
    if matrix.name in spec.surveyed_bits:
        code_bits = spec.surveyed_bits[matrix.name]
    else:
        code_bits = max(possible_code_bits(spec, matrix, compute_dtype), default=None)
    return None if code_bits is None else PackedFormat(code_bits)
