"""Puts each tensor where the plan says, a tile at a time, with no second copy of the model."""

from collections.abc import Callable
from contextlib import closing
from itertools import groupby
from typing import Any, Protocol

from torch import Tensor

from engine.core.plan import Buffer, Plan, Tile
from engine.core.spec import EMBEDDING, HEAD, Part, Weight
from engine.device.base import Device
from engine.weights.arena import DeviceArena, HostArena, view_as
from engine.weights.ring import Ring
from engine.weights.store import Matrix, WeightStore

Progress = Callable[..., Any]
"""Makes a progress bar: `tqdm`, or anything called like it."""


class WeightSource(Protocol):
    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        """Fill `out`, on any device and in any float type, with the part's rows from `first_row` on."""


def load_weights(
    plan: Plan, source: WeightSource, device: Device, arena: DeviceArena, progress: Progress
) -> WeightStore:
    spec = plan.spec
    host = HostArena(device, plan.manifest)
    table = Buffer(spec.embedding.shape, plan.dtype)
    embedding = view_as(host.bytes_of(EMBEDDING, table.nbytes), table)
    tiles_of = {name: list(tiles) for name, tiles in groupby(plan.tiles, key=lambda tile: tile.matrix)}
    bar = progress(desc="Loading weights", total=len(plan.tiles) + len(tiles_of[HEAD]), unit="tile")

    def load_tile(weight: Weight, tile: Tile, values: Tensor) -> None:
        _read_rows(source, weight, tile.first_row, values)
        bar.update(1)

    def load_matrix(weight: Weight, tiles: list[Tile]) -> Matrix:
        resident = not any(tile.streamed for tile in tiles)
        whole = arena.take(Buffer(weight.shape, plan.dtype)) if resident else None
        placed = []
        for tile in tiles:
            buffer = Buffer((tile.rows, weight.columns), plan.dtype)
            if tile.streamed:
                values = view_as(host.bytes_of(tile.name, tile.nbytes), buffer)
            else:
                values = arena.take(buffer) if whole is None else whole.narrow(0, tile.first_row, tile.rows)
            load_tile(weight, tile, values)
            placed.append((tile, None if tile.streamed else values))
        return Matrix(placed, whole, vectors.get(f"{weight.name}.bias"))

    slots = [arena.take_bytes(plan.memory.ring_bytes // plan.ring_slots) for _ in range(plan.ring_slots)]
    vectors = {vector.name: arena.take(Buffer(vector.shape, plan.dtype)) for vector in spec.vectors}
    with closing(bar):
        for vector in spec.vectors:
            _read_rows(source, vector, 0, vectors[vector.name])
        for tile in tiles_of[HEAD]:  # the embedding has the head's shape, so the same cuts serve
            load_tile(spec.embedding, tile, embedding.narrow(0, tile.first_row, tile.rows))
        matrices = {weight.name: load_matrix(weight, tiles_of[weight.name]) for weight in spec.matrices}

    ring = Ring(device, host, [tile for tile in plan.tiles if tile.streamed], slots)
    return WeightStore(device, host, ring, embedding, matrices, vectors)


def _read_rows(source: WeightSource, weight: Weight, first_row: int, out: Tensor) -> None:
    """Fill `out` with rows of the weight, which may come from several parts."""
    part_start = 0
    for part in weight.parts:
        low, high = max(first_row, part_start), min(first_row + len(out), part_start + part.shape[0])
        if low < high:
            source.read(part, low - part_start, out[low - first_row : high - first_row])
        part_start += part.shape[0]
