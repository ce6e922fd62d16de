"""Rebuilds exact weights from their cells and indexes, for cuBLAS to read.

A program is one warp, and rebuilds one row. Each thread takes a whole group at a time, so its 32
codes come from one word of each plane. A prefix sum across the warp then says where its indexes start.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.formats.cells import run_groups
from engine.device.cells import Cells
from engine.device.kernels.cell_layout import (
    GROUP_COLUMNS,
    NUM_ORDINALS,
    NUM_SLOTS,
    RANGE_BITS,
    WORD_BITS,
    banded_offsets,
    cell_widths_of,
    format_arguments,
    gather_codes,
    index_lengths,
    load_value_scales,
    ordinal_ranges,
    values_of,
    zeros_of,
)

_BLOCK_GROUPS = 32


@triton.jit
def _read_bits(words_ptr, offsets, mask):
    """Returns the 32 bits from each offset on."""
    word_ptrs = words_ptr + (offsets >> 5)
    low = tl.load(word_ptrs, mask=mask).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(word_ptrs + 1, mask=mask).to(tl.uint32, bitcast=True).to(tl.uint64)
    return (((high << 32) | low) >> (offsets & 31).to(tl.uint64)).to(tl.int32)


@triton.jit
def _stack(columns):
    """Turns a tuple of 32 columns, each [group], into [group, column]."""
    for _ in tl.static_range(5):
        joined = ()
        for index in tl.static_range(len(columns) // 2):
            joined += (tl.join(columns[index], columns[index + len(columns) // 2]),)
        columns = joined
    return tl.reshape(columns[0], [columns[0].shape[0], GROUP_COLUMNS])


@triton.jit(do_not_specialize=["num_runs"])
def _rebuild_kernel(
    plane_ptrs,
    value_scales_ptr,
    indexes_ptr,
    grids_ptr,
    row_scales_ptr,
    column_scales_ptr,
    index_starts_ptr,
    out_ptr,
    num_runs,
    VALUE_TYPE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUPS_PER_SCALE: tl.constexpr,
    RUN_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):
    """Writes a contiguous matrix. If `out_ptr` is int16, it gets the values' own bits."""
    CELLS_PER_UNIT: tl.constexpr = 2 ** (CODE_BITS - RANGE_BITS)
    num_groups = num_runs * RUN_GROUPS
    row = tl.program_id(0)
    row_scale = tl.load(row_scales_ptr + row)
    next_offset = tl.load(index_starts_ptr + row) * WORD_BITS

    for first_group in range(0, num_groups, BLOCK_GROUPS):
        groups = first_group + tl.arange(0, BLOCK_GROUPS)
        mask = groups < num_groups
        group_offsets = banded_offsets(row, groups, num_runs, RUN_GROUPS)
        planes = ()
        for plane in tl.static_range(CODE_BITS):
            planes += (tl.load(plane_ptrs[plane] + group_offsets, mask=mask).to(tl.uint32, bitcast=True),)
        code_words = gather_codes(planes, 8)
        grids = tl.load(grids_ptr + group_offsets, mask=mask).to(tl.int32)
        value_scales = None
        if value_scales_ptr is not None:
            value_scales = load_value_scales(value_scales_ptr, row, groups, num_groups, GROUPS_PER_SCALE)
        unscaled_widths = cell_widths_of(grids, row_scale, value_scales, CODE_BITS)

        # The cells give each weight's sign, its first possible ordinal, and the length of its index.
        first_values = ()
        lengths = ()
        group_bits = tl.zeros([BLOCK_GROUPS], tl.int32)
        for column in tl.static_range(GROUP_COLUMNS):
            field = code_words[column // 2 % 8] >> (column % 2 * 16 + column // 16 * 8 + 8 - CODE_BITS)
            signed_cells = (field & (2**CODE_BITS - 1)).to(tl.int32) - zeros_of(grids) * CELLS_PER_UNIT
            signs = signed_cells >> 31
            cell_widths = unscaled_widths * tl.load(
                column_scales_ptr + column * num_groups + groups, mask=mask
            )
            outward_cells = (signed_cells ^ signs).to(tl.float32)
            starts, ends = ordinal_ranges(outward_cells, cell_widths, grids, VALUE_TYPE)
            first_values += (starts | (signs & NUM_ORDINALS),)
            lengths += (index_lengths(starts, ends),)
            group_bits += lengths[column]
        offsets = next_offset + tl.cumsum(group_bits, 0) - group_bits
        next_offset += tl.sum(group_bits)

        # Two indexes always fit in 32 bits.
        values = ()
        for slot in tl.static_range(NUM_SLOTS):
            bits = _read_bits(indexes_ptr, offsets, mask)
            for column in tl.static_range(2 * slot, 2 * slot + 2):
                value = first_values[column] + (bits & ((1 << lengths[column]) - 1))
                if value_scales_ptr is not None:
                    value = values_of(value, VALUE_TYPE) * value_scales
                elif out_ptr.dtype.element_ty != tl.int16:
                    value = values_of(value, VALUE_TYPE)
                values += (value.to(out_ptr.dtype.element_ty),)
                bits >>= lengths[column]
                offsets += lengths[column]
        out_offsets = (row * num_groups + groups)[:, None] * GROUP_COLUMNS + tl.arange(0, GROUP_COLUMNS)[
            None, :
        ]
        tl.store(out_ptr + out_offsets, _stack(values), mask=mask[:, None])


def unpack(weight: Cells, out: Tensor) -> None:
    """`weight` must have all its planes."""
    num_rows, num_groups = weight.grids.shape
    if out.dtype == getattr(torch, weight.format.value_type, None):
        out = out.view(torch.int16)
    _rebuild_kernel[(num_rows,)](
        plane_ptrs=weight.code_planes,
        value_scales_ptr=weight.value_scales,
        indexes_ptr=weight.planes[-1],
        grids_ptr=weight.grids,
        row_scales_ptr=weight.row_scales,
        column_scales_ptr=weight.column_scales,
        index_starts_ptr=weight.index_starts,
        out_ptr=out,
        num_runs=num_groups // run_groups(num_groups),
        RUN_GROUPS=run_groups(num_groups),
        BLOCK_GROUPS=_BLOCK_GROUPS,
        num_warps=1,
        **format_arguments(weight.format),
    )
