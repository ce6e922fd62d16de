"""Where each attention layer's keys and values lie within a KV block."""

from math import prod

import torch
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, PassPlan
from engine.core.sizes import ITEM_BYTES


def kv_caches(blocks: Tensor, plan: PassPlan) -> dict[int, Tensor]:
    """Returns each attention layer's view of the blocks: [block, key or value, head, token, dim].

    `blocks` has a row of bytes for each block. The layers lie one after another in each row, group
    by group, and each has the head count and head size of its group.
    """
    dtype = torch.uint8 if plan.kv_dtype == "fp8" else getattr(torch, plan.kv_dtype)
    caches = {}
    start = 0
    for group in plan.spec.attention_groups:
        shape = (2, group.kv_heads, BLOCK_TOKENS, group.head_size)
        layer_bytes = prod(shape) * ITEM_BYTES[plan.kv_dtype]
        for layer in group.layers:
            layer_memory = blocks[:, start : start + layer_bytes]
            caches[layer] = layer_memory.view(dtype).view(len(blocks), *shape)
            start += layer_bytes
    return caches


def kv_by_group(blocks: Tensor, plan: PassPlan) -> list[Tensor]:
    """Returns each attention group's bytes as [block, token, head of any layer's keys or values, byte]."""
    views = []
    start = 0
    for group in plan.spec.attention_groups:
        shape = (
            len(group.layers) * 2 * group.kv_heads,
            BLOCK_TOKENS,
            group.head_size * ITEM_BYTES[plan.kv_dtype],
        )
        views.append(blocks[:, start : start + prod(shape)].view(len(blocks), *shape).transpose(1, 2))
        start += prod(shape)
    return views
