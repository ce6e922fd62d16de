"""The size of a mixture's expert cache, and how often it is expected to hit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from engine.core.buffers import Buffer
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, round_up
from engine.core.tile import Tile


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertCache:
    """Slots in VRAM that each hold one expert's record: the same bytes as in host RAM.

    A cache serves the layers whose experts have one format. Only the `total_` properties count `others`.
    """

    tiles: tuple[Tile, Tile]
    """The `gate_up` and `down` matrices of any one expert."""
    layers: tuple[int, ...]
    """The indexes of the layers whose experts it holds."""
    experts_per_layer: int
    top_k: int
    num_slots: int
    prefetch_all_tokens: int
    """A pass of this many tokens needs nearly every expert, so it fetches all, a layer ahead."""
    is_resident: bool = False
    """Whether every expert has a permanent slot, and no copy in host RAM."""
    keeps_experts: bool = True
    """Whether an expert stays in its slot after the pass that fetched it."""
    others: tuple["ExpertCache", ...] = ()
    """A cache for each other format that some layers' experts have. These lend no slots to KV."""

    @property
    def with_others(self) -> tuple["ExpertCache", ...]:
        return (self, *self.others)

    @property
    def num_experts(self) -> int:
        """The number of experts in all its layers."""
        return len(self.layers) * self.experts_per_layer

    @property
    def record_bytes(self) -> int:
        return sum(round_up(tile.nbytes, DEVICE_ALIGNMENT_BYTES) for tile in self.tiles)

    @property
    def host_bytes(self) -> int:
        return 0 if self.is_resident else self.num_experts * self.record_bytes

    @property
    def slot_bytes(self) -> int:
        return self.num_slots * self.record_bytes

    @property
    def total_slot_bytes(self) -> int:
        return sum(cache.slot_bytes for cache in self.with_others)

    @property
    def total_host_bytes(self) -> int:
        return sum(cache.host_bytes for cache in self.with_others)

    @property
    def total_tiles(self) -> tuple[Tile, ...]:
        return tuple(tile for cache in self.with_others for tile in cache.tiles)

    @property
    def total_active_bytes(self) -> int:
        """The size of the experts that one token uses."""
        return sum(len(cache.layers) * cache.top_k * cache.record_bytes for cache in self.with_others)

    @property
    def total_active_weights(self) -> int:
        num_layers = sum(len(cache.layers) for cache in self.with_others)
        return num_layers * self.top_k * sum(tile.num_weights for tile in self.tiles)

    @property
    def resident_buffers(self) -> list[Buffer]:
        """What this cache and the others keep in VRAM beside their slots: tables, and formats' metadata."""
        buffers = []
        for cache in self.with_others:
            buffers += slot_table_buffers(cache)
            for tile in cache.tiles * len(cache.layers):
                buffers += tile.format.metadata_buffers(cache.experts_per_layer * tile.rows, tile.columns)
        return buffers

    def replace_in_all(self, change: Callable[["ExpertCache"], "ExpertCache"]) -> "ExpertCache":
        """Returns this cache with the change made to it and to each of the others."""
        return replace(change(self), others=tuple(map(change, self.others)))

    @property
    def hit_rate(self) -> float:
        """The rate if routing is uniform. Real models favour some experts, and hit more often."""
        return self.num_slots / self.num_experts if self.keeps_experts else 0

    def expected_lookups(self, num_tokens: int) -> float:
        """Returns how many experts a pass uses in all layers, if routing is uniform."""
        if num_tokens >= self.prefetch_all_tokens:
            return self.num_experts
        unused_share = (1 - self.top_k / self.experts_per_layer) ** num_tokens
        return self.num_experts * (1 - unused_share)

    def expected_misses(self, num_tokens: int) -> float:
        """Returns how many of those it must fetch."""
        num_lookups = self.expected_lookups(num_tokens)
        if num_tokens >= self.prefetch_all_tokens:
            # Prefetching evicts cached experts to hold two layers' misses.
            num_lookups += 2 * self.experts_per_layer
        return min(num_lookups * (1 - self.hit_rate), self.num_experts)


def slot_table_buffers(cache: ExpertCache) -> list[Buffer]:
    """Returns the fields of `engine.device.experts.ExpertSlotTable`, sized for a slot per expert."""
    slot_of_expert = Buffer((len(cache.layers), cache.experts_per_layer), "int32")
    expert_in_slot = Buffer((cache.num_experts,), "int32")
    last_used = Buffer((cache.num_experts,), "int64")
    counters = Buffer((3,), "int64")
    misses = Buffer((1 + cache.experts_per_layer,), "int32")
    return [slot_of_expert, expert_in_slot, last_used, counters, misses]
