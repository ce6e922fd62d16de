"""The experts of one format: all of them in host RAM, and the popular ones in slots in VRAM."""

from collections import deque
from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np
from torch import Tensor

from engine.core.expert_cache import ExpertCache
from engine.device.base import Device, Event
from engine.device.experts import ExpertMatrices, Routing
from engine.device.slot_table import ExpertSlotTable, Paths, score_weight
from engine.weights.formats.base import WeightMethod


@dataclass(frozen=True, slots=True)
class HostMatrices:
    """One matrix of all of a layer's experts, in host RAM."""

    method: WeightMethod
    planes: list[Tensor]
    """[expert, row, value]. If they are mapped from the disk cache, the loader fills this list."""
    slot_planes: tuple[Tensor, ...]
    """The same planes of every slot."""


@dataclass(frozen=True, slots=True)
class ExpertLayer:
    matrices: tuple[ExpertMatrices, ExpertMatrices]
    """The `gate_up` and `down` matrices, as the device multiplies by them."""
    on_host: tuple[HostMatrices, HostMatrices]
    pinned_records: Tensor | None
    """uint8 [expert, byte], if the device can read them."""


@dataclass(slots=True, kw_only=True)
class ExpertSlots:
    cache: ExpertCache
    """As the current level plans it. A higher level lends the first slots to KV."""
    device: Device
    side_stream: Device
    """It prefetches a long prompt's next layer, and copies promoted experts, while `device` computes."""
    table: ExpertSlotTable
    slots: Tensor
    """uint8 [slot, byte], in VRAM."""
    layers: list[ExpertLayer]
    """One for each of `cache.layers`."""
    promotions: deque[tuple[int, int]] = field(default_factory=deque)
    """The id and the slot of each promoted expert whose copy has not started."""
    unpinned_copy_s: float = 0
    """The time that the host has spent in this pass on copying missed experts that are not pinned."""
    _prefetched_event: Event | None = None
    _promoted_event: Event | None = None

    @property
    def pinned_layers(self) -> list[int]:
        numbered = zip(self.cache.layers, self.layers, strict=True)
        return [number for number, layer in numbered if layer.pinned_records is not None]

    def clear(self) -> None:
        """Empties the cache, whatever state a pass has left it in."""
        self.side_stream.record_event().synchronize()
        if self._promoted_event is not None:
            self._promoted_event.synchronize()
        self.promotions.clear()
        self.unpinned_copy_s = 0
        ops = self.device.ops
        ops.clear_slots(self.table, len(self.slots) - self.cache.num_slots)
        ops.zero(self.table.scores)
        ops.zero(self.table.counters)

    def resize(self, num_slots: int) -> None:
        """Keeps the most popular experts. Afterwards nothing uses the slots that are lent to KV."""
        if num_slots == self.cache.num_slots:
            return
        self.copy_promoted()
        self.cache = replace(self.cache, num_slots=num_slots)
        self.device.ops.resize_expert_cache(self.table, self.slots, len(self.slots) - num_slots)
        self.device.synchronize()

    def assign(self, index: int, routing: Routing) -> None:
        """Queues the choice of the misses to fetch, for `cache.layers[index]`. The CPU gets the others."""
        cache = self.cache
        num_tokens = len(routing.topk_ids)
        paths = Paths.LINK
        if cache.uses_cpu_for(num_tokens):
            is_pinned = self.layers[index].pinned_records is not None
            paths = Paths.LINK | Paths.CPU if is_pinned else Paths.CPU
        elif index == 0:
            # Without the CPU, a pass cannot do without the experts that are being promoted.
            self.copy_promoted()
        if index == 0 and not cache.keeps_experts:
            self.device.ops.clear_slots(self.table, 0)
        if num_tokens < cache.prefetch_all_tokens:
            self.device.ops.assign_slots(
                self.table, index, routing.pair_counts, score_weight(num_tokens), paths
            )

    def fetch(self, index: int, routing: Routing) -> None:
        """Queues the copies that the layer waits for. Call it after `assign`."""
        num_tokens = len(routing.topk_ids)
        if num_tokens >= self.cache.prefetch_all_tokens:
            self._fetch_whole_layer(index, routing)
        elif self.layers[index].pinned_records is not None or not self.cache.uses_cpu_for(num_tokens):
            self._copy_assigned(self.device, index)

    def copy_promoted(self, budget_s: float = np.inf, expert_s: float = 0) -> int:
        """Starts to copy promoted experts, which later passes then use. Returns how many.

        It stops once they would take `budget_s`. A copy takes `expert_s`, or longer if it blocks the host.
        """
        copied = []
        while self.promotions and budget_s > 0:
            expert_id, slot = self.promotions.popleft()
            index, expert = divmod(expert_id, self.cache.experts_per_layer)
            start_s = perf_counter()
            pairs = [(records[expert], slots[slot]) for records, slots in self._record_parts(index)]
            self._promoted_event = self.side_stream.copy_blocks(pairs)
            budget_s -= max(perf_counter() - start_s, expert_s)
            copied.append((expert_id, slot))

        if copied:
            assert self._promoted_event is not None
            ids = self.device.upload(np.array([expert_id for expert_id, _ in copied], np.int64))
            slots = self.device.upload(np.array([slot for _, slot in copied], np.int32))
            self.device.wait_event(self._promoted_event)
            self.device.ops.complete_promotions(self.table, ids, slots)
        return len(copied)

    def _fetch_whole_layer(self, index: int, routing: Routing) -> None:
        ready_event = self._prefetched_event
        if index == 0 or ready_event is None:
            ready_event = self._prefetch_layer(index)
        self.device.wait_event(ready_event)
        weight = score_weight(len(routing.topk_ids))
        self.device.ops.update_scores(self.table, index, routing.pair_counts, weight)
        if index + 1 < len(self.layers):
            self._prefetched_event = self._prefetch_layer(index + 1)

    def _prefetch_layer(self, index: int) -> Event:
        """Fetches all of a layer's experts, and returns the event at which they have arrived."""
        # Earlier layers may still be reading the slots that this one takes, or writing the scores.
        stream = self.side_stream
        stream.wait_event(self.device.record_event())
        with stream.active():
            stream.ops.assign_slots(self.table, index, None, 0.0, Paths.LINK)
            self._copy_assigned(stream, index)
        return stream.record_event()

    def _copy_assigned(self, stream: Device, index: int) -> None:
        records = self.layers[index].pinned_records
        if records is not None:
            stream.ops.fetch_experts(self.table, index, records, self.slots)
        else:
            start_s = perf_counter()
            stream.ops.copy_experts(self.table, index, self._record_parts(index))
            self.unpinned_copy_s += perf_counter() - start_s

    def _record_parts(self, index: int) -> list[tuple[Tensor, Tensor]]:
        """Returns each contiguous part of a record, as it is in all of a layer's experts and in all slots."""
        layer = self.layers[index]
        if layer.pinned_records is not None:
            return [(layer.pinned_records, self.slots)]
        return [part for each in layer.on_host for part in zip(each.planes, each.slot_planes, strict=True)]
