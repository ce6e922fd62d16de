"""Puts weights into cells as they load, on the device and `matmul_rows` at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.formats.base import WeightFormat
from engine.core.formats.cells import GROUP_COLUMNS, CellFormat
from engine.core.spec import Weight
from engine.core.tile import Tile
from engine.device.cell_encoding import SPARE_WORDS, StoredValues
from engine.device.cells import Cells, to_bands
from engine.device.encoded import row_slices
from engine.device.reference import Ops
from engine.weights.formats.base import WeightMethod
from engine.weights.formats.quantised import read_codes
from engine.weights.source import WeightSource, parts_of_rows, read_rows


@dataclass(kw_only=True)
class CellMethod(WeightMethod):
    """The matrix must have been surveyed."""

    format: CellFormat

    def load_tile(self, tile: Tile, planes: Sequence[Tensor], source: WeightSource, scratch: Tensor) -> None:
        surveyed_scales = self.plan.spec.surveyed_cells[self.weight.name].column_scales
        column_scales = torch.frombuffer(bytearray(surveyed_scales), dtype=torch.float32).to(scratch.device)

        for start in range(0, tile.rows, tile.matmul_rows):
            slice_planes = tuple(plane[start : start + tile.matmul_rows] for plane in planes)
            first_row = tile.first_row + start
            room = scratch[: len(slice_planes[0]) * tile.columns].view(-1, tile.columns)
            if self.weight.scheme:
                values = read_quantised_values(source, self.weight, first_row, room)
            else:
                read_rows(source, self.weight, first_row, out=room)
                values = StoredValues.from_floats(room, self.format.value_type)
            if not encode(self.ops, values, column_scales, out=self.view(slice_planes, first_row)):
                raise ModelError(f"{self.weight.parts[0].name} does not pack as planned. Use --packing off.")

    def view(self, planes: tuple[Tensor, ...], first_row: int = 0) -> Cells:
        grids, row_scales, column_scales, index_starts = self.metadata
        rows = slice(first_row, first_row + planes[0].shape[0])
        return Cells(
            cell_format=self.format,
            planes=planes,
            grids=grids[rows],
            row_scales=row_scales[rows],
            column_scales=column_scales,
            index_starts=index_starts[rows],
        )

    def for_draft(self, draft_format: WeightFormat) -> Self:
        assert isinstance(draft_format, CellFormat)
        return replace(self, format=draft_format)


def encode(ops: Ops, values: StoredValues, column_scales: Tensor, out: Cells) -> bool:
    """Fills `out`, whose planes may be in host RAM. Returns False if it has no room for the indexes."""
    codes = ops.find_cells(values, out.format, column_scales)
    index_plane = out.planes[-1]
    if int(codes.index_words.sum()) + SPARE_WORDS > index_plane.numel():
        return False
    out.grids.copy_(to_bands(codes.grids))
    out.row_scales.copy_(codes.row_scales)
    out.column_scales.copy_(column_scales.view(-1, GROUP_COLUMNS).T)
    out.index_starts.copy_(codes.index_words.cumsum(0) - codes.index_words)
    for plane, words in zip(out.code_planes, codes.planes, strict=True):
        plane.copy_(to_bands(words))
    if out.value_scales is not None and values.scales is not None:
        out.value_scales.copy_(values.scales)

    indexes = codes.index_words.new_zeros(index_plane.numel())
    ops.write_indexes(values, out.format, column_scales, codes, out.index_starts, out=indexes)
    index_plane.copy_(indexes.view_as(index_plane))
    return True


def read_quantised_values(source: WeightSource, weight: Weight, first_row: int, room: Tensor) -> StoredValues:
    """Reads as many rows as `room` has. It is contiguous, and is overwritten with their bits."""
    assert weight.scheme is not None
    num_rows, num_columns = room.shape
    bits = room.view(-1).view(torch.int16)[: room.numel()].view(room.shape)
    scales = room.new_empty((num_rows, num_columns // weight.scheme.group), dtype=torch.float32)
    for rows in row_slices(room):
        for part, part_rows, out_rows in parts_of_rows(
            weight, first_row + rows.start, rows.stop - rows.start
        ):
            values = StoredValues.from_codes(read_codes(source, part, part_rows, weight.scheme, room.device))
            assert values.scales is not None
            bits[rows][out_rows] = values.bits
            scales[rows][out_rows] = values.scales
    return StoredValues(bits, scales)
