"""The sizes and limits of the lossless cell format. `engine.device.cells` has its layout.

The range of each group of 32 weights is divided into equal cells, and a weight's code says in which
cell it lies. Each bit of the code is a plane, and each plane halves the cells. So the first planes
alone are an evenly quantised copy of the weights, which a draft pass can read.

The last plane holds each weight's index among the values that its cell can hold.
"""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import ceil, gcd
from typing import Literal

from engine.core.buffers import Buffer
from engine.core.formats.base import WeightFormat
from engine.core.formats.packed import BAND_ROWS, escape_dtype
from engine.core.sizes import DType
from engine.core.spec import HEAD, ModelSpec, Weight

ValueType = Literal["bfloat16", "float16", "fp8", "int8"]
"""The type of the values that are rebuilt. The 8-bit types are a quantised matrix's codes."""

GROUP_COLUMNS = 32
"""This many consecutive weights of a row share their cells. They take one word of each plane."""
MAX_RUN_GROUPS = 16
WORD_BITS = 32
WORD_BYTES = WORD_BITS // 8
MIN_DRAFT_BITS = 2
MAX_DRAFT_BITS = 6
"""More bits would make a draft pass slower, and hardly better."""

# With more planes, most cells would hold one value or none.
_CODE_BITS: dict[ValueType, int] = {"bfloat16": 8, "float16": 8, "fp8": 5, "int8": 5}
# The mean length of an index in real weights. The survey replaces it.
_TYPICAL_INDEX_BITS: dict[ValueType, float] = {"bfloat16": 3.4, "float16": 6.4, "fp8": 2.8, "int8": 3.3}

_MAX_DRAFT_TOKENS = 64
# Fitted on an H100 and an H200: the draft's matmul takes this many clocks to decode a weight, and takes
# them again for every `_TOKENS_PER_DECODE` tokens.
_DECODE_CLOCKS_PER_WEIGHT = 0.045
_TOKENS_PER_DECODE = 24
_REBUILD_CLOCKS_PER_WEIGHT = 0.65

# Measured on real weights, by the bits that the draft reads. See docs/speculation.md.
_DRAFT_MISS_RATES = {6: 0.02, 5: 0.04, 4: 0.085, 3: 0.19, 2: 0.55}


@dataclass(frozen=True)
class CellFormat(WeightFormat):
    value_type: ValueType
    code_bits: int
    """The length of a code or, in draft weights, how many of its top bits are read."""
    index_bits: float | None = None
    """The room for each weight's index. Draft weights have none."""
    scale_columns: int | None = None
    """How many columns share a scale, if the values are quantised. The scales are a plane too."""

    @property
    def is_draft(self) -> bool:
        return self.index_bits is None

    @cached_property
    def plane_bits(self) -> tuple[int, ...]:
        bits = [1] * self.code_bits
        if self.scale_columns:
            bits.append(0)
        if self.index_bits is not None:
            bits.append(ceil(self.index_bits))
        return tuple(bits)

    def plane_row_bytes(self, columns: int) -> tuple[int, ...]:
        return _plane_row_bytes(self.code_bits, self.index_bits, self.scale_columns, columns)

    def plane_dtype(self, compute_dtype: str) -> str:
        return "int32"

    def metadata_buffers(self, rows: int, columns: int) -> tuple[Buffer, ...]:
        grids = Buffer((rows, columns // GROUP_COLUMNS), "uint8")
        row_scales = Buffer((rows,), "float32")
        column_scales = Buffer((GROUP_COLUMNS, columns // GROUP_COLUMNS), "float32")
        index_starts = Buffer((rows,), "int32")
        return grids, row_scales, column_scales, index_starts

    def scale_bytes(self, rows: int, columns: int) -> int:
        return rows * columns // GROUP_COLUMNS + 2 * WORD_BYTES * rows

    def has_fused_matmul(self, num_tokens: int, columns: int, item_bytes: int) -> bool:
        return self.is_draft and num_tokens <= _MAX_DRAFT_TOKENS and item_bytes == 2

    def unpack_clocks(self, rows: int, columns: int, num_tokens: int) -> float:
        return rows * columns * _DECODE_CLOCKS_PER_WEIGHT * (1 + num_tokens / _TOKENS_PER_DECODE)

    def rebuild_clocks(self, rows: int, columns: int) -> float:
        return rows * columns * _REBUILD_CLOCKS_PER_WEIGHT

    def can_hold_experts(self, rows: int, columns: int, item_bytes: int) -> bool:
        return False

    @property
    def min_draft_bits(self) -> int:
        return MIN_DRAFT_BITS

    @property
    def max_draft_bits(self) -> int:
        return MAX_DRAFT_BITS

    def draft_format(self, num_resident_planes: int) -> WeightFormat | None:
        if num_resident_planes < MIN_DRAFT_BITS:
            return None
        return CellFormat(self.value_type, min(num_resident_planes, self.code_bits, MAX_DRAFT_BITS))

    @property
    def draft_miss_rate(self) -> float:
        return _DRAFT_MISS_RATES[self.code_bits]

    def with_room_for(self, words_per_row: int, columns: int) -> "CellFormat":
        """Returns the format whose plane of indexes has rows of this many words."""
        return replace(self, index_bits=words_per_row * WORD_BITS / columns)


@dataclass(frozen=True, slots=True)
class CellSurvey:
    """What reading a matrix has shown."""

    format: CellFormat | None
    """None if no value type holds the weights exactly."""
    column_scales: bytes = field(repr=False)
    """A float32 for each column. A column whose inputs are large gets small cells."""
    index_words: bytes = field(default=b"", repr=False)
    """An int32 for each row: how many words its indexes take."""


@cache
def _plane_row_bytes(
    code_bits: int, index_bits: float | None, scale_columns: int | None, columns: int
) -> tuple[int, ...]:
    """This is cached because the planner asks for it for every tile of every candidate."""
    row_words = [columns // GROUP_COLUMNS] * code_bits
    if scale_columns:
        row_words.append(columns // scale_columns)
    if index_bits is not None:
        row_words.append(round(columns * index_bits / WORD_BITS))
    return tuple(WORD_BYTES * num_words for num_words in row_words)


def run_groups(num_groups: int) -> int:
    """Returns how many consecutive groups of a row lie together in the layout."""
    return gcd(num_groups, MAX_RUN_GROUPS)


def possible_cell_formats(spec: ModelSpec, matrix: Weight, compute_dtype: DType) -> tuple[CellFormat, ...]:
    """Returns the formats that the matrix's type and shape allow, smallest first."""
    if matrix.rows % BAND_ROWS or matrix.columns % GROUP_COLUMNS:
        return ()
    # These are small, and their errors would cost a draft much.
    if matrix.sensitive and matrix.name != HEAD:
        return ()
    if scheme := matrix.scheme:
        if scheme.bits == 4 or scheme.rows_per_order:
            return ()
        return (_typical_format("int8" if scheme.kind == "int8" else "fp8", scheme.group),)

    dtype = escape_dtype(spec, compute_dtype)
    if dtype is None:
        return ()
    if "bfloat16" in (dtype, spec.dtype):
        return (_typical_format("bfloat16"),)
    # Float16 weights that were converted from bfloat16 have shorter indexes as bfloat16.
    return (_typical_format("bfloat16"), _typical_format("float16"))


def choose_cell_format(spec: ModelSpec, matrix: Weight, compute_dtype: DType) -> CellFormat | None:
    """Returns the matrix's cell format, or None if it cannot have one.

    Until the weights have been surveyed, this assumes the widest type that they may need.
    """
    if matrix.name in spec.surveyed_cells:
        return spec.surveyed_cells[matrix.name].format
    formats = possible_cell_formats(spec, matrix, compute_dtype)
    return formats[-1] if formats else None


@cache
def _typical_format(value_type: ValueType, scale_columns: int | None = None) -> CellFormat:
    return CellFormat(value_type, _CODE_BITS[value_type], _TYPICAL_INDEX_BITS[value_type], scale_columns)
