"""A mixture's experts. Host RAM has all of them, and a cache in VRAM has the recently used ones."""

from dataclasses import dataclass

from torch import Tensor

from engine.core.events import ExpertUse
from engine.core.expert_cache import ExpertCache
from engine.device.base import Device, Event
from engine.device.experts import ExpertMatrices, ExpertSlotTable, Routing


@dataclass(slots=True, kw_only=True)
class ExpertStore:
    """Each level has its own store over the same memory. A higher level lends the first slots to KV."""

    cache: ExpertCache
    device: Device
    prefetch_stream: Device
    """It fetches the next layer's experts while `device` computes this layer."""
    slot_table: ExpertSlotTable
    slots: Tensor
    """uint8 [slot, byte], in VRAM."""
    records: list[Tensor]
    """For each layer with experts, uint8 [expert, byte] in host RAM."""
    matrices: dict[int, tuple[ExpertMatrices, ExpertMatrices]]
    """The `gate_up` and `down` matrices, by decoder layer."""
    others: tuple["ExpertStore", ...] = ()
    """The stores of `cache.others`."""
    _prefetched_event: Event | None = None
    _reported_hits: int = 0
    _reported_misses: int = 0

    def reset(self) -> None:
        """Empties the cache: on entering a level, and after an interrupted pass."""
        for other in self.others:
            other.reset()
        if self.cache.is_resident:
            return
        self.prefetch_stream.record_event().synchronize()
        self.device.ops.clear_slots(self.slot_table, len(self.slots) - self.cache.num_slots)
        self._take_own_usage()

    def fetch(self, layer: int, routing: Routing) -> tuple[ExpertMatrices, ExpertMatrices]:
        """Queues the copies of the routed experts that are not cached. The host does not wait.

        The matrices that it returns are valid for compute that is queued before the next call.
        """
        for other in self.others:
            if layer in other.matrices:
                return other.fetch(layer, routing)
        cache = self.cache
        if cache.is_resident:
            return self.matrices[layer]

        num_tokens = len(routing.topk_ids)
        moe_layer = cache.layers.index(layer)
        if moe_layer == 0 and not cache.keeps_experts:
            self.device.ops.clear_slots(self.slot_table, 0)
        # If a pass uses more experts than the cache holds, LRU would evict each just before its next use.
        evict_first = cache.expected_lookups(num_tokens) > cache.num_slots

        if num_tokens < cache.prefetch_all_tokens:
            self._queue_fetch(self.device, moe_layer, routing.pair_counts, evict_first)
            return self.matrices[layer]

        ready_event = self._prefetched_event
        if moe_layer == 0 or ready_event is None:
            ready_event = self._prefetch_layer(moe_layer, evict_first)
        if moe_layer + 1 < len(cache.layers):
            self._prefetched_event = self._prefetch_layer(moe_layer + 1, evict_first)
        self.device.wait_event(ready_event)
        return self.matrices[layer]

    def take_usage(self) -> ExpertUse:
        """Waits for all queued compute, and returns the cache's hits and misses since the last call."""
        uses = [store._take_own_usage() for store in (self, *self.others)]
        return ExpertUse(
            hits=sum(use.hits for use in uses),
            misses=sum(use.misses for use in uses),
            missed_bytes=sum(use.missed_bytes for use in uses),
        )

    def _take_own_usage(self) -> ExpertUse:
        if self.cache.is_resident:
            return ExpertUse()
        _, total_hits, total_misses = self.device.download(self.slot_table.counters)[0]
        hits = total_hits - self._reported_hits
        misses = total_misses - self._reported_misses
        self._reported_hits = total_hits
        self._reported_misses = total_misses
        return ExpertUse(hits, misses, misses * self.cache.record_bytes)

    def _queue_fetch(
        self, stream: Device, moe_layer: int, pair_counts: Tensor | None, evict_first: bool
    ) -> None:
        table = self.slot_table
        stream.ops.assign_slots(table, moe_layer, pair_counts, evict_first)
        stream.ops.fetch_experts(
            self.records[moe_layer], self.slots, table.slot_of_expert[moe_layer], table.misses
        )

    def _prefetch_layer(self, moe_layer: int, evict_first: bool) -> Event:
        """Fetches all of a layer's experts, and returns the event at which they have arrived."""
        # Earlier layers may still be reading the slots that this one takes.
        self.prefetch_stream.wait_event(self.device.record_event())
        with self.prefetch_stream.active():
            self._queue_fetch(self.prefetch_stream, moe_layer, None, evict_first)
        return self.prefetch_stream.record_event()
