"""Paged attention for the rows of draft trees. `engine.device.kernels.attention` has the shapes.

A tree's rows share all their keys but the last few. So a program takes many (row, query head) pairs of one
tree, and reads those keys once for all of them. The keys are divided among programs too, as for a decode.
A CUDA graph fixes the grid but not the trees, so the programs divide that work among themselves.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device import batch as batch_layout
from engine.device.batch import Batch
from engine.device.kernels import pdl
from engine.device.kernels.attention import (
    MAX_KV_SPLITS,
    NO_WINDOW,
    add_to_softmax,
    keys_per_block,
    kv_layout,
    load_keys_and_values,
    merge_splits,
    new_splits,
    queries_per_block,
    start_softmax,
)

_NOT_AN_ANCESTOR = tl.constexpr(batch_layout.NOT_AN_ANCESTOR)
_MAX_BLOCK_PAIRS = 64
# One variant of the kernel serves every pass of up to this many rows.
_MIN_PADDED_ROWS = 256


@triton.jit
def _load_tree(tree_ptr):
    """Returns the first fields of a `TreeRow`."""
    return tl.load(tree_ptr), tl.load(tree_ptr + 1), tl.load(tree_ptr + 2), tl.load(tree_ptr + 3)


@triton.jit
def _attend_to_split(
    row,
    split,
    num_splits,
    queries,
    pool,
    trees,
    partial_results,
    window,
    scale_log2,
    FIELDS_STRIDE: tl.constexpr,
    DISTANCES_STRIDE: tl.constexpr,
    KV_LAYOUT: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Writes one split's partial results. A tree's nth row stands for its nth block of pairs."""
    qkv_ptr, qkv_stride = queries
    kv_ptr, kv_block_stride, table_starts_ptr, block_tables_ptr = pool
    fields_ptr, distances_ptr = trees
    partial_out_ptr, lse_ptr, max_splits = partial_results
    NUM_KV_HEADS: tl.constexpr = KV_LAYOUT[0]
    HEAD_SIZE: tl.constexpr = KV_LAYOUT[2]
    PADDED_HEAD_SIZE: tl.constexpr = KV_LAYOUT[3]
    kv_head = tl.program_id(1)
    first_row, num_rows, root_position, num_slots = _load_tree(fields_ptr + row * FIELDS_STRIDE)
    num_pairs = num_rows * QUERIES_PER_KV
    block_table_ptr = block_tables_ptr + tl.load(table_starts_ptr + row)
    first_pair = (row - first_row) * BLOCK_PAIRS

    pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    dims = tl.arange(0, PADDED_HEAD_SIZE)
    is_pair = pairs < num_pairs
    query_mask = is_pair[:, None] & (dims < HEAD_SIZE)[None, :]
    rows = first_row + pairs // QUERIES_PER_KV
    heads = kv_head * QUERIES_PER_KV + pairs % QUERIES_PER_KV
    query_offsets = rows * qkv_stride + heads * HEAD_SIZE
    query = tl.load(qkv_ptr + query_offsets[:, None] + dims[None, :], mask=query_mask, other=0.0)
    row_distances_ptrs = distances_ptr + rows * DISTANCES_STRIDE
    depths = tl.load(row_distances_ptrs, mask=is_pair, other=0).to(tl.int32)
    max_score, exp_sum, accumulator = start_softmax(BLOCK_PAIRS, PADDED_HEAD_SIZE)

    # These are the keys before the root. Blocks before its window may have been freed.
    keys_start = tl.maximum(root_position - window + 1, 0)
    keys_per_split = tl.cdiv(tl.cdiv(root_position - keys_start, num_splits), BLOCK_KEYS) * BLOCK_KEYS
    keys_start += split * keys_per_split
    keys_end = tl.minimum(keys_start + keys_per_split, root_position)
    for start in range(keys_start, keys_end, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        is_key = positions < keys_end
        key, value = load_keys_and_values(
            kv_ptr, block_table_ptr, kv_block_stride, positions, is_key, kv_head, query.dtype, KV_LAYOUT
        )
        is_visible = is_key[None, :] & ((root_position + depths)[:, None] - positions[None, :] < window)
        max_score, exp_sum, accumulator = add_to_softmax(
            max_score, exp_sum, accumulator, query, key, value, is_visible, scale_log2
        )

    # The tree's own keys go to the splits in turn, from the last, which has the fewest of the others.
    for start in tl.range(
        (num_splits - 1 - split) * BLOCK_KEYS, num_slots, num_splits * BLOCK_KEYS, num_stages=1
    ):
        slots = start + tl.arange(0, BLOCK_KEYS)
        distance_ptrs = row_distances_ptrs[:, None] + slots[None, :]
        distances = tl.load(
            distance_ptrs, mask=is_pair[:, None] & (slots < num_slots)[None, :], other=_NOT_AN_ANCESTOR
        )
        is_ancestor = distances.to(tl.int32) < tl.minimum(window, _NOT_AN_ANCESTOR)
        # A slot that none of these rows sees may hold anything, NaN included.
        is_seen = tl.max(is_ancestor.to(tl.int32), axis=0) > 0
        key, value = load_keys_and_values(
            kv_ptr,
            block_table_ptr,
            kv_block_stride,
            root_position + slots,
            is_seen,
            kv_head,
            query.dtype,
            KV_LAYOUT,
        )
        max_score, exp_sum, accumulator = add_to_softmax(
            max_score, exp_sum, accumulator, query, key, value, is_ancestor, scale_log2
        )

    # A pair that saw no key gives zeros.
    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
    out_rows = (rows * NUM_KV_HEADS * QUERIES_PER_KV + heads) * max_splits + split
    tl.store(lse_ptr + out_rows, max_score + tl.log2(exp_sum), mask=is_pair)
    out_ptrs = partial_out_ptr + out_rows[:, None] * HEAD_SIZE + dims[None, :]
    tl.store(out_ptrs, accumulator / exp_sum[:, None], mask=query_mask)


@triton.jit(do_not_specialize=["num_rows", "max_splits", "window"])
def _tree_attention_kernel(
    qkv_ptr,
    kv_ptr,
    partial_out_ptr,
    lse_ptr,
    split_counts_ptr,
    fields_ptr,
    distances_ptr,
    table_starts_ptr,
    block_tables_ptr,
    num_rows,
    max_splits,
    window,
    scale_log2,
    qkv_stride,
    kv_block_stride,
    FIELDS_STRIDE: tl.constexpr,
    DISTANCES_STRIDE: tl.constexpr,
    KV_LAYOUT: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes the partial results, and how many splits each row has. The grid is (program, KV head).

    A job is one split of the keys for one block of pairs. Each tree gets splits in proportion to its keys,
    so that there is about one job for each program.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    rows = tl.arange(0, PADDED_ROWS)
    tree_ptrs = fields_ptr + tl.minimum(rows, num_rows - 1) * FIELDS_STRIDE
    first_rows, tree_sizes, root_positions, slot_counts = _load_tree(tree_ptrs)
    # A padding row has no slot.
    is_real = (rows < num_rows) & (slot_counts > 0)
    has_pairs = is_real & ((rows - first_rows) * BLOCK_PAIRS < tree_sizes * QUERIES_PER_KV)

    key_blocks = tl.cdiv(tl.minimum(root_positions, window), BLOCK_KEYS) + tl.cdiv(slot_counts, BLOCK_KEYS)
    total_key_blocks = tl.maximum(tl.sum(tl.where(has_pairs, key_blocks, 0)), 1)
    split_counts = tl.maximum(tl.num_programs(0) * key_blocks // total_key_blocks, 1)
    split_counts = tl.where(is_real, tl.minimum(split_counts, tl.minimum(key_blocks, max_splits)), 0)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(split_counts_ptr + rows, split_counts, mask=rows < num_rows)

    job_counts = tl.where(has_pairs, split_counts, 0)
    job_ends = tl.cumsum(job_counts, 0)
    for job in range(tl.program_id(0), tl.sum(job_counts), tl.num_programs(0)):
        is_earlier = job_ends <= job
        row = tl.sum(is_earlier.to(tl.int32))
        _attend_to_split(
            row,
            job - tl.sum(tl.where(is_earlier, job_counts, 0)),
            tl.sum(tl.where(rows == row, job_counts, 0)),
            (qkv_ptr, qkv_stride),
            (kv_ptr, kv_block_stride, table_starts_ptr, block_tables_ptr),
            (fields_ptr, distances_ptr),
            (partial_out_ptr, lse_ptr, max_splits),
            window,
            scale_log2,
            FIELDS_STRIDE,
            DISTANCES_STRIDE,
            KV_LAYOUT,
            QUERIES_PER_KV,
            BLOCK_PAIRS,
            BLOCK_KEYS,
        )


def attend(
    qkv: Tensor,
    kv: Tensor,
    batch: Batch,
    window: int | None,
    scale: float,
    out: Tensor,
    sinks: Tensor | None,
    multiprocessors: int,
) -> None:
    """Writes the attention of the batch's decodes to `out`."""
    assert batch.trees is not None
    _, _, num_kv_heads, _, head_size = kv.shape
    queries_per_kv = out.shape[1] // head_size // num_kv_heads
    # A row stands for at most one block, so a block must hold at least one row's pairs.
    block_pairs = max(
        min(queries_per_block(qkv, kv), _MAX_BLOCK_PAIRS), triton.next_power_of_2(queries_per_kv)
    )

    # With more than two programs for each multiprocessor, some would run in a second wave.
    num_rows = batch.num_decodes
    num_programs = max(2 * multiprocessors // num_kv_heads, 1)
    min_pair_blocks = triton.cdiv(num_rows * queries_per_kv, block_pairs)
    max_splits = max(min(num_programs // min_pair_blocks, MAX_KV_SPLITS), 1)
    partial_out, lse = new_splits(out, kv, num_rows, max_splits)
    split_counts = out.new_empty(num_rows, dtype=torch.int32)
    _tree_attention_kernel[(num_programs, num_kv_heads)](
        qkv_ptr=qkv,
        kv_ptr=kv,
        partial_out_ptr=partial_out,
        lse_ptr=lse,
        split_counts_ptr=split_counts,
        fields_ptr=batch.trees.fields,
        distances_ptr=batch.trees.distances,
        table_starts_ptr=batch.table_starts,
        block_tables_ptr=batch.block_tables,
        num_rows=num_rows,
        max_splits=max_splits,
        window=window or NO_WINDOW,
        scale_log2=math.log2(math.e) * scale,
        qkv_stride=qkv.stride(0),
        kv_block_stride=kv.stride(0),
        FIELDS_STRIDE=batch.trees.fields.stride(0),
        DISTANCES_STRIDE=batch.trees.distances.stride(0),
        KV_LAYOUT=kv_layout(kv),
        QUERIES_PER_KV=queries_per_kv,
        PADDED_ROWS=max(triton.next_power_of_2(num_rows), _MIN_PADDED_ROWS),
        BLOCK_PAIRS=block_pairs,
        BLOCK_KEYS=keys_per_block(qkv, kv),
        num_warps=4,
        num_stages=2,
        **pdl.launch_options(),
    )
    merge_splits(partial_out, lse, sinks, out, split_counts)
