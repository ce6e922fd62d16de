"""Lays out what is not resident: in host RAM and, where that is short, on disk."""

from collections.abc import Collection
from dataclasses import replace
from math import lcm

from engine.core.expert_cache import ExpertCache
from engine.core.manifest import DISK_STAGING, Manifest, experts_entry
from engine.core.plan import Plan
from engine.core.sizes import ITEM_BYTES, PAGE_BYTES, GiB, round_up
from engine.core.spec import EMBEDDING, HEAD, ModelSpec
from engine.core.tile import Tile

_REGION_BYTES = GiB


def lay_out_host(
    spec: ModelSpec,
    item_bytes: int,
    tiles: tuple[Tile, ...],
    experts: ExpertCache | None,
    on_disk: Collection[str] = (),
) -> Manifest:
    row_bytes, streamed = spec.hidden * item_bytes, [tile for tile in tiles if tile.streamed]
    entries = {EMBEDDING: range(spec.vocabulary * row_bytes)}
    sizes: dict[str, int] = {}
    filed, file_end = {}, 0
    if on_disk:
        largest_bytes = max(tile.streamed_bytes for tile in streamed if tile.name in on_disk)
        sizes |= dict.fromkeys(DISK_STAGING, round_up(largest_bytes, PAGE_BYTES))
    if experts and not experts.resident:
        sizes |= dict.fromkeys(map(experts_entry, experts.layers), experts.per_layer * experts.record_bytes)
    for tile in streamed:
        if _is_in_embedding(spec, tile):
            entries[tile.name] = entries[EMBEDDING][tile.first_row * row_bytes :][: tile.nbytes]
        elif tile.name in on_disk:
            filed[tile.name] = range(file_end, file_end + tile.streamed_bytes)
            file_end += round_up(tile.streamed_bytes, PAGE_BYTES)
        else:
            sizes[tile.name] = tile.streamed_bytes

    end, starts = round_up(spec.vocabulary * row_bytes, PAGE_BYTES), [0]
    for name, nbytes in sizes.items():
        if len(starts) == 1 or end - starts[-1] >= _REGION_BYTES:
            starts.append(end)
        entries[name] = range(end, end + nbytes)
        end += round_up(nbytes, PAGE_BYTES)
    return Manifest(entries, tuple(map(range, starts, [*starts[1:], end])), filed)


def spill_to_disk(plan: Plan, nbytes: int, folder: str | None) -> Plan:
    """A layout that pins at least `nbytes` less, or else as little as it can.

    The disk gets a steady share of the bytes passed so far, so that it never waits for a run from RAM.
    """
    tiles = [
        tile for tile in plan.base_level.tiles if tile.streamed and not _is_in_embedding(plan.spec, tile)
    ]
    sizes = [round_up(tile.streamed_bytes, PAGE_BYTES) for tile in tiles]
    total_bytes, wanted_bytes = sum(sizes), nbytes + len(DISK_STAGING) * max(sizes, default=0)
    on_disk, passed_bytes, chosen_bytes = set(), 0, 0
    for tile, own_bytes in zip(tiles, sizes, strict=True):
        passed_bytes += own_bytes
        if chosen_bytes * total_bytes < wanted_bytes * passed_bytes:
            chosen_bytes += own_bytes
            on_disk.add(tile.name)
    manifest = lay_out_host(
        plan.spec, ITEM_BYTES[plan.dtype], plan.base_level.tiles, plan.base_level.experts, on_disk
    )
    return plan.replace_in_levels(manifest=replace(manifest, disk_folder=folder))


def lay_out_blocks(count: int, block_bytes: int) -> Manifest:
    """The KV tier in host RAM. Its blocks lie end to end, and need no names."""
    unit_bytes, end = lcm(block_bytes, PAGE_BYTES), count * block_bytes
    starts = range(0, end, max(_REGION_BYTES // unit_bytes, 1) * unit_bytes)
    return Manifest({}, tuple(map(range, starts, [*starts[1:], end])))


def _is_in_embedding(spec: ModelSpec, tile: Tile) -> bool:
    """A tied head streams out of the embedding."""
    return tile.matrix == HEAD and spec.tied and not tile.packed
