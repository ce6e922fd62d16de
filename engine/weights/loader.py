"""Puts each tensor where the plan says, a tile at a time, with no second copy of the model."""

from collections.abc import Sequence
from contextlib import closing, nullcontext

import torch
from torch import Tensor

from engine.core.buffers import Buffer, vector_buffer
from engine.core.hashing import model_digest
from engine.core.manifest import DISK_STAGING
from engine.core.plan import PassPlan
from engine.core.planes import stored_dtype
from engine.core.spec import EMBEDDING, HEAD, Weight
from engine.core.tile import Tile
from engine.device.base import Device
from engine.weights.arena import DeviceArena, HostArena, plane_buffer, planes_in, view_as
from engine.weights.disk import DiskReader
from engine.weights.experts import load_experts
from engine.weights.filling import Filler
from engine.weights.residency import Residency, tiles_by_matrix
from engine.weights.ring import Ring
from engine.weights.source import Progress, WeightSource, read_rows
from engine.weights.store import Matrix, WeightStore
from engine.weights.tile_file import TileFile


def load_weights(
    levels: Sequence[PassPlan],
    source: WeightSource,
    device: Device,
    arena: DeviceArena,
    unpacked: Tensor,
    progress: Progress,
) -> Residency:
    """`unpacked` is the plan's buffer of that name, through which packed weights also pass as they load."""
    plan = levels[0]
    spec, dtype = plan.spec, getattr(torch, plan.dtype)
    stored = getattr(torch, stored_dtype(spec, plan.dtype) or plan.dtype)
    host = HostArena(device, plan.manifest, "host weights")
    embedding = view_as(host.bytes_of(EMBEDDING), Buffer(spec.embedding.shape, plan.dtype))
    tiles_of, at_top = tiles_by_matrix(plan), tiles_by_matrix(levels[-1])
    staging = [host.bytes_of(name) for name in DISK_STAGING] if plan.disk_bytes else []
    file = TileFile(plan, model_digest(spec, source.revision)) if staging else None
    steps = len(plan.tiles) + len(tiles_of[HEAD]) + len(spec.experts) // 2
    bar = progress(desc="Loading weights", total=steps, unit="tile")

    def filler_of(weight: Weight, packed: bool) -> Filler:
        return Filler(source, weight, packed, arena, unpacked, stored)

    def load_tile(filler: Filler, tile: Tile, top: Tile, resident: tuple[Tensor, ...]) -> None:
        if file and tile.name in plan.manifest.on_disk:
            if tile.packed or not file.is_whole:  # a packed tile's index is resident, so it is packed anew
                filler.fill(tile, resident + planes_in(tile, staging[0], dtype, len(resident)))
                file.write(tile.name, staging[0])
            return
        pinned = planes_in(top, host.bytes_of(top.name), dtype, top.resident_planes) if top.streamed else ()
        evictable = resident[top.resident_planes :]
        filler.fill(tile, resident + pinned[len(evictable) :])
        for plane, spare in zip(evictable, pinned, strict=False):
            spare.copy_(plane)

    def load_matrix(weight: Weight, tiles: list[Tile]) -> Matrix:
        resident, filler = _share_out(planes_of[weight.name], tiles), filler_of(weight, tiles[0].packed)
        for each in zip(tiles, at_top[weight.name], resident, strict=True):
            load_tile(filler, *each)
            bar.update(1)
        whole = tuple(planes_of[weight.name][: min(tile.resident_planes for tile in tiles)])
        return Matrix(
            *(
                whole,
                list(zip(tiles, resident, strict=True)),
                tiles[0].cut_rows,
                filler.index,
                filler.escapes,
            ),
            *(vectors.get(f"{weight.name}.bias"), weight.scheme, weight.columns),
        )

    # What the levels give up must come first, next to KV.
    cache_shrinks = levels[-1].memory.expert_bytes < plan.memory.expert_bytes
    slots = arena.take_bytes(plan.memory.expert_bytes) if cache_shrinks else None
    planes_of = _take_planes(levels, arena)
    slots = arena.take_bytes(plan.memory.expert_bytes) if slots is None else slots
    vectors = {vector.name: arena.take(vector_buffer(vector, plan.dtype)) for vector in spec.vectors}
    with closing(bar), file.checked_or_rebuilt(staging[0]) if file else nullcontext():
        experts = None
        if plan.experts:
            experts = load_experts(plan, device, host, arena, slots, filler_of, lambda: bar.update(1))
        for vector in spec.vectors:
            read_rows(source, vector, 0, vectors[vector.name])
        for tile in tiles_of[HEAD]:  # the embedding has the head's shape, so the same cuts serve
            read_rows(source, spec.embedding, tile.first_row, embedding.narrow(0, tile.first_row, tile.rows))
            bar.update(1)
        matrices = {weight.name: load_matrix(weight, tiles_of[weight.name]) for weight in spec.matrices}
        source.check_unchanged()
    store = WeightStore(
        device, host, Ring(device, host, [], []), embedding, matrices, vectors, unpacked, stored, experts
    )
    return Residency(store, DiskReader(file, list(plan.manifest.on_disk), staging) if file else None)


def _take_planes(plans: Sequence[PassPlan], arena: DeviceArena) -> dict[str, list[Tensor]]:
    """What is resident of each matrix's planes. They lie in the order in which the levels evict them."""
    levels = [tiles_by_matrix(level) for level in plans]
    counts = [
        {name: max(t.resident_planes for t in tiles) for name, tiles in each.items()} for each in levels
    ]
    wanted = [(name, number) for name, count in counts[0].items() for number in range(count)]
    taken = {}
    for name, number in sorted(wanted, key=lambda plane: sum(each[plane[0]] > plane[1] for each in counts)):
        holders = [tile for tile in levels[0][name] if tile.resident_planes > number]
        rows = sum(tile.rows for tile in holders)
        taken[name, number] = arena.take(plane_buffer(holders[0], number, rows, plans[0].dtype))
    return {name: [taken[name, number] for number in range(count)] for name, count in counts[0].items()}


def _share_out(planes: list[Tensor], tiles: list[Tile]) -> list[tuple[Tensor, ...]]:
    """Each tile's rows of the planes."""
    resident: dict[Tile, tuple[Tensor, ...]] = dict.fromkeys(tiles, ())
    for number, plane in enumerate(planes):
        holders = [tile for tile in tiles if tile.resident_planes > number]
        for tile, part in zip(holders, plane.split([tile.rows for tile in holders]), strict=True):
            resident[tile] += (part,)
    return list(resident.values())
