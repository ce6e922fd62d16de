"""Packs matrices on the device, a slice at a time, and finds out beforehand which of them pack."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.plan import Plan
from engine.core.planes import BAND_ROWS, escape_capacity, possible_bits, stored_dtype
from engine.core.spec import Weight
from engine.core.tile import Tile
from engine.device.packed import count_escapes, pack, row_slices
from engine.weights.source import Progress, WeightSource, read_rows


def survey(
    plan: Plan, source: WeightSource, where: torch.device, progress: Progress
) -> dict[str, int | None]:
    """The fewest bits that hold each matrix with room for its escapes, or None. Reads every weight."""
    weights = (*plan.spec.matrices, *plan.spec.experts)
    size = max(tile.cut_weights for tile in plan.base_level.tiles)
    size = max(size, *(BAND_ROWS * weight.columns for weight in weights))
    staging = torch.empty(size, dtype=getattr(torch, plan.dtype), device=where)
    stored = getattr(torch, stored_dtype(plan.spec, plan.dtype) or plan.dtype)

    def holds(weight: Weight, bits: int) -> bool:
        room = escape_capacity(weight.rows, weight.columns)
        cut_rows = size // weight.columns // BAND_ROWS * BAND_ROWS
        for _, values in _slices(source, weight, range(weight.rows), cut_rows, staging):
            room -= count_escapes(values, bits)
            # A config may name a narrower type than its tensors have.
            if room < 0 or (stored != values.dtype and not torch.equal(values.to(stored), values)):
                return False
        return True

    return {
        weight.name: next((n for n in possible_bits(plan.spec, weight, plan.dtype) if holds(weight, n)), None)
        for weight in progress(weights, desc="Surveying weights", unit="matrix")
    }


class Packer:
    """Fills one matrix's planes, index and escapes. Give it the tiles in order."""

    def __init__(self, weight: Weight, index: Tensor, escapes: Tensor, stored: torch.dtype) -> None:
        self._weight, self._index, self._escapes, self._stored = weight, index, escapes, stored
        self._used = 0

    def fill(self, tile: Tile, planes: Sequence[Tensor], source: WeightSource, staging: Tensor) -> None:
        rows = range(tile.first_row, tile.first_row + tile.rows)
        for first, values in _slices(source, self._weight, rows, tile.cut_rows, staging):
            packed = pack(values, tile.bits, self._stored, self._used)
            assert packed.escapes is not None
            room = self._escapes[self._used :][: len(packed.escapes)]
            if len(room) < len(packed.escapes):
                raise ModelError(f"{self._weight.parts[0].name} does not pack as planned. Use --packing off.")
            self._used += len(room.copy_(packed.escapes))
            self._index[first:][: len(packed.index)].copy_(packed.index)
            for plane, part in zip(planes, packed.planes, strict=True):
                plane[first - tile.first_row :][: len(part)].copy_(part)


def _slices(
    source: WeightSource, weight: Weight, rows: range, cut_rows: int, staging: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Each slice's first row and its values, which last until the next."""
    for first in rows[::cut_rows]:
        values = staging[: min(cut_rows, rows.stop - first) * weight.columns].view(-1, weight.columns)
        read_rows(source, weight, first, values)
        for part in row_slices(values):
            yield first + part.start, values[part]
