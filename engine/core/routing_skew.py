"""How unevenly a router uses its experts, as the planner assumes and as synthetic weights simulate.

An expert's logit is a fixed normal bias plus unit noise for each token. With this skew, a cache hits a
little more often than on recorded routing of Qwen3-30B-A3B. docs/performance.md compares the two.
"""

from functools import cache
from math import hypot
from statistics import NormalDist

ROUTING_SKEW = 1.25
"""The standard deviation of the biases."""

_NUM_QUANTILES = 128


@cache
def share_used(top_k: int, num_experts: int, num_tokens: int, skipped_share: float = 0) -> float:
    """Returns the share of the experts that a pass uses, apart from this share of the most popular."""
    used = 0.0
    for quantile, probability in enumerate(_use_probabilities(top_k, num_experts)):
        counted = min(max(quantile + 1 - skipped_share * _NUM_QUANTILES, 0), 1)
        used += counted * (1 - (1 - probability) ** num_tokens)
    return used / _NUM_QUANTILES


@cache
def _use_probabilities(top_k: int, num_experts: int) -> list[float]:
    """Returns how likely a token is to use an expert, for each quantile from the most popular down."""
    if top_k == num_experts:
        return [1.0] * _NUM_QUANTILES
    threshold = NormalDist(sigma=hypot(ROUTING_SKEW, 1)).inv_cdf(1 - top_k / num_experts)
    biases = NormalDist(sigma=ROUTING_SKEW)
    return [
        NormalDist().cdf(biases.inv_cdf(1 - (quantile + 0.5) / _NUM_QUANTILES) - threshold)
        for quantile in range(_NUM_QUANTILES)
    ]
