"""Router logits for synthetic weights, in plain torch. `engine.core.routing_skew` describes them."""

import torch
from torch import Tensor

from engine.core.routing_skew import ROUTING_SKEW

_HASH_RANGE = 2**32
_HASH_MULTIPLIER = 0x45D9F3B


def simulate_routing(router_logits: Tensor, tokens: Tensor, slots: Tensor, layer: int) -> None:
    """See `Ops.simulate_routing`."""
    num_experts = router_logits.shape[1]
    ids = layer * num_experts + torch.arange(num_experts, device=tokens.device)
    seeds = 1 + tokens.long()[:, None] + (slots.long()[:, None] << 18)
    bias = ROUTING_SKEW * _seeded_normal(torch.zeros_like(ids), ids)
    router_logits.copy_(bias + _seeded_normal(seeds, ids))


def _seeded_normal(seeds: Tensor, counters: Tensor) -> Tensor:
    """Returns a standard normal number that depends only on the seed and the counter."""
    bits = seeds
    for _ in range(3):
        bits = (bits ^ (bits >> 16) ^ counters) % _HASH_RANGE
        bits = bits * _HASH_MULTIPLIER % _HASH_RANGE
    uniform = ((bits >> 9) + 0.5) / (_HASH_RANGE >> 9)
    normal: Tensor = torch.special.ndtri(uniform)
    return normal
