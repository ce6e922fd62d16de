"""Sampling without a sort or a sync. Each row is handled alone, so its token never depends on the batch.

Layout: `logits` is contiguous float32 [row, vocabulary]; `controls` and `keys` are as in
`SamplingMetadata`. `masks` is int32 [masked row, word], with a bit for each token.
One kernel finds the lowest logit that a row's filters keep. The next holds the Gumbel race within each
block of the vocabulary, and the last picks among the blocks' winners.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.batch import SamplingMetadata

_RACE_BLOCK, _SEARCH_BLOCK = 2048, 8192


@triton.jit(do_not_specialize=["words"])
def _forbid(logits, rows, masks, words, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(masks + index * words + token // 32, mask=token < 32 * words, other=0)
    forbidden = (token < VOCABULARY) & (((word >> (token % 32)) & 1) == 0)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * VOCABULARY + token, float("-inf"), mask=forbidden)


def apply_grammar_mask(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocabulary = logits.shape[1]
    grid = (len(rows), triton.cdiv(vocabulary, _RACE_BLOCK))
    _forbid[grid](logits, rows, masks, masks.shape[1], vocabulary, _RACE_BLOCK)


@triton.jit
def _split(
    row, pivot, best, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BY_MASS: tl.constexpr
):
    """The count or probability mass of logits from `pivot` up, and the nearest logit on either side."""
    amount = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    rate = 1.0 / temperature
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(row + token, mask=token < VOCABULARY, other=float("-inf"))
        kept = x >= pivot
        amount += tl.where(kept, tl.exp((x - best) * rate) if BY_MASS else 1.0, 0.0)
        above = tl.minimum(above, tl.where(kept, x, float("inf")))
        below = tl.maximum(below, tl.where(kept, float("-inf"), x))
    return tl.sum(amount), tl.min(above), tl.max(below)


@triton.jit
def _search(
    row, low, best, wanted, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BY_MASS: tl.constexpr
):
    """The highest logit with at least `wanted` from it up. Each round moves a bound onto a real logit."""
    high = best
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((pivot > low) & (pivot <= high), pivot, high)
        amount, above, below = _split(row, pivot, best, temperature, VOCABULARY, BLOCK, BY_MASS)
        low = tl.where(amount >= wanted, above, low)
        high = tl.where(amount >= wanted, high, tl.where(below < high, below, low))
    return low


@triton.jit
def _find_cutoffs(logits, controls, cutoffs, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCABULARY
    temperature = tl.load(controls + 4 * index)
    top_k = tl.load(controls + 4 * index + 1)
    top_p = tl.load(controls + 4 * index + 2)
    cutoff = tl.full([], float("-inf"), tl.float32)
    if temperature > 0:
        _, _, best = _split(row, float("inf"), 0.0, temperature, VOCABULARY, BLOCK, False)
        _, cutoff, _ = _split(row, -3e38, 0.0, temperature, VOCABULARY, BLOCK, False)
        if top_k < VOCABULARY:
            cutoff = _search(row, cutoff, best, top_k, temperature, VOCABULARY, BLOCK, False)
        if top_p < 1:
            mass, _, _ = _split(row, cutoff, best, temperature, VOCABULARY, BLOCK, True)
            cutoff = _search(row, cutoff, best, top_p * mass, temperature, VOCABULARY, BLOCK, True)
        cutoff = tl.maximum(cutoff, best + temperature * tl.load(controls + 4 * index + 3))
    tl.store(cutoffs + index, cutoff)


@triton.jit
def _gumbel_noise(key, token):
    bits = token.to(tl.uint32)
    for word in tl.static_range(2):
        bits ^= tl.load(key + word).to(tl.uint32, bitcast=True)
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        bits ^= bits >> 16
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners come from the smallest uniforms, which 1 - uniform would round away.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


@triton.jit
def _race(logits, controls, keys, cutoffs, scores, winners, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    index, block = tl.program_id(0), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(
        logits + index.to(tl.int64) * VOCABULARY + token, mask=token < VOCABULARY, other=float("-inf")
    )
    score = x
    temperature = tl.load(controls + 4 * index)
    if temperature > 0:
        score = x + temperature * _gumbel_noise(keys + 2 * index, token)
        if cutoffs is not None:
            score = tl.where(x >= tl.load(cutoffs + index), score, float("-inf"))
    score = tl.where(x < float("inf"), score, float("inf"))  # NaN wins as +inf, to be noticed below
    at = index * tl.num_programs(1) + block
    tl.store(scores + at, tl.max(score))
    tl.store(winners + at, block * BLOCK + tl.argmax(score, axis=0))


@triton.jit
def _pick(scores, winners, tokens, BLOCKS: tl.constexpr, PADDED: tl.constexpr):
    index = tl.program_id(0)
    block = tl.arange(0, PADDED)
    score = tl.load(scores + index * BLOCKS + block, mask=block < BLOCKS, other=float("-inf"))
    winner = tl.load(winners + index * BLOCKS + tl.argmax(score, axis=0))
    tl.store(tokens + index, tl.where(tl.max(score) < float("inf"), winner, -1))


def sample(logits: Tensor, draws: SamplingMetadata) -> Tensor:
    rows, vocabulary = logits.shape
    cutoffs = None
    if draws.filtered:
        cutoffs = logits.new_empty(rows)
        _find_cutoffs[(rows,)](logits, draws.controls, cutoffs, vocabulary, _SEARCH_BLOCK, num_warps=32)
    blocks = triton.cdiv(vocabulary, _RACE_BLOCK)
    scores = logits.new_empty((rows, blocks))
    winners = logits.new_empty((rows, blocks), dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    _race[(rows, blocks)](
        logits, draws.controls, draws.keys, cutoffs, scores, winners, vocabulary, _RACE_BLOCK
    )
    _pick[(rows,)](scores, winners, tokens, blocks, triton.next_power_of_2(blocks))
    return tokens
