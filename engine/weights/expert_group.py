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


@dataclass(slots=True, kw_only=True, eq=False)
class ExpertGroup:
    """In its methods, `index` is a layer's place in `cache.layers`."""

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
    _unpinned_copy_s: float = 0
    _layer_event: Event | None = None
    _prefetched_event: Event | None = None
    _promoted_event: Event | None = None

    @property
    def pinned_layers(self) -> list[int]:
        numbered = zip(self.cache.layers, self.layers, strict=True)
        return [number for number, layer in numbered if layer.pinned_records is not None]

    @property
    def unpinned_layers(self) -> list[int]:
        numbered = zip(self.cache.layers, self.layers, strict=True)
        return [number for number, layer in numbered if layer.pinned_records is None]

    def take_unpinned_copy_s(self) -> float:
        """Returns the host's time since the last call on copying missed experts that are not pinned."""
        duration_s = self._unpinned_copy_s
        self._unpinned_copy_s = 0
        return duration_s

    def clear(self) -> None:
        """Empties the cache, whatever state a pass has left it in."""
        self.side_stream.record_event().synchronize()
        if self._promoted_event is not None:
            self._promoted_event.synchronize()
        self.promotions.clear()
        self._unpinned_copy_s = 0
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

    def divide_misses(self, index: int, routing: Routing) -> None:
        """Queues the choice of the misses to fetch. The others are left without a slot, for the CPU."""
        self._drop_unless_kept(index)
        paths = Paths.CPU if self.layers[index].pinned_records is None else Paths.LINK | Paths.CPU
        weight = score_weight(len(routing.topk_ids))
        self.device.ops.assign_slots(self.table, index, routing.pair_counts, weight, paths)

    def fetch_assigned(self, index: int) -> None:
        """Queues the copies of the misses that `divide_misses` has given to the link."""
        if self.layers[index].pinned_records is not None:
            self._copy_assigned(self.device, index)

    def fetch_all_misses(self, index: int, routing: Routing) -> None:
        """Queues all that the layer needs in a pass without the CPU."""
        if index == 0:
            self.copy_promoted()
        self._drop_unless_kept(index)
        num_tokens = len(routing.topk_ids)
        weight = score_weight(num_tokens)
        if num_tokens < self.cache.prefetch_all_tokens:
            self.device.ops.assign_slots(self.table, index, routing.pair_counts, weight, Paths.LINK)
            self._copy_assigned(self.device, index)
            return

        if index == 0:
            self._prefetch_layer(0, after=self.device.record_event())
        assert self._prefetched_event is not None
        self.device.wait_event(self._prefetched_event)
        self.device.ops.update_scores(self.table, index, routing.pair_counts, weight)
        # From here on, no earlier layer reads its slots, and nothing writes the scores.
        self._layer_event = self.device.record_event()

    def prefetch_after(self, index: int) -> None:
        """Fetches the next layer's experts beside this one's compute. Queue that first: a copy may block."""
        assert self._layer_event is not None
        if index + 1 < len(self.layers):
            self._prefetch_layer(index + 1, after=self._layer_event)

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
            slot_numbers = self.device.upload(np.array([slot for _, slot in copied], np.int32))
            self.device.wait_event(self._promoted_event)
            self.device.ops.complete_promotions(self.table, ids, slot_numbers)
        return len(copied)

    def _drop_unless_kept(self, index: int) -> None:
        if index == 0 and not self.cache.keeps_experts:
            self.device.ops.clear_slots(self.table, 0)

    def _prefetch_layer(self, index: int, after: Event) -> None:
        stream = self.side_stream
        stream.wait_event(after)
        with stream.active():
            stream.ops.assign_slots(self.table, index, None, 0.0, Paths.LINK)
            self._copy_assigned(stream, index)
        self._prefetched_event = stream.record_event()

    def _copy_assigned(self, stream: Device, index: int) -> None:
        records = self.layers[index].pinned_records
        if records is not None:
            stream.ops.fetch_experts(self.table, index, records, self.slots)
        else:
            start_s = perf_counter()
            stream.ops.copy_experts(self.table, index, self._record_parts(index))
            self._unpinned_copy_s += perf_counter() - start_s

    def _record_parts(self, index: int) -> list[tuple[Tensor, Tensor]]:
        """Returns each contiguous part of a record, as it is in all of a layer's experts and in all slots."""
        layer = self.layers[index]
        if layer.pinned_records is not None:
            return [(layer.pinned_records, self.slots)]
        return [part for each in layer.on_host for part in zip(each.planes, each.slot_planes, strict=True)]
