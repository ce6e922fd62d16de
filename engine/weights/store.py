"""Weights by name. Callers never learn whether one is resident or streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from engine.core.plan import Tile
from engine.core.spec import EMBEDDING
from engine.device.base import Device
from engine.weights.arena import HostArena
from engine.weights.ring import Ring


@dataclass(frozen=True, slots=True)
class Matrix:
    tiles: list[tuple[Tile, Tensor | None]]
    """Each tile, with its values if it is resident."""
    whole: Tensor | None
    """All rows as one tensor, if every tile is resident."""
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class WeightStore:
    device: Device
    host: HostArena
    ring: Ring
    embedding: Tensor
    matrices: Mapping[str, Matrix]
    vectors: Mapping[str, Tensor]

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        if self.host.is_pinned(EMBEDDING):
            self.device.ops.gather_rows(self.embedding, tokens, out)
        else:
            self.device.outside_graph(partial(self.device.ops.gather_on_host, self.embedding, tokens, out))

    def multiply(self, name: str, x: Tensor, out: Tensor) -> None:
        """out = x @ matrix.T + bias"""
        matrix, ops = self.matrices[name], self.device.ops
        if matrix.whole is None:
            self.device.outside_graph(partial(self._multiply_tiles, matrix, x, out))
        elif len(matrix.tiles) == 1 or ops.ignores_tiling(x):
            ops.linear(x, matrix.whole, matrix.bias, out)
        else:
            self._multiply_tiles(matrix, x, out)

    def _multiply_tiles(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        for tile, values in matrix.tiles:
            rows = slice(tile.first_row, tile.first_row + tile.rows)
            bias = None if matrix.bias is None else matrix.bias[rows]
            if values is not None:
                self.device.ops.linear(x, values, bias, out[:, rows])
                continue
            with self.ring.lease(tile) as slot:
                values = slot[: tile.nbytes].view(x.dtype).view(tile.rows, -1)
                self.device.ops.linear(x, values, bias, out[:, rows])
