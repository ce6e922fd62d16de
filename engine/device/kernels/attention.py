"""Paged attention for mixed chunks, with grouped heads, a sliding window and split KV.

Layout: `qkv` has a row for each token, with the queries first and its own stride. `out` is [token, heads *
size], and `kv` [block, 2, KV head, PAGE, size], contiguous but for the stride between blocks.

A program serves one KV head of one chunk. Its rows are (token, query head in the group) pairs, so the group
reads its keys once. A prefill chunk is divided among programs by rows. A decode has too few rows for that,
so its keys are divided instead, and a second kernel merges the partial results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.batch import Batch
from engine.device.kernels.fp8 import from_fp8

_MAX_SPLITS = 32
_NO_WINDOW = 2**30


@triton.jit(do_not_specialize=["first_chunk", "window"])
def _attend(
    qkv,
    kv,
    out,
    log_sums,
    last_rows,
    counts,
    lengths,
    table_starts,
    block_tables,
    first_chunk,
    window,
    scale,
    qkv_stride,
    block_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Axis 0 splits rows or, given `log_sums`, keys. `out` is then [chunk, head, split, size]."""
    part, parts = tl.program_id(0), tl.num_programs(0)
    kv_head = tl.program_id(1)
    chunk = first_chunk + tl.program_id(2)
    count = tl.load(counts + chunk)
    length = tl.load(lengths + chunk)
    table = block_tables + tl.load(table_starts + chunk)
    # The last rows see the most keys, so they start first.
    first_row = 0 if log_sums is not None else (parts - 1 - part) * BLOCK_ROWS
    if first_row >= count * GROUP:
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_SIZE)
    real = (row < count * GROUP)[:, None] & (column < SIZE)[None, :]
    token = tl.load(last_rows + chunk) + 1 - count + row // GROUP
    head = kv_head * GROUP + row % GROUP
    position = length - count + row // GROUP
    source = qkv + (token * qkv_stride + head * SIZE)[:, None] + column[None, :]
    query = tl.load(source, mask=real, other=0.0)

    begin = tl.maximum(length - count + first_row // GROUP - window + 1, 0)
    end = tl.minimum(length - count + (first_row + BLOCK_ROWS - 1) // GROUP + 1, length)
    if log_sums is not None:
        span = tl.cdiv(tl.cdiv(end - begin, parts), BLOCK_KEYS) * BLOCK_KEYS
        begin += part * span
        end = tl.minimum(begin + span, end)

    # A finite start keeps a row that has seen no key yet free of NaN.
    best = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    weighted = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        block = tl.load(table + index // PAGE, mask=index < end, other=0).to(tl.int64)
        at = kv + (block * block_stride + (kv_head * PAGE + index % PAGE) * SIZE)[:, None] + column[None, :]
        # Slots past the end may hold anything, NaN included, so they are never read.
        present = (index < end)[:, None] & (column < SIZE)[None, :]
        key = tl.load(at, mask=present, other=0.0)
        value = tl.load(at + KV_HEADS * PAGE * SIZE, mask=present, other=0.0)
        if kv.dtype.element_ty == tl.uint8:
            key, value = from_fp8(key, query.dtype), from_fp8(value, query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        distance = position[:, None] - index[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        best = new_best

    total = tl.where(total == 0, 1.0, total)
    target = token * KV_HEADS * GROUP + head
    if log_sums is not None:
        target = target * parts + part
        tl.store(log_sums + target, best + tl.log2(total), mask=row < GROUP)
    tl.store(out + target[:, None] * SIZE + column[None, :], weighted / total[:, None], mask=real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial, log_sums, out, splits, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, SPLITS: tl.constexpr
):
    head = tl.program_id(0)
    split = tl.arange(0, SPLITS)
    column = tl.arange(0, BLOCK_SIZE)
    log_sum = tl.load(log_sums + head * splits + split, mask=split < splits, other=float("-inf"))
    at = partial + (head * splits + split)[:, None] * SIZE + column[None, :]
    values = tl.load(at, mask=(split < splits)[:, None] & (column < SIZE)[None, :], other=0.0)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * SIZE + column, merged, mask=column < SIZE)


def attend(
    qkv: Tensor, kv: Tensor, batch: Batch, window: int | None, scale: float, out: Tensor, multiprocessors: int
) -> None:
    _, _, kv_heads, page, size = kv.shape
    heads = out.shape[1] // size
    group = heads // kv_heads
    block_size = max(triton.next_power_of_2(size), 16)
    # Tiles shrink as a head's bytes grow, to stay within 99 KiB of shared memory.
    block_keys = max(min(64, 16384 // (block_size * qkv.element_size())), 16)

    def launch(
        grid: tuple[int, int, int], first_chunk: int, rows: int, into: Tensor, log_sums: Tensor | None
    ) -> None:
        _attend[grid](
            *(qkv, kv, into, log_sums),
            *(batch.last_rows, batch.counts, batch.lengths, batch.table_starts, batch.block_tables),
            *(first_chunk, window or _NO_WINDOW, math.log2(math.e) * scale, qkv.stride(0), kv.stride(0)),
            *(kv_heads, group, size, page, block_size, rows, block_keys),
            num_warps=8 if rows > 64 else 4,
            num_stages=2,
        )

    if decodes := batch.decodes:
        splits = min(triton.cdiv(2 * multiprocessors, decodes * kv_heads), _MAX_SPLITS)
        partial = out.new_empty((decodes, heads, splits, size), dtype=torch.float32)
        log_sums = out.new_empty((decodes, heads, splits), dtype=torch.float32)
        launch((splits, kv_heads, decodes), 0, max(triton.next_power_of_2(group), 16), partial, log_sums)
        _merge[(decodes * heads,)](partial, log_sums, out, splits, size, block_size, _MAX_SPLITS)
    if prefills := len(batch.counts) - decodes:
        rows = 2 * block_keys
        launch((triton.cdiv(batch.longest * group, rows), kv_heads, prefills), decodes, rows, out, None)
