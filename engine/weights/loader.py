"""Puts each weight where the plan says, a tile at a time, with no second copy of the model."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import torch
from torch import Tensor

from engine.core.buffers import Buffer, vector_buffer
from engine.core.errors import PlanError
from engine.core.expert_cache import ExpertCache, slot_table_buffers
from engine.core.hashing import model_digest
from engine.core.manifest import DISK_STAGING, experts_entry
from engine.core.plan import PassPlan
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, format_size, round_up
from engine.core.spec import EMBEDDING, HEAD, Weight
from engine.core.tile import Tile
from engine.device.base import Device
from engine.device.experts import ExpertMatrices, ExpertSlotTable
from engine.weights.arena import DeviceArena, HostArena, view_as, view_planes
from engine.weights.disk import DiskReader
from engine.weights.experts import ExpertStore
from engine.weights.formats.base import WeightMethod
from engine.weights.formats.registry import create_method
from engine.weights.residency import LoadedWeights, tiles_by_matrix
from engine.weights.ring import Ring
from engine.weights.source import Progress, WeightSource, read_rows
from engine.weights.store import Matrix, PlacedTile, WeightStore
from engine.weights.tile_file import TileFile


def load_weights(
    levels: Sequence[PassPlan],
    source: WeightSource,
    device: Device,
    arena: DeviceArena,
    scratch: Tensor,
    progress: Progress,
) -> LoadedWeights:
    """`scratch` is the plan's `unpacked` buffer. Weights also pass through it to be packed."""
    return _Loader(levels, source, device, arena, scratch, progress).load()


class _Loader:
    def __init__(
        self,
        levels: Sequence[PassPlan],
        source: WeightSource,
        device: Device,
        arena: DeviceArena,
        scratch: Tensor,
        progress: Progress,
    ) -> None:
        plan = levels[0]
        self._levels = levels
        self._plan = plan
        self._source = source
        self._device = device
        self._arena = arena
        self._scratch = scratch
        self._base_tiles = tiles_by_matrix(plan)
        self._top_tiles = tiles_by_matrix(levels[-1])
        self._host = HostArena(device, plan.manifest, "host weights")

        self._disk_buffers = []
        self._tile_file = None
        if plan.disk_bytes:
            self._disk_buffers = [self._host.bytes_of(name) for name in DISK_STAGING]
            self._tile_file = TileFile(plan, model_digest(plan.spec, source.revision))

        num_moe_layers = len(plan.spec.experts) // 2
        num_steps = len(plan.tiles) + len(self._base_tiles[HEAD]) + num_moe_layers
        self._progress_bar = progress(desc="Loading weights", total=num_steps, unit="tile")

    def load(self) -> LoadedWeights:
        plan = self._plan
        arena = self._arena

        # What the higher levels give up to KV must come first in the arena, next to the KV pool.
        expert_bytes = plan.memory.expert_bytes
        if self._levels[-1].memory.expert_bytes < expert_bytes:
            expert_slots = arena.take_bytes(expert_bytes)
            planes = _take_resident_planes(self._levels, arena)
        else:
            planes = _take_resident_planes(self._levels, arena)
            expert_slots = arena.take_bytes(expert_bytes)
        vectors = {vector.name: arena.take(vector_buffer(vector, plan.dtype)) for vector in plan.spec.vectors}

        with ExitStack() as stack:
            stack.enter_context(closing(self._progress_bar))
            if self._tile_file:
                stack.enter_context(self._tile_file.checked_or_rebuilt(self._disk_buffers[0]))
            experts = self._load_experts(plan.experts, expert_slots) if plan.experts else None
            for vector in plan.spec.vectors:
                read_rows(self._source, vector, 0, out=vectors[vector.name])
            embedding = self._load_embedding()
            matrices = {}
            for weight in plan.spec.matrices:
                bias = vectors.get(f"{weight.name}.bias")
                matrices[weight.name] = self._load_matrix(weight, planes[weight.name], bias)
            self._source.check_unchanged()

        store = WeightStore(
            device=self._device,
            host=self._host,
            ring=Ring(self._device, self._host),
            dtype=plan.dtype,
            embedding=embedding,
            matrices=matrices,
            vectors=vectors,
            experts=experts,
            unpack_buffer=self._scratch,
        )
        disk = None
        if self._tile_file:
            disk = DiskReader(self._tile_file, list(plan.manifest.on_disk), self._disk_buffers)
        return LoadedWeights(store, disk)

    def _load_embedding(self) -> Tensor:
        weight = self._plan.spec.embedding
        embedding = view_as(self._host.bytes_of(EMBEDDING), Buffer(weight.shape, self._plan.dtype))
        # The embedding has the head's shape, so it is read in the head's tiles.
        for tile in self._base_tiles[HEAD]:
            rows = embedding.narrow(0, tile.first_row, tile.rows)
            read_rows(self._source, weight, tile.first_row, out=rows)
            self._progress_bar.update(1)
        return embedding

    def _load_matrix(self, weight: Weight, planes: list[Tensor], bias: Tensor | None) -> Matrix:
        tiles = self._base_tiles[weight.name]
        method = create_method(weight, tiles[0].format, self._arena, self._plan, self._device.ops)
        placed_tiles = _split_planes(planes, tiles)
        for placed, top_tile in zip(placed_tiles, self._top_tiles[weight.name], strict=True):
            if placed.tile.name in self._plan.manifest.on_disk:
                self._load_disk_tile(method, placed)
            else:
                self._load_tile(method, placed, top_tile)
            self._progress_bar.update(1)
        num_whole_planes = min(tile.num_resident_planes for tile in tiles)
        return Matrix(method=method, planes=tuple(planes[:num_whole_planes]), tiles=placed_tiles, bias=bias)

    def _load_tile(self, method: WeightMethod, placed: PlacedTile, top_tile: Tile) -> None:
        """Host RAM gets every plane that streams at the top level, so some planes are in both places."""
        host_planes: tuple[Tensor, ...] = ()
        if top_tile.is_streamed:
            host_bytes = self._host.bytes_of(top_tile.name)
            host_planes = view_planes(top_tile, host_bytes, self._plan.dtype, top_tile.num_resident_planes)
        evictable_planes = placed.resident_planes[top_tile.num_resident_planes :]

        planes = placed.resident_planes + host_planes[len(evictable_planes) :]
        method.load_tile(placed.tile, planes, self._source, self._scratch)
        for plane, host_plane in zip(evictable_planes, host_planes, strict=False):
            host_plane.copy_(plane)

    def _load_disk_tile(self, method: WeightMethod, placed: PlacedTile) -> None:
        assert self._tile_file is not None
        # A valid file has only the streamed planes. Anything resident must be loaded again.
        if self._tile_file.is_valid and not placed.resident_planes and not method.metadata:
            return
        tile = placed.tile
        buffer = self._disk_buffers[0]
        streamed_planes = view_planes(tile, buffer, self._plan.dtype, tile.num_resident_planes)
        method.load_tile(tile, placed.resident_planes + streamed_planes, self._source, self._scratch)
        self._tile_file.write(tile.name, buffer)

    def _load_experts(self, cache: ExpertCache, slot_memory: Tensor) -> ExpertStore:
        slots = slot_memory.view(cache.num_slots, -1)
        table = ExpertSlotTable(*(self._arena.take(buffer).zero_() for buffer in slot_table_buffers(cache)))
        table = replace(
            table,
            expert_in_slot=table.expert_in_slot[: cache.num_slots],
            last_used=table.last_used[: cache.num_slots],
        )
        if cache.is_resident:
            torch.arange(cache.num_experts, out=table.slot_of_expert.view(-1))
            records = list(slots.split(cache.experts_per_layer))
        else:
            records = self._host_expert_records(cache)

        # An expert's record is its `gate_up` matrix, and then its `down` matrix.
        gate_up_tile, down_tile = cache.tiles
        down_offset = round_up(gate_up_tile.nbytes, DEVICE_ALIGNMENT_BYTES)
        matrices = {}
        for moe_layer, layer in enumerate(cache.layers):
            gate_up, down = self._plan.spec.experts[2 * moe_layer : 2 * moe_layer + 2]
            layer_records = records[moe_layer]
            slot_of_expert = table.slot_of_expert[moe_layer]
            matrices[layer] = (
                self._load_expert_matrices(gate_up, gate_up_tile, layer_records, slots, slot_of_expert),
                self._load_expert_matrices(
                    down, down_tile, layer_records[:, down_offset:], slots[:, down_offset:], slot_of_expert
                ),
            )
            self._progress_bar.update(1)

        return ExpertStore(
            cache=cache,
            device=self._device,
            prefetch_stream=self._device.side_stream(),
            slot_table=table,
            slots=slots,
            records=records,
            matrices=matrices,
        )

    def _host_expert_records(self, cache: ExpertCache) -> list[Tensor]:
        names = [experts_entry(layer) for layer in cache.layers]
        if self._plan.hardware.fused and not self._host.is_pinned(names[-1]):
            raise PlanError(
                f"The GPU reads experts straight from pinned RAM, and this system would not pin their "
                f"{format_size(cache.host_bytes)}. Raise its limit (ulimit -l), or use --quantization."
            )
        return [self._host.bytes_of(name).view(cache.experts_per_layer, -1) for name in names]

    def _load_expert_matrices(
        self, weight: Weight, tile: Tile, records: Tensor, slots: Tensor, slot_of_expert: Tensor
    ) -> ExpertMatrices:
        """`weight` stacks one matrix of all of a layer's experts, and `tile` describes any one of them."""
        dtype = self._plan.dtype
        method = create_method(weight, tile.format, self._arena, self._plan, self._device.ops)
        for expert, record in enumerate(records):
            expert_tile = replace(tile, first_row=expert * tile.rows)
            method.load_tile(expert_tile, view_planes(tile, record, dtype), self._source, self._scratch)
        return ExpertMatrices(method.view(view_planes(tile, slots, dtype)), slot_of_expert)


def _take_resident_planes(levels: Sequence[PassPlan], arena: DeviceArena) -> dict[str, list[Tensor]]:
    """Takes VRAM for each matrix's resident planes, in the order in which the levels evict them."""
    base_tiles = tiles_by_matrix(levels[0])
    # For each matrix and plane, how many levels keep some rows of it resident.
    num_levels_kept: dict[tuple[str, int], int] = {}
    for level in levels:
        for name, tiles in tiles_by_matrix(level).items():
            for plane in range(max(tile.num_resident_planes for tile in tiles)):
                num_levels_kept[name, plane] = num_levels_kept.get((name, plane), 0) + 1

    taken = {}
    for name, plane in sorted(num_levels_kept, key=num_levels_kept.__getitem__):
        tiles = [tile for tile in base_tiles[name] if tile.num_resident_planes > plane]
        dtype = tiles[0].format.plane_dtype(levels[0].dtype)
        row_bytes = tiles[0].format.plane_row_bytes(tiles[0].columns)[plane]
        shape = (sum(tile.rows for tile in tiles), row_bytes // ITEM_BYTES[dtype])
        taken[name, plane] = arena.take(Buffer(shape, dtype))

    planes: dict[str, list[Tensor]] = {name: [] for name in base_tiles}
    for name, plane in sorted(taken):
        planes[name].append(taken[name, plane])
    return planes


def _split_planes(planes: list[Tensor], tiles: list[Tile]) -> list[PlacedTile]:
    """Gives each tile its rows of the planes that it keeps resident."""
    next_rows = [0] * len(planes)
    placed_tiles = []
    for tile in tiles:
        tile_planes = []
        for plane in range(tile.num_resident_planes):
            tile_planes.append(planes[plane].narrow(0, next_rows[plane], tile.rows))
            next_rows[plane] += tile.rows
        placed_tiles.append(PlacedTile(tile, tuple(tile_planes)))
    return placed_tiles
