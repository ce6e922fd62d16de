"""Writes a matrix's tiles in the form that the plan gives them: raw, packed or quantised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.planes import index_buffers, slice_weights
from engine.core.quantisation import QuantScheme
from engine.core.spec import Weight
from engine.core.tile import Tile
from engine.device.quantised import lay_out, quantise
from engine.weights.arena import DeviceArena
from engine.weights.packing import Packer
from engine.weights.source import WeightSource, pieces, read_rows


class Filler:
    """Give it the tiles in order. If they are packed, it takes their index and escapes from the arena."""

    def __init__(
        self,
        source: WeightSource,
        weight: Weight,
        packed: bool,
        arena: DeviceArena,
        staging: Tensor,
        stored: torch.dtype,
    ) -> None:
        self._source, self._weight, self._staging = source, weight, staging
        self.index: Tensor | None = None
        self.escapes: Tensor | None = None
        self._packer = None
        if packed:
            self.index, self.escapes = map(arena.take, index_buffers(weight.rows, weight.columns))
            self._packer = Packer(weight, self.index, self.escapes, stored)

    def fill(self, tile: Tile, planes: Sequence[Tensor]) -> None:
        if self._packer:
            self._packer.fill(tile, planes, self._source, self._staging)
        elif tile.scheme:
            step = max(slice_weights(self._staging.is_cpu) // tile.columns, 1)
            for first in range(0, tile.rows, step):
                self._quantise(tile.first_row + first, tile.scheme, planes[0][first : first + step])
        else:
            read_rows(self._source, self._weight, tile.first_row, planes[0])

    def _quantise(self, first_row: int, scheme: QuantScheme, lines: Tensor) -> None:
        source, where = self._source, self._staging.device
        for part, rows, place in pieces(self._weight, first_row, len(lines)):
            if (codes := source.quant_config(part, rows, scheme, where)) is None:
                values = torch.empty(len(rows), part.shape[1], device=where)
                source.read(part, rows.start, values)
                codes = quantise(values, scheme)
            if not codes.scales.isfinite().all():
                raise ModelError(f"{part.name} holds values that are not finite, so it cannot be quantised.")
            lines[place].copy_(lay_out(codes, scheme))
