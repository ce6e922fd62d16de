"""Puts each tensor where the plan says, a tile at a time, with no second copy of the model."""

from contextlib import closing
from itertools import groupby

import torch
from torch import Tensor

from engine.core.plan import Buffer, Plan, Tile, index_buffers
from engine.core.planes import stored_dtype
from engine.core.spec import EMBEDDING, HEAD, Weight
from engine.device.base import Device
from engine.weights.arena import DeviceArena, HostArena, view_as
from engine.weights.packing import Packer
from engine.weights.ring import Ring
from engine.weights.source import Progress, WeightSource, read_rows
from engine.weights.store import Matrix, WeightStore, streamed_planes


def load_weights(
    plan: Plan, source: WeightSource, device: Device, arena: DeviceArena, unpacked: Tensor, progress: Progress
) -> WeightStore:
    """`unpacked` is the plan's buffer of that name, through which packed weights also pass as they load."""
    spec, dtype = plan.spec, getattr(torch, plan.dtype)
    stored = getattr(torch, stored_dtype(spec, plan.dtype) or plan.dtype)
    host = HostArena(device, plan.manifest)
    table = Buffer(spec.embedding.shape, plan.dtype)
    embedding = view_as(host.bytes_of(EMBEDDING, table.nbytes), table)
    tiles_of = {name: list(tiles) for name, tiles in groupby(plan.tiles, key=lambda tile: tile.matrix)}
    bar = progress(desc="Loading weights", total=len(plan.tiles) + len(tiles_of[HEAD]), unit="tile")

    def load_matrix(weight: Weight, tiles: list[Tile]) -> Matrix:
        whole, resident = _take_planes(arena, tiles, plan)
        index = escapes = packer = None
        if tiles[0].packed:
            index, escapes = map(arena.take, index_buffers(weight.rows, weight.columns))
            packer = Packer(weight, index, escapes, stored)
        for tile, planes in zip(tiles, resident, strict=True):
            if tile.streamed:
                planes += streamed_planes(tile, host.bytes_of(tile.name, tile.streamed_bytes), dtype)
            if packer is None:
                read_rows(source, weight, tile.first_row, planes[0])
            else:
                packer.fill(tile, planes, source, unpacked)
            bar.update(1)
        streaming = list(zip(tiles, resident, strict=True)) if any(tile.streamed for tile in tiles) else []
        bias = vectors.get(f"{weight.name}.bias")
        return Matrix(whole, streaming, tiles[0].cut_rows, index, escapes, bias)

    slots = [arena.take_bytes(plan.memory.ring_bytes // plan.ring_slots) for _ in range(plan.ring_slots)]
    vectors = {vector.name: arena.take(Buffer(vector.shape, plan.dtype)) for vector in spec.vectors}
    with closing(bar):
        for vector in spec.vectors:
            read_rows(source, vector, 0, vectors[vector.name])
        for tile in tiles_of[HEAD]:  # the embedding has the head's shape, so the same cuts serve
            read_rows(source, spec.embedding, tile.first_row, embedding.narrow(0, tile.first_row, tile.rows))
            bar.update(1)
        matrices = {weight.name: load_matrix(weight, tiles_of[weight.name]) for weight in spec.matrices}

    ring = Ring(device, host, [tile for tile in plan.tiles if tile.streamed], slots)
    return WeightStore(device, host, ring, embedding, matrices, vectors, unpacked, stored)


def _take_planes(
    arena: DeviceArena, tiles: list[Tile], plan: Plan
) -> tuple[tuple[Tensor, ...], list[tuple[Tensor, ...]]]:
    """The planes that are resident for a whole matrix, and for each tile. Each plane is one byte range."""
    whole: tuple[Tensor, ...] = ()
    resident: dict[Tile, tuple[Tensor, ...]] = dict.fromkeys(tiles, ())
    for number, width in enumerate(tiles[0].widths):
        if not (holders := [tile for tile in tiles if tile.resident_planes > number]):
            break
        heights, columns = [tile.rows for tile in holders], tiles[0].columns
        raw, packed = (
            Buffer((sum(heights), columns), plan.dtype),
            Buffer((sum(heights), columns * width // 16), "int16"),
        )
        plane = arena.take(packed if tiles[0].packed else raw)
        whole += (plane,) if len(holders) == len(tiles) else ()
        for tile, part in zip(holders, plane.split(heights), strict=True):
            resident[tile] += (part,)
    return whole, list(resident.values())
