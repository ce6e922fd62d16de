"""Loads weights as plain values of the compute type."""

from collections.abc import Sequence

from torch import Tensor

from engine.core.tile import Tile
from engine.weights.formats.base import WeightMethod
from engine.weights.source import WeightSource, read_rows


class RawMethod(WeightMethod):
    def load_tile(self, tile: Tile, planes: Sequence[Tensor], source: WeightSource, scratch: Tensor) -> None:
        read_rows(source, self.weight, tile.first_row, out=planes[0])

    def view(self, planes: tuple[Tensor, ...], first_row: int = 0) -> Tensor:
        return planes[0]
