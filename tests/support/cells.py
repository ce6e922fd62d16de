"""Matrices in the cell format, made without an engine."""

from dataclasses import replace

import torch

from engine.core.formats.cells import CellFormat
from engine.device.cell_encoding import column_scales_for
from engine.device.cells import Cells
from tests.support.models import WHERE


def random_column_scales(num_columns, where):
    sizes = torch.randn(num_columns, generator=torch.Generator().manual_seed(0)).exp().to(where)
    return column_scales_for(sizes, torch.ones_like(sizes))


def encode(ops, values, value_type, column_scales=None):
    """`values` is a `StoredValues`. The indexes get just the room that they need."""
    num_rows, num_columns = values.bits.shape
    if column_scales is None:
        column_scales = random_column_scales(num_columns, values.bits.device)
    is_quantised = values.scales is not None
    scale_columns = num_columns // values.scales.shape[1] if is_quantised else None
    cell_format = CellFormat(value_type, 5 if is_quantised else 8, 0, scale_columns)

    codes = ops.find_cells(values, cell_format, column_scales)
    index_starts = codes.index_words.cumsum(0, dtype=torch.int32) - codes.index_words
    words_per_row = (int(codes.index_words.sum()) + 1) // num_rows + 1
    indexes = index_starts.new_zeros(num_rows, words_per_row)
    ops.write_indexes(values, cell_format, column_scales, codes, index_starts, indexes.view(-1))
    scale_planes = [values.scales.view(torch.int32)] if is_quantised else []
    return Cells(
        cell_format=cell_format.with_room_for(words_per_row, num_columns),
        planes=(*codes.planes, *scale_planes, indexes),
        grids=codes.grids,
        row_scales=codes.row_scales,
        column_scales=column_scales,
        index_starts=index_starts,
    )


def draft_of(weight, bits):
    return replace(weight, cell_format=weight.format.draft_format(bits), planes=weight.planes[:bits])


def unpacked(ops, weight, dtype):
    out = torch.full(weight.shape, 7.0, dtype=dtype, device=WHERE)
    ops.unpack(weight, out)
    return out
