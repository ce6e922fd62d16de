"""Assigns slots in VRAM to the experts that a layer needs, and fetches those that are missing.

`engine.device.experts` describes the slot table. Every decision is made on the device, so all of
this can be part of a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.experts import EVICT_FIRST, LENT_TO_KV, ExpertSlotTable

_EVICT_FIRST = tl.constexpr(EVICT_FIRST)
_NEVER_EVICT = tl.constexpr(LENT_TO_KV)

# These keep enough reads in flight to fill the PCIe link, on few enough multiprocessors that
# compute can run beside them.
FETCH_PROGRAMS = 32
FETCH_WORDS = 8192


@triton.jit(do_not_specialize=["layer", "evict_first"])
def _assign_slots_kernel(
    pair_counts_ptr,
    slot_of_expert_ptr,
    expert_in_slot_ptr,
    last_used_ptr,
    counters_ptr,
    misses_ptr,
    layer,
    evict_first,
    NUM_EXPERTS: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
):
    """Computes `Ops.assign_slots`, in a single program."""
    experts = tl.arange(0, PADDED_EXPERTS)
    is_needed = experts < NUM_EXPERTS
    if pair_counts_ptr is not None:
        is_needed &= tl.load(pair_counts_ptr + experts, mask=is_needed, other=0) > 0
    expert_slots = tl.load(slot_of_expert_ptr + layer * NUM_EXPERTS + experts, mask=is_needed, other=0)
    is_hit = is_needed & (expert_slots >= 0)
    is_miss = is_needed & (expert_slots < 0)
    num_misses = tl.sum(is_miss.to(tl.int32))

    now = tl.load(counters_ptr) + 1
    total_hits = tl.load(counters_ptr + 1) + tl.sum(is_hit.to(tl.int32))
    total_misses = tl.load(counters_ptr + 2) + num_misses
    tl.store(last_used_ptr + expert_slots, now, mask=is_hit)
    tl.store(misses_ptr + tl.cumsum(is_miss.to(tl.int32), 0), experts, mask=is_miss)
    tl.store(misses_ptr, num_misses)
    # After this, every thread has read the counters, and sees the stores above.
    tl.debug_barrier()
    tl.store(counters_ptr, now)
    tl.store(counters_ptr + 1, total_hits)
    tl.store(counters_ptr + 2, total_misses)

    if num_misses > 0:
        slots = tl.arange(0, PADDED_SLOTS)
        last_used = tl.load(last_used_ptr + slots, mask=slots < NUM_SLOTS, other=_NEVER_EVICT)
        old_experts = tl.load(expert_in_slot_ptr + slots, mask=slots < NUM_SLOTS, other=-1)
        must_stay = (last_used == now) | (last_used == _NEVER_EVICT)
        if pair_counts_ptr is None:
            must_stay |= (old_experts >= 0) & (old_experts // NUM_EXPERTS == layer - 1)

        # The key orders the slots by their last use, and then by their index.
        keys = tl.where(must_stay, _NEVER_EVICT, (last_used + 1) * PADDED_SLOTS + slots)
        # For each slot, where its new expert is in `misses`, or 0 if it gets none.
        miss_offsets = tl.zeros([PADDED_SLOTS], tl.int32)
        for miss in range(num_misses):
            is_victim = keys == tl.min(keys)
            keys = tl.where(is_victim, _NEVER_EVICT, keys)
            miss_offsets = tl.where(is_victim, miss + 1, miss_offsets)

        is_assigned = miss_offsets > 0
        new_experts = layer * NUM_EXPERTS + tl.load(misses_ptr + miss_offsets, mask=is_assigned, other=0)
        tl.store(slot_of_expert_ptr + old_experts, -1, mask=is_assigned & (old_experts >= 0))
        tl.store(slot_of_expert_ptr + new_experts, slots, mask=is_assigned)
        tl.store(expert_in_slot_ptr + slots, new_experts, mask=is_assigned)
        tl.store(last_used_ptr + slots, tl.where(evict_first != 0, _EVICT_FIRST, now), mask=is_assigned)


def assign_slots(table: ExpertSlotTable, layer: int, pair_counts: Tensor | None, evict_first: bool) -> None:
    num_experts = table.slot_of_expert.shape[1]
    num_slots = len(table.expert_in_slot)
    _assign_slots_kernel[(1,)](
        pair_counts_ptr=pair_counts,
        slot_of_expert_ptr=table.slot_of_expert,
        expert_in_slot_ptr=table.expert_in_slot,
        last_used_ptr=table.last_used,
        counters_ptr=table.counters,
        misses_ptr=table.misses,
        layer=layer,
        evict_first=int(evict_first),
        NUM_EXPERTS=num_experts,
        NUM_SLOTS=num_slots,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        PADDED_SLOTS=triton.next_power_of_2(num_slots),
        num_warps=8,
    )


@triton.jit
def _fetch_kernel(
    records_ptr,
    slots_ptr,
    slot_of_expert_ptr,
    misses_ptr,
    RECORD_WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
):
    """Copies each missed expert's record to its slot. The programs take turns at the blocks."""
    BLOCKS_PER_RECORD: tl.constexpr = (RECORD_WORDS + BLOCK_WORDS - 1) // BLOCK_WORDS
    num_blocks = tl.load(misses_ptr) * BLOCKS_PER_RECORD
    for block in range(tl.program_id(0), num_blocks, tl.num_programs(0)):
        expert = tl.load(misses_ptr + 1 + block // BLOCKS_PER_RECORD)
        words = block % BLOCKS_PER_RECORD * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
        mask = words < RECORD_WORDS
        values = tl.load(records_ptr + expert.to(tl.int64) * RECORD_WORDS + words, mask=mask)
        slot = tl.load(slot_of_expert_ptr + expert).to(tl.int64)
        tl.store(slots_ptr + slot * RECORD_WORDS + words, values, mask=mask)


def fetch_experts(records: Tensor, slots: Tensor, slot_of_expert: Tensor, misses: Tensor) -> None:
    """`records`, in pinned host RAM, and `slots` each have a row of bytes for every expert they hold."""
    slot_words = slots.view(torch.int32)
    _fetch_kernel[(FETCH_PROGRAMS,)](
        records_ptr=records.view(torch.int32),
        slots_ptr=slot_words,
        slot_of_expert_ptr=slot_of_expert,
        misses_ptr=misses,
        RECORD_WORDS=slot_words.shape[1],
        BLOCK_WORDS=FETCH_WORDS,
        num_warps=8,
    )
