"""Puts each tensor where the plan says, a tile at a time, with no second copy of the model."""

from contextlib import closing

import torch
from torch import Tensor

from engine.core.plan import Buffer, Plan, Tile, index_buffers
from engine.core.planes import stored_dtype
from engine.core.spec import EMBEDDING, HEAD, Weight
from engine.device.base import Device
from engine.weights.arena import DeviceArena, HostArena, view_as
from engine.weights.packing import Packer
from engine.weights.residency import Residency, tiles_by_matrix
from engine.weights.ring import Ring
from engine.weights.source import Progress, WeightSource, read_rows
from engine.weights.store import Matrix, WeightStore, streamed_planes


def load_weights(
    plan: Plan, source: WeightSource, device: Device, arena: DeviceArena, unpacked: Tensor, progress: Progress
) -> Residency:
    """`unpacked` is the plan's buffer of that name, through which packed weights also pass as they load."""
    spec, dtype = plan.spec, getattr(torch, plan.dtype)
    stored = getattr(torch, stored_dtype(spec, plan.dtype) or plan.dtype)
    host = HostArena(device, plan.manifest, "host weights")
    embedding = view_as(host.bytes_of(EMBEDDING), Buffer(spec.embedding.shape, plan.dtype))
    tiles_of, at_top = tiles_by_matrix(plan), tiles_by_matrix(plan.levels[-1])
    bar = progress(desc="Loading weights", total=len(plan.tiles) + len(tiles_of[HEAD]), unit="tile")

    def load_matrix(weight: Weight, tiles: list[Tile]) -> Matrix:
        resident = _share_out(planes_of[weight.name], tiles)
        index = escapes = packer = None
        if tiles[0].packed:
            index, escapes = map(arena.take, index_buffers(weight.rows, weight.columns))
            packer = Packer(weight, index, escapes, stored)
        for tile, top, planes in zip(tiles, at_top[weight.name], resident, strict=True):
            pinned = streamed_planes(top, host.bytes_of(top.name), dtype) if top.streamed else ()
            evictable = planes[top.resident_planes :]
            planes += pinned[len(evictable) :]
            if packer is None:
                read_rows(source, weight, tile.first_row, planes[0])
            else:
                packer.fill(tile, planes, source, unpacked)
            for plane, spare in zip(evictable, pinned, strict=False):
                spare.copy_(plane)
            bar.update(1)
        whole = tuple(planes_of[weight.name][: min(tile.resident_planes for tile in tiles)])
        bias = vectors.get(f"{weight.name}.bias")
        return Matrix(whole, list(zip(tiles, resident, strict=True)), tiles[0].cut_rows, index, escapes, bias)

    planes_of = _take_planes(plan, arena)
    vectors = {vector.name: arena.take(Buffer(vector.shape, plan.dtype)) for vector in spec.vectors}
    with closing(bar):
        for vector in spec.vectors:
            read_rows(source, vector, 0, vectors[vector.name])
        for tile in tiles_of[HEAD]:  # the embedding has the head's shape, so the same cuts serve
            read_rows(source, spec.embedding, tile.first_row, embedding.narrow(0, tile.first_row, tile.rows))
            bar.update(1)
        matrices = {weight.name: load_matrix(weight, tiles_of[weight.name]) for weight in spec.matrices}
    ring = Ring(device, host, [], [])
    return Residency(WeightStore(device, host, ring, embedding, matrices, vectors, unpacked, stored))


def _take_planes(plan: Plan, arena: DeviceArena) -> dict[str, list[Tensor]]:
    """What is resident of each matrix's planes. They lie in the order in which the levels evict them."""
    levels = [tiles_by_matrix(level) for level in plan.levels]
    counts = [
        {name: max(t.resident_planes for t in tiles) for name, tiles in each.items()} for each in levels
    ]
    wanted = [(name, number) for name, count in counts[0].items() for number in range(count)]
    taken = {}
    for name, number in sorted(wanted, key=lambda plane: sum(each[plane[0]] > plane[1] for each in counts)):
        holders = [tile for tile in levels[0][name] if tile.resident_planes > number]
        rows, columns, width = sum(t.rows for t in holders), holders[0].columns, holders[0].widths[number]
        packed, raw = Buffer((rows, columns * width // 16), "int16"), Buffer((rows, columns), plan.dtype)
        taken[name, number] = arena.take(packed if holders[0].packed else raw)
    return {name: [taken[name, number] for number in range(count)] for name, count in counts[0].items()}


def _share_out(planes: list[Tensor], tiles: list[Tile]) -> list[tuple[Tensor, ...]]:
    """Each tile's rows of the planes."""
    resident: dict[Tile, tuple[Tensor, ...]] = dict.fromkeys(tiles, ())
    for number, plane in enumerate(planes):
        holders = [tile for tile in tiles if tile.resident_planes > number]
        for tile, part in zip(holders, plane.split([tile.rows for tile in holders]), strict=True):
            resident[tile] += (part,)
    return list(resident.values())
