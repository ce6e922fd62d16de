"""Assigns slots in VRAM to the experts that a layer needs, and fetches those that are missing.

`engine.device.slot_table` describes the table and the policy. Every decision is made on the device, so all
of this can be part of a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.expert_cache import CPU_WORK_PER_EXPERT
from engine.device import slot_table
from engine.device.kernels import pdl
from engine.device.kernels.clock import now_ns
from engine.device.slot_table import ExpertSlotTable, Paths

_NOT_CACHED = tl.constexpr(slot_table.NOT_CACHED)
_BEING_PROMOTED = tl.constexpr(slot_table.BEING_PROMOTED)
_EMPTY = tl.constexpr(slot_table.EMPTY)
_LENT_TO_KV = tl.constexpr(slot_table.LENT_TO_KV)
_HITS = tl.constexpr(slot_table.HITS)
_MISSES = tl.constexpr(slot_table.MISSES)
_FETCHES = tl.constexpr(slot_table.FETCHES)
_FETCH_NS = tl.constexpr(slot_table.FETCH_NS)
_PROMOTIONS = tl.constexpr(slot_table.PROMOTIONS)
_FETCH_S = tl.constexpr(slot_table.FETCH_S)
_COMPUTE_S = tl.constexpr(slot_table.COMPUTE_S)
_CPU_WORK_S = tl.constexpr(slot_table.CPU_WORK_S)
_MAX_PROMOTIONS = tl.constexpr(slot_table.MAX_PROMOTIONS)
_PROMOTION_RATIO = tl.constexpr(slot_table.PROMOTION_RATIO)
_CPU_WORK_PER_EXPERT = tl.constexpr(CPU_WORK_PER_EXPERT)
_LINK = tl.constexpr(int(Paths.LINK))

# These keep enough reads in flight to fill the PCIe link, on few enough multiprocessors that
# compute can run beside them.
FETCH_PROGRAMS = 32
FETCH_WORDS = 8192


@triton.jit
def _scores_of_slots(ids, scores_ptr, slot_of_expert_ptr, pair_counts_ptr, layer, NUM_EXPERTS: tl.constexpr):
    """Returns the score of each slot's expert, which is infinite if the slot must not be taken."""
    is_filled = ids >= 0
    scores = tl.load(scores_ptr + ids, mask=is_filled, other=0.0)
    is_protected = tl.load(slot_of_expert_ptr + ids, mask=is_filled, other=0) == _BEING_PROMOTED
    is_protected |= ids == _LENT_TO_KV
    is_of_layer = is_filled & (ids // NUM_EXPERTS == layer)
    if pair_counts_ptr is None:
        is_protected |= is_of_layer | (is_filled & (ids // NUM_EXPERTS == layer - 1))
    else:
        is_protected |= tl.load(pair_counts_ptr + ids % NUM_EXPERTS, mask=is_of_layer, other=0) > 0
    return tl.where(is_protected, float("inf"), tl.where(ids == _EMPTY, -1.0, scores))


@triton.jit(do_not_specialize=["layer", "paths"])
def _assign_slots_kernel(
    pair_counts_ptr,
    slot_of_expert_ptr,
    expert_in_slot_ptr,
    scores_ptr,
    counters_ptr,
    to_fetch_ptr,
    promotions_ptr,
    costs_ptr,
    layer,
    score_weight,
    paths,
    NUM_EXPERTS: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Computes `Ops.assign_slots`, in a single program.

    Several threads may hold the same element, so a barrier lies between each load and any store over it.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    experts = tl.arange(0, PADDED_EXPERTS)
    is_expert = experts < NUM_EXPERTS
    first_id = layer * NUM_EXPERTS
    slots = tl.arange(0, PADDED_SLOTS)
    old_ids = tl.load(expert_in_slot_ptr + slots, mask=slots < NUM_SLOTS, other=_LENT_TO_KV)
    expert_slots = tl.load(slot_of_expert_ptr + first_id + experts, mask=is_expert, other=0)
    scores = tl.load(scores_ptr + first_id + experts, mask=is_expert, other=0.0)
    total_hits = tl.load(counters_ptr + _HITS)
    total_misses = tl.load(counters_ptr + _MISSES)
    total_fetches = tl.load(counters_ptr + _FETCHES)
    num_promotions = tl.load(counters_ptr + _PROMOTIONS)
    fetch_s = tl.load(costs_ptr + _FETCH_S)
    compute_s = tl.load(costs_ptr + _COMPUTE_S)
    work_s = tl.load(costs_ptr + _CPU_WORK_S)
    max_promotions = tl.load(costs_ptr + _MAX_PROMOTIONS)

    pair_counts = is_expert.to(tl.int32)
    if pair_counts_ptr is not None:
        pair_counts = tl.load(pair_counts_ptr + experts, mask=is_expert, other=0)
        scores += score_weight * (pair_counts / tl.maximum(tl.sum(pair_counts), 1) - scores)
        tl.debug_barrier()
        tl.store(scores_ptr + first_id + experts, scores, mask=is_expert)
    is_missed = (pair_counts > 0) & (expert_slots < 0)
    num_hits = tl.sum(((pair_counts > 0) & (expert_slots >= 0)).to(tl.int32))
    num_misses = tl.sum(is_missed.to(tl.int32))
    tl.debug_barrier()

    num_fetches = 0
    if num_misses > 0:
        slot_scores = _scores_of_slots(
            old_ids, scores_ptr, slot_of_expert_ptr, pair_counts_ptr, layer, NUM_EXPERTS
        )
        candidate_scores = tl.where(is_missed & (expert_slots == _NOT_CACHED), scores, -1.0)
        work = tl.where(is_missed, pair_counts + _CPU_WORK_PER_EXPERT, 0)
        device_s = num_hits * compute_s
        cpu_s = tl.sum(work) * work_s
        tl.debug_barrier()

        score, expert = tl.max(candidate_scores, 0, return_indices=True)
        while score >= 0:
            victim_score, slot = tl.min(slot_scores, 0, return_indices=True)
            device_s += fetch_s + compute_s
            is_fetched = (paths == _LINK) | ((paths & _LINK != 0) & (device_s < cpu_s))
            is_promoted = (num_promotions < max_promotions) & (score > _PROMOTION_RATIO * victim_score)
            if is_fetched | is_promoted:
                tl.store(slot_of_expert_ptr + old_ids, _NOT_CACHED, mask=(slots == slot) & (old_ids >= 0))
                tl.store(slot_of_expert_ptr + first_id + expert, tl.where(is_fetched, slot, _BEING_PROMOTED))
                tl.store(expert_in_slot_ptr + slot, first_id + expert)
                if is_fetched:
                    num_fetches += 1
                    tl.store(to_fetch_ptr + num_fetches, expert)
                    cpu_s -= tl.sum(tl.where(experts == expert, work, 0)) * work_s
                else:
                    tl.store(promotions_ptr + 2 * num_promotions, first_id + expert)
                    tl.store(promotions_ptr + 2 * num_promotions + 1, slot)
                    num_promotions += 1
                slot_scores = tl.where(slots == slot, float("inf"), slot_scores)
                candidate_scores = tl.where(experts == expert, -1.0, candidate_scores)
                score, expert = tl.max(candidate_scores, 0, return_indices=True)
            else:
                score = -1.0

    tl.store(to_fetch_ptr, num_fetches)
    tl.store(counters_ptr + _HITS, total_hits + num_hits)
    tl.store(counters_ptr + _MISSES, total_misses + num_misses)
    tl.store(counters_ptr + _FETCHES, total_fetches + num_fetches)
    tl.store(counters_ptr + _PROMOTIONS, num_promotions)


def assign_slots(
    table: ExpertSlotTable, layer: int, pair_counts: Tensor | None, score_weight: float, paths: Paths
) -> None:
    num_experts = table.slot_of_expert.shape[1]
    num_slots = len(table.expert_in_slot)
    _assign_slots_kernel[(1,)](
        pair_counts_ptr=pair_counts,
        slot_of_expert_ptr=table.slot_of_expert,
        expert_in_slot_ptr=table.expert_in_slot,
        scores_ptr=table.scores,
        counters_ptr=table.counters,
        to_fetch_ptr=table.to_fetch,
        promotions_ptr=table.promotions,
        costs_ptr=table.costs,
        layer=layer,
        score_weight=score_weight,
        paths=int(paths),
        NUM_EXPERTS=num_experts,
        NUM_SLOTS=num_slots,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        PADDED_SLOTS=triton.next_power_of_2(num_slots),
        num_warps=8,
        **pdl.launch_options(),
    )


@triton.jit
def _fetch_kernel(
    records_ptr,
    slots_ptr,
    slot_of_expert_ptr,
    to_fetch_ptr,
    counters_ptr,
    RECORD_WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Copies each listed expert's record to its slot. The programs take turns at the blocks."""
    pdl.wait_for_previous_kernel(USE_PDL)
    BLOCKS_PER_RECORD: tl.constexpr = (RECORD_WORDS + BLOCK_WORDS - 1) // BLOCK_WORDS
    num_blocks = tl.load(to_fetch_ptr) * BLOCKS_PER_RECORD
    start_ns = now_ns()
    for block in range(tl.program_id(0), num_blocks, tl.num_programs(0)):
        expert = tl.load(to_fetch_ptr + 1 + block // BLOCKS_PER_RECORD)
        words = block % BLOCKS_PER_RECORD * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
        mask = words < RECORD_WORDS
        values = tl.load(records_ptr + expert.to(tl.int64) * RECORD_WORDS + words, mask=mask)
        slot = tl.load(slot_of_expert_ptr + expert).to(tl.int64)
        tl.store(slots_ptr + slot * RECORD_WORDS + words, values, mask=mask)

    # The program with the last block ends about last.
    if (num_blocks > 0) & ((num_blocks - 1) % tl.num_programs(0) == tl.program_id(0)):
        tl.store(counters_ptr + _FETCH_NS, tl.load(counters_ptr + _FETCH_NS) + now_ns() - start_ns)


def fetch_experts(table: ExpertSlotTable, layer: int, records: Tensor, slots: Tensor) -> None:
    slot_words = slots.view(torch.int32)
    _fetch_kernel[(FETCH_PROGRAMS,)](
        records_ptr=records.view(torch.int32),
        slots_ptr=slot_words,
        slot_of_expert_ptr=table.slot_of_expert[layer],
        to_fetch_ptr=table.to_fetch,
        counters_ptr=table.counters,
        RECORD_WORDS=slot_words.shape[1],
        BLOCK_WORDS=FETCH_WORDS,
        num_warps=8,
        **pdl.launch_options(),
    )
