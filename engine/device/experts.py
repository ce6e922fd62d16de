"""The tensors that the ops on experts use, and the expert cache's eviction in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.device.encoded import EncodedWeight

# Special values of `ExpertSlotTable.last_used`. The slot with the lowest value is evicted first.
EMPTY = -1
EVICT_FIRST = 0
LENT_TO_KV = 2**62


@dataclass(frozen=True, slots=True)
class Routing:
    """Which experts each token uses.

    A pair is one token's use of one expert. Its index is `token * top_k + rank`.
    """

    topk_ids: Tensor
    """int32 [token, rank]: the expert, or -1 for a padding token."""
    topk_weights: Tensor
    """float32 [token, rank]."""
    pair_counts: Tensor
    """int32 [expert]: how many pairs each expert has."""
    pairs_by_expert: Tensor
    """int32 [expert, token]: the indexes of each expert's pairs, at the start of its row."""


@dataclass(frozen=True, slots=True)
class ExpertMatrices:
    """The `gate_up` matrices of one layer's experts, or their `down` matrices."""

    slots: Tensor | EncodedWeight
    """A view of the whole expert cache, with a first axis over its slots."""
    slot_of_expert: Tensor
    """int32 [expert]."""
    bias: Tensor | None = None
    """[expert, row]. It is always resident."""

    def of(self, expert: int) -> Tensor | EncodedWeight:
        slot = int(self.slot_of_expert[expert])
        if isinstance(self.slots, Tensor):
            return self.slots[slot]
        return self.slots.expert(expert, slot)


@dataclass(frozen=True, slots=True)
class ExpertSlotTable:
    """Which expert is in which slot. It is on the device, so that a pass never waits for the host."""

    slot_of_expert: Tensor
    """int32 [layer, expert]: the slot, or -1 if the expert is not cached."""
    expert_in_slot: Tensor
    """int32 [slot]: `layer * experts_per_layer + expert`, or -1 if the slot is empty."""
    last_used: Tensor
    """int64 [slot]: the clock at the slot's last use."""
    counters: Tensor
    """int64 [3]: the clock, which ticks once per layer, the total hits, and the total misses."""
    misses: Tensor
    """int32 [1 + expert]: how many experts the latest layer missed, and then which ones."""


def assign_slots(table: ExpertSlotTable, layer: int, pair_counts: Tensor | None, evict_first: bool) -> None:
    """See `Ops.assign_slots`."""
    experts_per_layer = table.slot_of_expert.shape[1]
    layer_slots = table.slot_of_expert[layer]
    is_needed = torch.ones_like(layer_slots, dtype=torch.bool)
    if pair_counts is not None:
        is_needed = pair_counts > 0
    hit_slots = layer_slots[is_needed & (layer_slots >= 0)]
    missed_experts = (is_needed & (layer_slots < 0)).nonzero()[:, 0]
    num_misses = len(missed_experts)

    table.counters.add_(table.counters.new_tensor([1, len(hit_slots), num_misses]))
    now = int(table.counters[0])
    table.last_used[hit_slots] = now

    is_in_use = table.last_used == now
    if pair_counts is None:
        is_filled = table.expert_in_slot >= 0
        is_in_use |= is_filled & (table.expert_in_slot // experts_per_layer == layer - 1)
    eviction_order = table.last_used.masked_fill(is_in_use, LENT_TO_KV).argsort(stable=True)
    victim_slots = eviction_order[:num_misses]
    evicted_experts = table.expert_in_slot[victim_slots]
    table.slot_of_expert.view(-1)[evicted_experts[evicted_experts >= 0]] = -1

    layer_slots[missed_experts] = victim_slots.int()
    table.expert_in_slot[victim_slots] = (layer * experts_per_layer + missed_experts).int()
    table.last_used[victim_slots] = EVICT_FIRST if evict_first else now
    table.misses[0] = num_misses
    table.misses[1 : 1 + num_misses] = missed_experts
