"""What the ops on experts read and write, and the cache's bookkeeping in plain torch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.device.packed import Packed
from engine.device.quantised import Quantised

EMPTY, PASSING, CLOSED = -1, 0, 2**62
"""The stamps of a slot that holds nothing, of one that is next to go, and of one that KV has taken."""


@dataclass(frozen=True, slots=True)
class Routing:
    """A pair is a token's use of one expert, numbered token * active experts + rank."""

    chosen: Tensor
    """int32 [token, rank]: the expert, or -1 for padding."""
    shares: Tensor
    """float32 [token, rank]."""
    counts: Tensor
    """int32 [expert]: its pairs."""
    members: Tensor
    """int32 [expert, room for every token]: which those are."""


@dataclass(frozen=True, slots=True)
class ExpertMatrices:
    """One of the two matrices of a layer's experts."""

    slots: Tensor | Packed | Quantised
    """Its planes have a first axis over the slots. An index has every expert's rows, end to end."""
    places: Tensor
    """int32 [expert]: its slot."""

    def of(self, expert: int) -> Tensor | Packed | Quantised:
        slots, slot = self.slots, int(self.places[expert])
        if isinstance(slots, Packed):
            rows = slots.shape[0]
            index = slots.index[expert * rows :][: rows + 1]
            return replace(slots, planes=tuple(plane[slot] for plane in slots.planes), index=index)
        return replace(slots, lines=slots.lines[slot]) if isinstance(slots, Quantised) else slots[slot]


@dataclass(frozen=True, slots=True)
class ExpertSlotTable:
    """Which expert is in which slot. It lives on the device, so that a pass never waits for the host."""

    places: Tensor
    """int32 [layer, expert]: its slot, or -1."""
    owners: Tensor
    """int32 [slot]: layer * experts + expert, or -1."""
    stamps: Tensor
    """int64 [slot]: the clock at its last use."""
    counters: Tensor
    """int64: the clock, hits and misses."""
    missed: Tensor
    """int32 [1 + expert]: how many the last admission missed, then which."""


def admit(ledger: ExpertSlotTable, layer: int, counts: Tensor | None, passing: bool) -> None:
    experts = ledger.places.shape[1]
    places, owners, stamps = ledger.places[layer], ledger.owners, ledger.stamps
    wanted = torch.ones_like(places, dtype=torch.bool) if counts is None else counts > 0
    hits, missed = places[wanted & (places >= 0)], (wanted & (places < 0)).nonzero()[:, 0]
    ledger.counters.add_(ledger.counters.new_tensor([1, len(hits), len(missed)]))
    now = int(ledger.counters[0])
    stamps[hits] = now

    in_use = stamps == now
    if counts is None:
        in_use |= (owners >= 0) & (owners // experts == layer - 1)
    victims = stamps.masked_fill(in_use, CLOSED).argsort(stable=True)[: len(missed)]
    evicted = owners[victims]
    ledger.places.view(-1)[evicted[evicted >= 0]] = -1
    places[missed], owners[victims] = victims.int(), (layer * experts + missed).int()
    stamps[victims] = PASSING if passing else now
    ledger.missed[0], ledger.missed[1 : 1 + len(missed)] = len(missed), missed
