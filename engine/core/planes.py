"""Names that callers still import from here. They are moving to `engine.core.formats.packed`."""

from engine.core.formats import base, packed
from engine.core.sizes import DType
from engine.core.spec import ModelSpec, Weight

PLANE_WIDTHS = packed.PLANE_BITS
NARROW_BITS = packed.BFLOAT16_CODE_BITS
MIN_DRAFT_BITS = packed.MIN_DRAFT_BITS
MAX_DRAFT_BITS = packed.MAX_DRAFT_BITS
BAND_ROWS = packed.BAND_ROWS
group_columns = packed.group_columns
escape_capacity = packed.escape_capacity
slice_weights = base.max_slice_weights
stored_dtype = packed.escape_dtype
possible_bits = packed.possible_code_bits
fuses = packed.PackedFormat(NARROW_BITS).has_fused_matmul


def widths_of(bits: int) -> tuple[int, ...]:
    return packed.PackedFormat(bits).plane_bits


def packed_bits(spec: ModelSpec, matrix: Weight, dtype: DType) -> int | None:
    chosen = packed.choose_packed_format(spec, matrix, dtype)
    return chosen.code_bits if chosen else None


def index_buffers(rows: int, columns: int):  # type: ignore[no-untyped-def]
    return packed.PackedFormat(NARROW_BITS).metadata_buffers(rows, columns)
