"""Puts weights into the cell format, in plain torch. `engine.device.cells` has the layout."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.core.formats.cells import WORD_BITS, CellFormat, ValueType
from engine.device.cells import (
    FLOAT32_MANTISSA_BITS,
    FLOAT32_ONE,
    NUM_ORDINALS,
    RANGE_BITS,
    STEP_BITS,
    STEP_MANTISSA_BITS,
    bit_of_each_column,
    by_group,
    index_lengths,
    is_open,
    ordinal_ranges,
    scales_by_group,
    units_of,
    values_of,
    zeros_of,
)
from engine.device.encoded import row_slices
from engine.device.quantised import ZERO_POINT_MASK, QuantCodes

SPARE_WORDS = 2
"""Reading or writing the last index may touch this many words after it."""
NUM_ZEROS = 8
MAX_STEP = 15.0
MIN_STEP = 1.125
"""The step below this one marks an open group."""
MARGIN = 1.01
"""A range is this much longer than its weights need, so that rounding leaves none outside."""
# These bounds keep every product of scales far from float32's own.
MAX_ROW_SCALE = 2.0**60
_MAX_COLUMN_SCALE = 2.0**6
# This power gave the smallest error on real weights. In theory it is a half.
_COLUMN_SCALE_POWER = 0.4


@dataclass(frozen=True, slots=True)
class StoredValues:
    """Rows of a matrix, as exactly as they must be rebuilt."""

    bits: Tensor
    """int16 [row, column]: each value's sign and ordinal."""
    scales: Tensor | None = None
    """float32 [row, scale], if the values are quantised."""

    @classmethod
    def from_floats(cls, values: Tensor, value_type: ValueType) -> Self:
        return cls(values.to(getattr(torch, value_type)).view(torch.int16))

    @classmethod
    def from_codes(cls, quantised: QuantCodes) -> Self:
        codes = quantised.codes.short()
        scales = quantised.scales.flatten(1).contiguous()
        if quantised.zero_points is None:
            bits = (codes & 0x7F) | ((codes & 0x80) << 8)
        else:
            integers = codes - quantised.zero_points.short()
            bits = integers.abs() | (integers & -NUM_ORDINALS)
            # The quantised format cuts its scales like this, and both must give the same weights.
            scales = (scales.view(torch.int32) & ~ZERO_POINT_MASK).view(torch.float32)
        return cls(bits.flatten(1), scales)

    def rows(self, rows: slice) -> Self:
        return type(self)(self.bits[rows], None if self.scales is None else self.scales[rows])


class CellCodes(NamedTuple):
    """All of some rows' encoding but their indexes."""

    planes: Tensor
    """int32 [plane, row, group]."""
    grids: Tensor
    row_scales: Tensor
    index_words: Tensor
    """int32 [row]: how many words the row's indexes take."""


def column_scales_for(input_sizes: Tensor, weight_sizes: Tensor) -> Tensor:
    """Returns the scales that about minimise a draft's error. The sizes are each column's RMS."""
    log_scales = _COLUMN_SCALE_POWER * (weight_sizes.log() - input_sizes.log())
    log_scales -= log_scales.nan_to_num(nan=0, posinf=0, neginf=0).median()
    scales = log_scales.exp().nan_to_num_(nan=1).clamp_(1 / _MAX_COLUMN_SCALE, _MAX_COLUMN_SCALE)
    return _round_up_to_tiny_float(scales)


def find_cells(values: StoredValues, cell_format: CellFormat, column_scales: Tensor) -> CellCodes:
    parts = [_find_cells(values.rows(rows), cell_format, column_scales) for rows in row_slices(values.bits)]
    return CellCodes(
        planes=torch.cat([part.planes for part in parts], dim=1),
        grids=torch.cat([part.grids for part in parts]),
        row_scales=torch.cat([part.row_scales for part in parts]),
        index_words=torch.cat([part.index_words for part in parts]),
    )


def write_indexes(
    values: StoredValues,
    cell_format: CellFormat,
    column_scales: Tensor,
    codes: CellCodes,
    index_starts: Tensor,
    out: Tensor,
) -> None:
    for rows in row_slices(values.bits):
        grids = codes.grids[rows, :, None].int()
        place = _place(values.rows(rows), cell_format, grids, codes.row_scales[rows], column_scales)
        lengths = index_lengths(place.starts, place.ends).flatten(1)
        row_starts = WORD_BITS * index_starts[rows, None]
        offsets = (lengths.cumsum(1, dtype=torch.int32) - lengths + row_starts).flatten()

        # No two fields share a bit, so adding them sets their bits. A field may span two words.
        indexes = (place.ordinals - place.starts).flatten()
        shifts = offsets % WORD_BITS
        out.index_add_(0, offsets // WORD_BITS, indexes << shifts)
        out.index_add_(0, offsets // WORD_BITS + 1, indexes >> 1 >> (WORD_BITS - 1 - shifts))


class _Place(NamedTuple):
    """Where each weight lies in its group's grid. Each is int32 [row, group, column in the group]."""

    codes: Tensor
    ordinals: Tensor
    starts: Tensor
    ends: Tensor


def _find_cells(values: StoredValues, cell_format: CellFormat, column_scales: Tensor) -> CellCodes:
    grids, row_scales = _fit_grids(values, cell_format, column_scales)
    place = _place(values, cell_format, grids, row_scales, column_scales)
    is_outside = (place.ordinals < place.starts) | (place.ordinals >= place.ends)
    if is_outside.any():
        grids.masked_fill_(is_outside.any(2, keepdim=True), 0)
        place = _place(values, cell_format, grids, row_scales, column_scales)

    column_bits = 1 << bit_of_each_column(grids.device)
    planes = [
        ((place.codes >> bit) & 1).mul_(column_bits).sum(2, dtype=torch.int32)
        for bit in reversed(range(cell_format.code_bits))
    ]
    index_bits = index_lengths(place.starts, place.ends).sum((1, 2), dtype=torch.int32)
    return CellCodes(
        planes=torch.stack(planes),
        grids=grids.byte()[:, :, 0],
        row_scales=row_scales,
        index_words=(index_bits + WORD_BITS - 1) // WORD_BITS,
    )


def _fit_grids(values: StoredValues, cell_format: CellFormat, column_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the finest grid that covers each group, as [row, group, 1], and the row scales."""
    scaled = by_group(values_of(values.bits, cell_format.value_type) / column_scales)
    if values.scales is not None:
        scaled *= scales_by_group(values.scales, scaled.shape[1]).abs()
    scaled.nan_to_num_(nan=0, posinf=0, neginf=0)

    zeros = zeros_of(torch.arange(NUM_ZEROS, device=scaled.device) << STEP_BITS)
    units_below = -scaled.amin(2, keepdim=True) / zeros
    units_above = scaled.amax(2, keepdim=True) / (2**RANGE_BITS - zeros)
    units, zero_choices = torch.maximum(units_below, units_above).mul_(MARGIN).min(2, keepdim=True)

    # A row's widest group gets about the largest step.
    row_scales = (units.amax(1, keepdim=True) / MAX_STEP).clamp_(1 / MAX_ROW_SCALE, MAX_ROW_SCALE)
    row_scales = _round_up_to_tiny_float(row_scales)
    steps = _round_up_to_tiny_float((units / row_scales).clamp_(MIN_STEP, MAX_STEP))
    step_codes = (steps.view(torch.int32) - FLOAT32_ONE) >> (FLOAT32_MANTISSA_BITS - STEP_MANTISSA_BITS)
    return (zero_choices.int() << STEP_BITS) | step_codes, row_scales.flatten()


def _place(
    values: StoredValues, cell_format: CellFormat, grids: Tensor, row_scales: Tensor, column_scales: Tensor
) -> _Place:
    """A weight beyond its group's range gets the last cell on its side, which does not hold it."""
    bits = by_group(values.bits)
    cells_per_unit = 2 ** (cell_format.code_bits - RANGE_BITS)
    cell_widths = units_of(grids, row_scales, column_scales, values.scales).div_(cells_per_unit)
    num_cells = 2**cell_format.code_bits
    cells = (values_of(bits, cell_format.value_type).abs() / cell_widths).nan_to_num_(nan=0)
    cells.masked_fill_(is_open(grids), 0)

    signs = bits.int() >> 31
    zeros = zeros_of(grids) * cells_per_unit
    codes = cells.clamp_(max=num_cells).int().bitwise_xor_(signs).add_(zeros).clamp_(0, num_cells - 1)
    starts, ends = ordinal_ranges((codes - zeros) ^ signs, cell_widths, grids, cell_format.value_type)
    return _Place(codes, ordinals=bits.int() & (NUM_ORDINALS - 1), starts=starts, ends=ends)


def _round_up_to_tiny_float(values: Tensor) -> Tensor:
    dropped_bits = (1 << (FLOAT32_MANTISSA_BITS - STEP_MANTISSA_BITS)) - 1
    return ((values.view(torch.int32) + dropped_bits) & ~dropped_bits).view(torch.float32)
