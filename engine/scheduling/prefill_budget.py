"""Divides a step's tokens among prompts, so that a long one neither starves nor delays short ones."""

from collections.abc import Callable

from engine.scheduling.sequence import Sequence


def divide_prefill_budget(
    prompts: list[Sequence],
    budget: int,
    next_cache_key: Callable[[Sequence], bytes | None],
) -> dict[Sequence, int]:
    """Returns how many tokens each prompt computes in this step. `prompts` has the oldest first.

    Half of the budget goes to the oldest prompt, and the rest to those that are nearest their end.

    If two prompts are about to compute the same prefix, they have the same `next_cache_key`. The
    younger one then waits to take that prefix from the cache, unless it can finish in this step.
    """
    leaders: list[Sequence] = []
    followers: list[Sequence] = []
    claimed_keys: set[bytes | None] = set()
    for sequence in prompts:
        key = next_cache_key(sequence)
        if key is not None and key in claimed_keys:
            followers.append(sequence)
        else:
            leaders.append(sequence)
            claimed_keys.add(key)

    oldest = leaders[0]
    num_scheduled = {oldest: min(oldest.num_uncomputed_tokens, (budget + 1) // 2)}
    budget -= num_scheduled[oldest]
    for sequence in sorted(leaders, key=lambda leader: leader.num_uncomputed_tokens):
        num_so_far = num_scheduled.get(sequence, 0)
        num_more = min(sequence.num_uncomputed_tokens - num_so_far, budget)
        if num_more:
            num_scheduled[sequence] = num_so_far + num_more
            budget -= num_more
    for sequence in followers:
        if sequence.num_uncomputed_tokens <= budget:
            num_scheduled[sequence] = sequence.num_uncomputed_tokens
            budget -= sequence.num_uncomputed_tokens
    return num_scheduled
