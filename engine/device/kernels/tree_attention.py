"""Paged attention for the rows of draft trees. `engine.device.kernels.attention` has the shapes.

A tree's rows share all their keys but the last few. So a program takes many (row, query head) pairs of one
tree, and reads those keys once for all of them. The keys are divided among programs too, as for a decode.
"""

import math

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


@triton.jit(do_not_specialize=["window"])
def _tree_attention_kernel(
    qkv_ptr,
    kv_ptr,
    partial_out_ptr,
    lse_ptr,
    fields_ptr,
    distances_ptr,
    table_starts_ptr,
    block_tables_ptr,
    window,
    scale_log2,
    qkv_stride,
    kv_block_stride,
    FIELDS_STRIDE: tl.constexpr,
    DISTANCES_STRIDE: tl.constexpr,
    KV_LAYOUT: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes one split's partial results, as for a decode. The grid is (split, KV head, row).

    The program of a tree's nth row takes the tree's nth block of pairs, so most rows' programs do nothing.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    NUM_KV_HEADS: tl.constexpr = KV_LAYOUT[0]
    HEAD_SIZE: tl.constexpr = KV_LAYOUT[2]
    PADDED_HEAD_SIZE: tl.constexpr = KV_LAYOUT[3]
    split = tl.program_id(0)
    num_splits = tl.num_programs(0)
    kv_head = tl.program_id(1)
    tree_ptr = fields_ptr + tl.program_id(2) * FIELDS_STRIDE
    first_row = tl.load(tree_ptr)
    num_pairs = tl.load(tree_ptr + 1) * QUERIES_PER_KV
    root_position = tl.load(tree_ptr + 2)
    num_slots = tl.load(tree_ptr + 3)
    block_table_ptr = block_tables_ptr + tl.load(table_starts_ptr + tl.program_id(2))
    first_pair = (tl.program_id(2) - first_row) * BLOCK_PAIRS
    if first_pair >= num_pairs:
        return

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
    out_rows = (rows * NUM_KV_HEADS * QUERIES_PER_KV + heads) * num_splits + split
    tl.store(lse_ptr + out_rows, max_score + tl.log2(exp_sum), mask=is_pair)
    out_ptrs = partial_out_ptr + out_rows[:, None] * HEAD_SIZE + dims[None, :]
    tl.store(out_ptrs, accumulator / exp_sum[:, None], mask=query_mask)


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
    # A tree has a program for each of its rows, so a block must hold at least one row's pairs.
    block_pairs = max(
        min(queries_per_block(qkv, kv), _MAX_BLOCK_PAIRS), triton.next_power_of_2(queries_per_kv)
    )

    # Split the keys until one tree with all the rows has two programs for each multiprocessor.
    # Any more would run in a second wave, which takes as long as the first.
    num_pair_blocks = triton.cdiv(batch.num_decodes * queries_per_kv, block_pairs)
    splits_to_fill_gpu = 2 * multiprocessors // (num_pair_blocks * num_kv_heads)
    num_splits = max(min(splits_to_fill_gpu, MAX_KV_SPLITS), 1)
    partial_out, lse = new_splits(out, kv, batch.num_decodes, num_splits)
    _tree_attention_kernel[(num_splits, num_kv_heads, batch.num_decodes)](
        qkv_ptr=qkv,
        kv_ptr=kv,
        partial_out_ptr=partial_out,
        lse_ptr=lse,
        fields_ptr=batch.trees.fields,
        distances_ptr=batch.trees.distances,
        table_starts_ptr=batch.table_starts,
        block_tables_ptr=batch.block_tables,
        window=window or NO_WINDOW,
        scale_log2=math.log2(math.e) * scale,
        qkv_stride=qkv.stride(0),
        kv_block_stride=kv.stride(0),
        FIELDS_STRIDE=batch.trees.fields.stride(0),
        DISTANCES_STRIDE=batch.trees.distances.stride(0),
        KV_LAYOUT=kv_layout(kv),
        QUERIES_PER_KV=queries_per_kv,
        BLOCK_PAIRS=block_pairs,
        BLOCK_KEYS=keys_per_block(qkv, kv),
        num_warps=4,
        num_stages=2,
        **pdl.launch_options(),
    )
    merge_splits(partial_out, lse, sinks, out)
