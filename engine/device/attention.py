"""Paged attention in plain torch, for chunks and for draft trees."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.device.batch import NOT_AN_ANCESTOR, Batch

# A sink needs one more dimension, but torch's fast attention wants a multiple of this.
_SINK_DIMENSIONS = 8


def attend(
    qkv: Tensor, kv: Tensor, batch: Batch, window: int | None, scale: float, out: Tensor, sinks: Tensor | None
) -> None:
    def attend_rows(rows: slice, table_start: int, first_position: int, mask: Tensor) -> None:
        """`mask` is [query, key], and no query's position is before `first_position`."""
        first_block = 0 if window is None else max(first_position - window + 1, 0) // BLOCK_TOKENS
        block_table = batch.block_tables[table_start + first_block : table_start + blocks_for(mask.shape[1])]
        mask = mask[:, first_block * BLOCK_TOKENS :]
        out[rows] = _attend_masked(qkv[rows, : out.shape[1]], kv, block_table, mask, scale, sinks)

    table_starts = batch.table_starts.tolist()
    first_chunk = 0
    if trees := batch.trees:
        first_chunk = batch.num_decodes
        out[:first_chunk] = 0
        for tree in trees.each():
            rows = slice(tree.first_row, tree.first_row + tree.num_rows)
            mask = _tree_mask(trees.distances[rows, : tree.num_slots], tree.root_position, window)
            attend_rows(rows, table_starts[tree.first_row], tree.root_position, mask)

    chunks = zip(
        batch.last_rows.tolist(),
        batch.query_lengths.tolist(),
        batch.sequence_lengths.tolist(),
        table_starts,
        strict=True,
    )
    for last_row, num_queries, num_keys, table_start in list(chunks)[first_chunk:]:
        rows = slice(last_row + 1 - num_queries, last_row + 1)
        if num_keys == 0:
            out[rows] = 0
            continue
        first_position = num_keys - num_queries
        mask = torch.ones(num_queries, num_keys, dtype=torch.bool, device=kv.device)
        mask.tril_(first_position)
        if window is not None:
            mask.triu_(first_position - window + 1)
        attend_rows(rows, table_start, first_position, mask)


def _tree_mask(distances: Tensor, root_position: int, window: int | None) -> Tensor:
    mask = torch.ones(len(distances), root_position, dtype=torch.bool, device=distances.device)
    if window is not None:
        # A row's distance from slot 0 is its depth.
        positions = root_position + distances[:, :1].int()
        mask = torch.arange(root_position, device=distances.device) > positions - window
    return torch.cat([mask, distances < min(window or NOT_AN_ANCESTOR, NOT_AN_ANCESTOR)], dim=1)


def _attend_masked(
    query: Tensor, kv: Tensor, block_table: Tensor, mask: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """`mask` is [query, key], for the keys in the blocks of `block_table`."""
    _, _, num_kv_heads, _, head_size = kv.shape
    num_queries, num_keys = mask.shape
    # The query heads that share a KV head form one batch entry: [KV head, head, token, size].
    query = query.view(num_queries, num_kv_heads, -1, head_size).permute(1, 2, 0, 3)
    cached = kv.index_select(0, block_table).permute(1, 2, 0, 3, 4)
    cached = cached.reshape(2, num_kv_heads, 1, -1, head_size)[:, :, :, :num_keys]
    if kv.dtype == torch.uint8:
        cached = cached.view(torch.float8_e4m3fn).to(query.dtype)
    # A slot that no query sees may hold anything, NaN included.
    cached.index_fill_(3, mask.any(0).logical_not_().nonzero()[:, 0], 0)

    if sinks is not None:
        # The sink is one more key, whose value is zero. Only it and the queries use a new dimension,
        # which gives it each head's score. A mask for each head would take far more memory.
        query = functional.pad(query, (0, _SINK_DIMENSIONS))
        query[..., head_size] = sinks.view(num_kv_heads, -1, 1) / scale
        cached = functional.pad(cached, (0, _SINK_DIMENSIONS, 0, 1))
        cached[0, :, :, num_keys, head_size] = 1
        mask = functional.pad(mask, (0, 1), value=True)

    key, value = cached.expand(-1, -1, query.shape[1], -1, -1)
    attended = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return attended[..., :head_size].permute(2, 0, 1, 3).reshape(num_queries, -1)
