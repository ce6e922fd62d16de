"""Puts weights into the cell format as they load. `engine.device.cell_encoding` does the same in torch.

A program encodes one row, a block of groups at a time. A block is [group, column in the group].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.formats.cells import CellFormat
from engine.device import cell_encoding
from engine.device.cell_encoding import CellCodes, StoredValues
from engine.device.kernels.cell_layout import (
    FLOAT32_ONE,
    GROUP_COLUMNS,
    NUM_ORDINALS,
    RANGE_BITS,
    STEP_BITS,
    STEP_SHIFT,
    WORD_BITS,
    cell_widths_of,
    format_arguments,
    index_lengths,
    load_value_scales,
    ordinal_ranges,
    values_of,
    zeros_of,
)

_BLOCK_GROUPS = tl.constexpr(32)
_NUM_ZEROS = tl.constexpr(cell_encoding.NUM_ZEROS)
_MIN_STEP = tl.constexpr(cell_encoding.MIN_STEP)
_MAX_STEP = tl.constexpr(cell_encoding.MAX_STEP)
_MARGIN = tl.constexpr(cell_encoding.MARGIN)
_MAX_ROW_SCALE = tl.constexpr(cell_encoding.MAX_ROW_SCALE)


@triton.jit
def _load_block(sources, groups, num_groups, GROUPS_PER_SCALE: tl.constexpr):
    """Returns the values' bits, the columns' scales, and the values' scales, or else ones."""
    bits_ptr, value_scales_ptr, column_scales_ptr = sources
    row = tl.program_id(0)
    columns = groups * GROUP_COLUMNS + tl.arange(0, GROUP_COLUMNS)[None, :]
    bits = tl.load(bits_ptr + row * num_groups * GROUP_COLUMNS + columns, mask=groups < num_groups, other=0)
    column_scales = tl.load(column_scales_ptr + columns, mask=groups < num_groups, other=1.0)
    if GROUPS_PER_SCALE:
        value_scales = load_value_scales(value_scales_ptr, row, groups, num_groups, GROUPS_PER_SCALE)
    else:
        value_scales = tl.full(groups.shape, 1.0, tl.float32)
    return bits.to(tl.int32), column_scales, value_scales


@triton.jit
def _round_up_to_tiny_float(values):
    DROPPED_BITS: tl.constexpr = 2**STEP_SHIFT - 1
    return ((values.to(tl.int32, bitcast=True) + DROPPED_BITS) & ~DROPPED_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _smallest_units(block, VALUE_TYPE: tl.constexpr):
    """Returns the smallest unit whose range covers each group, and the choice of zero that allows it."""
    bits, column_scales, value_scales = block
    scaled = tl.div_rn(values_of(bits, VALUE_TYPE), column_scales) * tl.abs(value_scales)
    scaled = tl.where(tl.abs(scaled) < float("inf"), scaled, 0.0)
    zeros = zeros_of(tl.arange(0, _NUM_ZEROS)[None, :] << STEP_BITS).to(tl.float32)
    units_below = tl.div_rn(-tl.min(scaled, 1, keep_dims=True), zeros)
    units_above = tl.div_rn(tl.max(scaled, 1, keep_dims=True), -zeros + 2**RANGE_BITS)
    return tl.min(tl.maximum(units_below, units_above) * _MARGIN, 1, return_indices=True, keep_dims=True)


@triton.jit
def _place(
    block, grids, row_scale, VALUE_TYPE: tl.constexpr, CODE_BITS: tl.constexpr, IS_QUANTISED: tl.constexpr
):
    """Returns each weight's code, its ordinal, and the ordinals at which its cell starts and ends."""
    CELLS_PER_UNIT: tl.constexpr = 2 ** (CODE_BITS - RANGE_BITS)
    bits, column_scales, value_scales = block
    cell_widths = (
        cell_widths_of(grids, row_scale, value_scales if IS_QUANTISED else None, CODE_BITS) * column_scales
    )
    cells = tl.div_rn(tl.abs(values_of(bits, VALUE_TYPE)), cell_widths)
    # The weights of an open group, and NaN, go next to zero.
    cells = tl.where((cell_widths > 0) & (cells >= 0), tl.minimum(cells, 2.0**CODE_BITS), 0.0).to(tl.int32)

    signs = bits >> 31
    zeros = zeros_of(grids) * CELLS_PER_UNIT
    codes = tl.minimum(tl.maximum((cells ^ signs) + zeros, 0), 2**CODE_BITS - 1)
    outward_cells = ((codes - zeros) ^ signs).to(tl.float32)
    starts, ends = ordinal_ranges(outward_cells, cell_widths, grids, VALUE_TYPE)
    return codes, bits & (NUM_ORDINALS - 1), starts, ends


@triton.jit(do_not_specialize=["plane_stride", "num_groups"])
def _find_cells_kernel(
    bits_ptr,
    value_scales_ptr,
    column_scales_ptr,
    planes_ptr,
    grids_ptr,
    row_scales_ptr,
    index_words_ptr,
    plane_stride,
    num_groups,
    VALUE_TYPE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUPS_PER_SCALE: tl.constexpr,
):
    """Reads the row once to find its scale, and again to write its grids and codes."""
    sources = (bits_ptr, value_scales_ptr, column_scales_ptr)
    row = tl.program_id(0)
    groups_in_block = tl.arange(0, _BLOCK_GROUPS)[:, None]
    max_unit = 0.0
    for first_group in range(0, num_groups, _BLOCK_GROUPS):
        block = _load_block(sources, first_group + groups_in_block, num_groups, GROUPS_PER_SCALE)
        max_unit = tl.maximum(max_unit, tl.max(_smallest_units(block, VALUE_TYPE)[0]))
    row_scale = tl.clamp(tl.div_rn(max_unit, _MAX_STEP), 1 / _MAX_ROW_SCALE, _MAX_ROW_SCALE)
    row_scale = _round_up_to_tiny_float(row_scale)

    columns = tl.arange(0, GROUP_COLUMNS)[None, :]
    bit_of_each_column = columns // 2 + columns % 2 * (WORD_BITS // 2)
    index_bits = 0
    for first_group in range(0, num_groups, _BLOCK_GROUPS):
        groups = first_group + groups_in_block
        block = _load_block(sources, groups, num_groups, GROUPS_PER_SCALE)
        units, zero_choices = _smallest_units(block, VALUE_TYPE)
        steps = _round_up_to_tiny_float(tl.clamp(tl.div_rn(units, row_scale), _MIN_STEP, _MAX_STEP))
        grids = (zero_choices << STEP_BITS) | ((steps.to(tl.int32, bitcast=True) - FLOAT32_ONE) >> STEP_SHIFT)

        _, ordinals, starts, ends = _place(
            block, grids, row_scale, VALUE_TYPE, CODE_BITS, GROUPS_PER_SCALE > 0
        )
        is_outside = (ordinals < starts) | (ordinals >= ends)
        grids = tl.where(tl.max(is_outside.to(tl.int32), 1, keep_dims=True) > 0, 0, grids)
        codes, _, starts, ends = _place(block, grids, row_scale, VALUE_TYPE, CODE_BITS, GROUPS_PER_SCALE > 0)

        mask = groups < num_groups
        index_bits += tl.sum(tl.where(mask, index_lengths(starts, ends), 0))
        tl.store(grids_ptr + row * num_groups + groups, grids, mask=mask)
        for plane in tl.static_range(CODE_BITS):
            words = tl.sum(((codes >> (CODE_BITS - 1 - plane)) & 1) << bit_of_each_column, 1, keep_dims=True)
            tl.store(planes_ptr + plane * plane_stride + row * num_groups + groups, words, mask=mask)
    tl.store(row_scales_ptr + row, row_scale)
    tl.store(index_words_ptr + row, tl.cdiv(index_bits, WORD_BITS))


@triton.jit(do_not_specialize=["num_groups"])
def _write_indexes_kernel(
    bits_ptr,
    value_scales_ptr,
    column_scales_ptr,
    grids_ptr,
    row_scales_ptr,
    index_starts_ptr,
    out_ptr,
    num_groups,
    VALUE_TYPE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUPS_PER_SCALE: tl.constexpr,
):
    sources = (bits_ptr, value_scales_ptr, column_scales_ptr)
    row = tl.program_id(0)
    row_scale = tl.load(row_scales_ptr + row)
    next_offset = tl.load(index_starts_ptr + row) * WORD_BITS
    for first_group in range(0, num_groups, _BLOCK_GROUPS):
        groups = first_group + tl.arange(0, _BLOCK_GROUPS)[:, None]
        block = _load_block(sources, groups, num_groups, GROUPS_PER_SCALE)
        grids = tl.load(grids_ptr + row * num_groups + groups, mask=groups < num_groups, other=0).to(tl.int32)
        _, ordinals, starts, ends = _place(
            block, grids, row_scale, VALUE_TYPE, CODE_BITS, GROUPS_PER_SCALE > 0
        )
        lengths = tl.ravel(index_lengths(starts, ends))
        offsets = next_offset + tl.cumsum(lengths, 0) - lengths
        next_offset += tl.sum(lengths)

        # An index may span two words. The groups past the row's end are zeros, and write nothing.
        indexes = tl.ravel(ordinals - starts)
        low_parts = indexes << (offsets % WORD_BITS)
        high_parts = indexes >> 1 >> (31 - offsets % WORD_BITS)
        word_ptrs = out_ptr + offsets // WORD_BITS
        tl.atomic_or(word_ptrs, low_parts, mask=low_parts != 0, sem="relaxed")
        tl.atomic_or(word_ptrs + 1, high_parts, mask=high_parts != 0, sem="relaxed")


def find_cells(values: StoredValues, cell_format: CellFormat, column_scales: Tensor) -> CellCodes:
    num_rows, num_columns = values.bits.shape
    num_groups = num_columns // GROUP_COLUMNS.value
    codes = CellCodes(
        planes=column_scales.new_empty((cell_format.code_bits, num_rows, num_groups), dtype=torch.int32),
        grids=column_scales.new_empty((num_rows, num_groups), dtype=torch.uint8),
        row_scales=column_scales.new_empty(num_rows),
        index_words=column_scales.new_empty(num_rows, dtype=torch.int32),
    )
    _find_cells_kernel[(num_rows,)](
        bits_ptr=values.bits,
        value_scales_ptr=values.scales,
        column_scales_ptr=column_scales,
        planes_ptr=codes.planes,
        grids_ptr=codes.grids,
        row_scales_ptr=codes.row_scales,
        index_words_ptr=codes.index_words,
        plane_stride=codes.planes.stride(0),
        num_groups=codes.grids.shape[1],
        **format_arguments(cell_format),
    )
    return codes


def write_indexes(
    values: StoredValues,
    cell_format: CellFormat,
    column_scales: Tensor,
    codes: CellCodes,
    index_starts: Tensor,
    out: Tensor,
) -> None:
    _write_indexes_kernel[(len(values.bits),)](
        bits_ptr=values.bits,
        value_scales_ptr=values.scales,
        column_scales_ptr=column_scales,
        grids_ptr=codes.grids,
        row_scales_ptr=codes.row_scales,
        index_starts_ptr=index_starts,
        out_ptr=out,
        num_groups=codes.grids.shape[1],
        **format_arguments(cell_format),
    )
