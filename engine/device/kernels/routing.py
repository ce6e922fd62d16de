"""Sends tokens to experts, brings the experts that are missing into VRAM, and adds up their results.

Layout: `engine.device.experts` has the routing and the ledger. `scores` is float32 [token, expert] with its
own row stride. `records`, in pinned host RAM, and `slots` have a row of bytes for each expert that they hold.
Every decision is made on the device, so all of this can be part of a graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.experts import CLOSED, PASSING, ExpertSlotTable, Routing

_CLOSED, _PASSING = tl.constexpr(CLOSED), tl.constexpr(PASSING)
# Enough reads under way to fill the link, on few enough multiprocessors that compute can run beside them.
FETCH_PROGRAMS, FETCH_WORDS = 32, 8192


@triton.jit
def _route(
    scores,
    slots,
    chosen,
    shares,
    stride,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    score = tl.load(scores + token * stride + expert, mask=expert < EXPERTS, other=float("-inf"))
    weight = tl.exp(score - tl.max(score))
    # Whatever the scores hold, NaN included, a token gets ACTIVE different experts.
    left = tl.where(expert < EXPERTS, tl.where(score > -1e38, score, -1e38), float("-inf"))
    rank = tl.full([BLOCK], ACTIVE, tl.int32)
    for nth in range(ACTIVE):
        best = expert == tl.argmax(left, 0)
        rank, left = tl.where(best, nth, rank), tl.where(best, float("-inf"), left)
    total = tl.sum(tl.where(rank < ACTIVE, weight, 0.0) if NORMALISED else weight)
    pair = token * ACTIVE + rank
    tl.store(chosen + pair, tl.where(tl.load(slots + token) >= 0, expert, -1), mask=rank < ACTIVE)
    tl.store(shares + pair, weight / total, mask=rank < ACTIVE)


@triton.jit(do_not_specialize=["pairs"])
def _list_members(chosen, counts, members, pairs, stride, BLOCK: tl.constexpr):
    expert, count = tl.program_id(0), 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        ours = (tl.load(chosen + pair, mask=pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(members + expert * stride + count + tl.cumsum(ours, 0) - 1, pair, mask=ours > 0)
        count += tl.sum(ours)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["layer", "passing"])
def _admit(
    counts,
    places,
    owners,
    stamps,
    counters,
    missed,
    layer,
    passing,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
):
    """One program."""
    expert = tl.arange(0, BLOCK_EXPERTS)
    wanted = expert < EXPERTS
    if counts is not None:
        wanted &= tl.load(counts + expert, mask=wanted, other=0) > 0
    place = tl.load(places + layer * EXPERTS + expert, mask=wanted, other=0)
    hit, miss = wanted & (place >= 0), (wanted & (place < 0)).to(tl.int32)
    now, hits, misses = tl.load(counters) + 1, tl.load(counters + 1), tl.load(counters + 2)
    count, order = tl.sum(miss), tl.cumsum(miss, 0)
    tl.store(stamps + place, now, mask=hit)
    tl.store(missed + order, expert, mask=miss > 0)
    tl.store(missed, count)
    tl.debug_barrier()  # every thread has read the counters, and will see the stamps
    tl.store(counters, now)
    tl.store(counters + 1, hits + tl.sum(hit.to(tl.int32)))
    tl.store(counters + 2, misses + count)
    if count > 0:
        slot = tl.arange(0, BLOCK_SLOTS)
        stamp = tl.load(stamps + slot, mask=slot < SLOTS, other=_CLOSED)
        owner = tl.load(owners + slot, mask=slot < SLOTS, other=-1)
        in_use = stamp == now
        if counts is None:
            in_use |= (owner >= 0) & (owner // EXPERTS == layer - 1)
        # One number orders the slots by stamp, then by place.
        key = tl.where(in_use | (stamp == _CLOSED), _CLOSED, (stamp + 1) * BLOCK_SLOTS + slot)
        taker = tl.zeros([BLOCK_SLOTS], tl.int32)
        for nth in range(count):
            victim = key == tl.min(key)
            key, taker = tl.where(victim, _CLOSED, key), tl.where(victim, nth + 1, taker)
        taken = taker > 0
        newcomer = layer * EXPERTS + tl.load(missed + taker, mask=taken, other=0)
        tl.store(places + owner, -1, mask=taken & (owner >= 0))
        tl.store(places + newcomer, slot, mask=taken)
        tl.store(owners + slot, newcomer, mask=taken)
        tl.store(stamps + slot, tl.where(passing != 0, _PASSING, now), mask=taken)


@triton.jit
def _fetch(records, slots, places, missed, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    PIECES: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    for piece in range(tl.program_id(0), tl.load(missed) * PIECES, tl.num_programs(0)):
        expert = tl.load(missed + 1 + piece // PIECES)
        word = piece % PIECES * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(records + expert.to(tl.int64) * WORDS + word, mask=word < WORDS)
        tl.store(slots + tl.load(places + expert).to(tl.int64) * WORDS + word, values, mask=word < WORDS)


@triton.jit
def _combine(
    results,
    chosen,
    shares,
    gates,
    out,
    stride,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if gates is not None:
        shared = tl.load(out + token * WIDTH + column, mask=column < WIDTH)
        total += shared * tl.sigmoid(tl.load(gates + token * stride))
    real = column < tl.where(tl.load(chosen + token * ACTIVE) >= 0, WIDTH, 0)
    for rank in tl.static_range(ACTIVE):
        pair = token * ACTIVE + rank
        result = tl.load(results + pair * WIDTH + column, mask=real, other=0.0)
        total += result.to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * WIDTH + column, total, mask=column < WIDTH)


def route(scores: Tensor, slots: Tensor, normalised: bool, routing: Routing) -> None:
    chosen, members, experts = routing.chosen, routing.members, len(routing.counts)
    _route[(len(chosen),)](
        *(scores, slots, chosen, routing.shares, scores.stride(0)),
        *(experts, chosen.shape[1], normalised, triton.next_power_of_2(experts)),
        num_warps=1,
    )
    _list_members[(experts,)](chosen, routing.counts, members, chosen.numel(), members.stride(0), 512)


def admit(ledger: ExpertSlotTable, layer: int, counts: Tensor | None, passing: bool) -> None:
    sizes = ledger.places.shape[1], len(ledger.owners)
    _admit[(1,)](
        *(counts, ledger.places, ledger.owners, ledger.stamps, ledger.counters, ledger.missed),
        *(layer, int(passing), *sizes, *map(triton.next_power_of_2, sizes)),
        num_warps=8,
    )


def fetch(records: Tensor, slots: Tensor, places: Tensor, missed: Tensor) -> None:
    records, slots = records.view(torch.int32), slots.view(torch.int32)
    _fetch[(FETCH_PROGRAMS,)](records, slots, places, missed, slots.shape[1], FETCH_WORDS, num_warps=8)


def combine(results: Tensor, routing: Routing, gates: Tensor | None, out: Tensor) -> None:
    (tokens, width), stride = out.shape, 0 if gates is None else gates.stride(0)
    _combine[(tokens, triton.cdiv(width, 512))](
        results, routing.chosen, routing.shares, gates, out, stride, routing.chosen.shape[1], width, 512
    )
