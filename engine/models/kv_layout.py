"""Where each attention layer's keys and values lie within a KV block.

A block belongs to one block table. That table's layers lie one after another from the block's
start, and each has the head count and head size of its group.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, PassPlan
from engine.core.sizes import ITEM_BYTES
from engine.core.spec import AttentionGroup


def kv_caches(blocks: Tensor, plan: PassPlan) -> dict[int, Tensor]:
    """Returns each attention layer's view of the blocks: [block, key or value, head, token, dim].

    `blocks` has a row of bytes for each block.
    """
    dtype = torch.uint8 if plan.kv_dtype == "fp8" else getattr(torch, plan.kv_dtype)
    caches: dict[int, Tensor] = {}
    for _, group, memory in _group_memories(blocks, plan):
        shape = (len(blocks), len(group.layers), 2, group.kv_heads, BLOCK_TOKENS, group.head_size)
        caches |= dict(zip(group.layers, memory.view(dtype).view(shape).unbind(1), strict=True))
    return caches


def kv_by_group(blocks: Tensor, plan: PassPlan) -> list[tuple[int, Tensor]]:
    """Returns each table's index with the bytes of each of its groups. The main table's index is 0.

    The bytes are [block, token, head of any layer's keys or values, byte].
    """
    views = []
    for table, group, memory in _group_memories(blocks, plan):
        num_heads = len(group.layers) * 2 * group.kv_heads
        views.append((table, memory.view(len(blocks), num_heads, BLOCK_TOKENS, -1).transpose(1, 2)))
    return views


def draft_kv_offset_bytes(target: PassPlan) -> int:
    """Returns where a draft's KV starts in each block of the main table, which is after the target's."""
    target_values, *_ = target.windows.values_by_table(target.spec)
    return BLOCK_TOKENS * target_values * ITEM_BYTES[target.kv_dtype]


def _group_memories(blocks: Tensor, plan: PassPlan) -> Iterator[tuple[int, AttentionGroup, Tensor]]:
    """Yields a table's index, a group of its layers, and the group's bytes in each block."""
    for table, groups in enumerate(plan.windows.groups_by_table(plan.spec)):
        start = 0
        for group in groups:
            end = start + BLOCK_TOKENS * group.values_per_token * ITEM_BYTES[plan.kv_dtype]
            yield table, group, blocks[:, start:end]
            start = end
