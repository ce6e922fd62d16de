"""The experts: all in host RAM, and those used most recently in slots of VRAM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.core.errors import PlanError
from engine.core.events import ExpertUse
from engine.core.expert_cache import ExpertCache, slot_table_buffers
from engine.core.manifest import experts_entry
from engine.core.plan import PassPlan
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, format_size, round_up
from engine.core.spec import Weight
from engine.core.tile import Tile
from engine.device.base import Device, Event
from engine.device.experts import ExpertMatrices, ExpertSlotTable, Routing
from engine.device.packed import Packed
from engine.device.quantised import Quantised
from engine.weights.arena import DeviceArena, HostArena, planes_in
from engine.weights.filling import Filler

Pair = tuple[ExpertMatrices, ExpertMatrices]


@dataclass(slots=True)
class Experts:
    """Each level has its own, over the same memory. One with fewer slots leaves the first to KV."""

    plan: ExpertCache
    device: Device
    fetcher: Device
    """Its queue fetches one layer while the other computes the one before."""
    ledger: ExpertSlotTable
    slots: Tensor
    records: list[Tensor]
    """For each layer, in host RAM."""
    matrices: dict[int, Pair]
    _fetched: Event | None = None
    _counted: tuple[int, int] = (0, 0)

    def open(self) -> None:
        """Start with an empty cache: on entering a level, and after a pass that was cut short."""
        if not self.plan.resident:
            self.fetcher.record_event().synchronize()
            self.device.ops.empty_slots(self.ledger, len(self.slots) - self.plan.slots)
            self.take_use()

    @contextmanager
    def lease(self, layer: int, routing: Routing) -> Iterator[Pair]:
        """The matrices of the experts routed to, for compute queued in the block. The host does not wait."""
        plan, tokens, nth = self.plan, len(routing.chosen), self.plan.layers.index(layer)
        if nth == 0 and not plan.keeps:
            self.device.ops.empty_slots(self.ledger, 0)
        # If a pass wants more than the cache holds, keeping the most recent would lose each before its turn.
        passing = plan.wanted(tokens) > plan.slots
        if plan.resident:
            pass
        elif tokens < plan.scan_tokens:
            self._bring(self.device, nth, routing.counts, passing)
        else:
            ready = self._fetched if nth and self._fetched else self._bring_all(nth, passing)
            if nth + 1 < len(plan.layers):
                self._fetched = self._bring_all(nth + 1, passing)
            self.device.wait(ready)
        yield self.matrices[layer]

    def take_use(self) -> ExpertUse:
        """Since the last call. Waits for all queued compute."""
        if self.plan.resident:
            return ExpertUse()
        ((_, hits, misses),) = self.device.download(self.ledger.counters)
        (old_hits, old_misses), self._counted = self._counted, (hits, misses)
        return ExpertUse(hits - old_hits, misses - old_misses, (misses - old_misses) * self.plan.record_bytes)

    def _bring(self, device: Device, nth: int, counts: Tensor | None, passing: bool) -> None:
        device.ops.admit(self.ledger, nth, counts, passing)
        device.ops.fetch(self.records[nth], self.slots, self.ledger.places[nth], self.ledger.missed)

    def _bring_all(self, nth: int, passing: bool) -> Event:
        self.fetcher.wait(self.device.record_event())  # earlier layers may be reading the slots that it takes
        with self.fetcher.active():
            self._bring(self.fetcher, nth, None, passing)
        return self.fetcher.record_event()


def load_experts(
    plan: PassPlan,
    device: Device,
    host: HostArena,
    arena: DeviceArena,
    memory: Tensor,
    filler_of: Callable[[Weight, bool], Filler],
    loaded: Callable[[], object],
) -> Experts:
    """`memory` is for the slots. `loaded` is called after each layer."""
    cache, dtype = plan.experts, getattr(torch, plan.dtype)
    assert cache is not None
    if plan.hardware.fused and not cache.resident and not host.is_pinned(experts_entry(cache.layers[-1])):
        raise PlanError(
            f"The GPU reads experts straight from pinned RAM, and this system would not pin their "
            f"{format_size(cache.host_bytes)}. Raise its limit (ulimit -l), or use --quantization."
        )
    slots = memory.view(cache.slots, -1)
    places, owners, stamps, counters, missed = (
        arena.take(each).zero_() for each in slot_table_buffers(cache)
    )
    ledger = ExpertSlotTable(places, owners[: cache.slots], stamps[: cache.slots], counters, missed)
    if cache.resident:
        torch.arange(cache.count, out=places.view(-1))
        records = list(slots.split(cache.per_layer))
    else:
        records = [host.bytes_of(experts_entry(layer)).view(cache.per_layer, -1) for layer in cache.layers]
    starts = 0, round_up(cache.tiles[0].nbytes, DEVICE_ALIGNMENT_BYTES)

    def load(nth: int, stack: Weight, tile: Tile, start: int) -> ExpertMatrices:
        filler = filler_of(stack, tile.packed)
        for expert, record in enumerate(records[nth][:, start:]):
            filler.fill(replace(tile, first_row=expert * tile.rows), planes_in(tile, record, dtype))
        planes = planes_in(tile, slots[:, start:], dtype)
        if filler.index is not None:
            return ExpertMatrices(Packed(planes, filler.index, filler.escapes, dtype), places[nth])
        held = Quantised(planes[0], tile.scheme, tile.columns) if tile.scheme else planes[0]
        return ExpertMatrices(held, places[nth])

    matrices = {}
    for nth, layer in enumerate(cache.layers):
        stacks = plan.spec.experts[2 * nth : 2 * nth + 2]
        first, second = (load(nth, *each) for each in zip(stacks, cache.tiles, starts, strict=True))
        matrices[layer] = first, second
        loaded()
    return Experts(cache, device, device.side_stream(), ledger, slots, records, matrices)
