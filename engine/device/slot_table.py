"""The expert cache's table, and its policy in plain torch.

Each expert has a score: a moving average of its share of its layer's pairs. The lowest is evicted first.
A layer's missed experts are taken from the highest score down. Each is fetched if that ends the layer
sooner, and is otherwise left to the CPU. If such a one is much more popular than the next victim, it is
promoted: it gets that slot, which the host fills during the next pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from math import inf, sqrt
from time import perf_counter_ns

import torch
from torch import Tensor

from engine.core.expert_cache import CPU_WORK_PER_EXPERT

# Special values of `ExpertSlotTable.slot_of_expert`. The CPU computes an expert with either.
NOT_CACHED = -1
BEING_PROMOTED = -2
# Special values of `ExpertSlotTable.expert_in_slot`.
EMPTY = -1
LENT_TO_KV = -2

# The indexes of `ExpertSlotTable.counters`.
HITS = 0
MISSES = 1
FETCHES = 2
FETCH_NS = 3
PROMOTIONS = 4

# The indexes of `ExpertSlotTable.costs`.
FETCH_S = 0
COMPUTE_S = 1
CPU_WORK_S = 2
MAX_PROMOTIONS = 3

PROMOTION_RATIO = 2.0
"""A promoted expert's score is more than this many times its victim's."""
# With one token in a pass, a score halves in 32 passes.
_WEIGHT_OF_ONE_TOKEN = 1 / 46


class Paths(IntFlag):
    """What can be done about a missed expert."""

    LINK = 1
    CPU = 2


@dataclass(frozen=True, slots=True)
class ExpertSlotTable:
    """Which expert is in which slot. It is on the device, so that a pass never waits for the host.

    An expert's id is `layer * experts_per_layer + expert`.
    """

    slot_of_expert: Tensor
    """int32 [layer, expert]."""
    expert_in_slot: Tensor
    """int32 [slot]: an id."""
    scores: Tensor
    """float32 [layer, expert]."""
    counters: Tensor
    """int64. The host reads and clears them after each pass."""
    to_fetch: Tensor
    """int32 [1 + expert]: how many of the latest layer's experts must be fetched, and then which ones."""
    promotions: Tensor
    """int32 [promotion, 2]: the id and the slot of each expert that this pass has promoted."""
    costs: Tensor
    """float32 [4]: the seconds to fetch an expert, to compute one on the device, and for a unit of the CPU's
    work. The last is how many experts this pass may promote."""


def score_weight(num_tokens: int) -> float:
    """Returns how far a pass moves the scores. A long one counts for more, but not by its length."""
    return min(_WEIGHT_OF_ONE_TOKEN * sqrt(num_tokens), 1.0)


def update_scores(table: ExpertSlotTable, layer: int, pair_counts: Tensor, weight: float) -> None:
    shares = pair_counts / pair_counts.sum().clamp_(min=1)
    table.scores[layer].lerp_(shares, weight)


def assign_slots(
    table: ExpertSlotTable, layer: int, pair_counts: Tensor | None, weight: float, paths: Paths
) -> None:
    """See `Ops.assign_slots`."""
    layer_slots = table.slot_of_expert[layer]
    is_protected = table.slot_of_expert == BEING_PROMOTED
    if pair_counts is None:
        pair_counts = torch.ones_like(layer_slots)
        is_protected[max(layer - 1, 0)] = True
    else:
        update_scores(table, layer, pair_counts, weight)
    is_needed = pair_counts > 0
    is_protected[layer] |= is_needed
    is_missed = is_needed & (layer_slots < 0)
    num_misses = int(is_missed.sum())
    num_hits = int(is_needed.sum()) - num_misses

    candidates = (is_needed & (layer_slots == NOT_CACHED)).nonzero()[:, 0]
    candidate_scores, order = table.scores[layer, candidates].sort(descending=True, stable=True)
    victim_scores, victim_slots = _eviction_order(table, is_protected)
    work = ((pair_counts + CPU_WORK_PER_EXPERT) * is_missed).tolist()
    fetch_s, compute_s, work_s, max_promotions = table.costs.tolist()
    device_s = num_hits * compute_s
    cpu_s = sum(work) * work_s

    fetched = []
    for index, expert in enumerate(candidates[order].tolist()):
        device_s += fetch_s + compute_s
        num_promotions = int(table.counters[PROMOTIONS])
        slot = int(victim_slots[index])
        expert_id = layer * len(layer_slots) + expert
        if paths == Paths.LINK or (paths & Paths.LINK and device_s < cpu_s):
            cpu_s -= work[expert] * work_s
            fetched.append(expert)
            layer_slots[expert] = slot
        elif (
            num_promotions < max_promotions
            and candidate_scores[index] > PROMOTION_RATIO * victim_scores[index]
        ):
            table.promotions[num_promotions] = table.promotions.new_tensor([expert_id, slot])
            table.counters[PROMOTIONS] += 1
            layer_slots[expert] = BEING_PROMOTED
        else:
            break
        if (evicted_id := int(table.expert_in_slot[slot])) >= 0:
            table.slot_of_expert.view(-1)[evicted_id] = NOT_CACHED
        table.expert_in_slot[slot] = expert_id

    table.to_fetch[: 1 + len(fetched)] = table.to_fetch.new_tensor([len(fetched), *fetched])
    table.counters[[HITS, MISSES, FETCHES]] += table.counters.new_tensor([num_hits, num_misses, len(fetched)])


def fetch_experts(table: ExpertSlotTable, layer: int, records: Tensor, slots: Tensor) -> None:
    """See `Ops.fetch_experts`."""
    start_ns = perf_counter_ns()
    copy_experts(table, layer, [(records, slots)])
    if table.to_fetch[0]:
        table.counters[FETCH_NS] += perf_counter_ns() - start_ns


def copy_experts(table: ExpertSlotTable, layer: int, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
    """See `Ops.copy_experts`."""
    num_experts, *experts = table.to_fetch.tolist()
    slot_of_expert = table.slot_of_expert[layer].tolist()
    for expert in experts[:num_experts]:
        for records, slots in parts:
            slots[slot_of_expert[expert]].copy_(records[expert], non_blocking=True)


def complete_promotions(table: ExpertSlotTable, ids: Tensor, slots: Tensor) -> None:
    table.slot_of_expert.view(-1).index_copy_(0, ids, slots)


def clear(table: ExpertSlotTable, num_lent_to_kv: int) -> None:
    table.slot_of_expert.fill_(NOT_CACHED)
    table.expert_in_slot.fill_(EMPTY)
    table.expert_in_slot[:num_lent_to_kv].fill_(LENT_TO_KV)


def resize(table: ExpertSlotTable, slots: Tensor, num_lent_to_kv: int) -> None:
    """See `Ops.resize_expert_cache`."""
    expert_in_slot = table.expert_in_slot
    expert_in_slot.masked_fill_(expert_in_slot == LENT_TO_KV, EMPTY)
    _, coldest_first = _eviction_order(table, torch.zeros_like(table.scores, dtype=torch.bool))
    dropped = coldest_first[:num_lent_to_kv]
    kept = coldest_first[num_lent_to_kv:]
    dropped_ids = expert_in_slot[dropped]
    table.slot_of_expert.view(-1)[dropped_ids[dropped_ids >= 0]] = NOT_CACHED
    expert_in_slot[dropped] = EMPTY

    sources = kept[kept < num_lent_to_kv]
    targets = dropped[dropped >= num_lent_to_kv]
    is_filled = expert_in_slot[sources] >= 0
    sources = sources[is_filled]
    targets = targets[is_filled]
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        slots[target].copy_(slots[source])
    expert_in_slot[targets] = expert_in_slot[sources]
    table.slot_of_expert.view(-1)[expert_in_slot[targets]] = targets.int()
    expert_in_slot[:num_lent_to_kv].fill_(LENT_TO_KV)


def _eviction_order(table: ExpertSlotTable, is_protected: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the slots' scores from the lowest up, and the slots in that order."""
    ids = table.expert_in_slot
    scores = table.scores.masked_fill(is_protected, inf).view(-1)[ids.clamp(min=0)]
    scores.masked_fill_(ids == EMPTY, -1)
    scores.masked_fill_(ids == LENT_TO_KV, inf)
    return scores.sort(stable=True)
