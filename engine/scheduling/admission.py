"""The rules of admission. The scheduler applies them, and the router predicts with them."""

from collections.abc import Iterable
from typing import Literal

Refusal = Literal["kv", "backlog", "sequences", "context"]
"""Why a request cannot start now.

There are too few KV blocks, too many prompt tokens are queued, the batch is full, or the request
exceeds the replica's `max_model_len`.
"""

# One pass runs, one is ready, and one covers the time that the router takes to send more.
_MAX_BACKLOG_PASSES = 3


def backlog_tokens(prefills: Iterable[int], num_uncached_tokens: int, max_step_tokens: int) -> int:
    """Returns how many queued prompt tokens a new request would wait for.

    `prefills` has the tokens left in each running prompt. A short prompt overtakes a long one
    (see `prefill_budget`), so it waits for only a part of it.
    """
    cap = max(num_uncached_tokens, max_step_tokens)
    # The router calls this in its inner loop, where a comparison is much faster than min().
    return sum([num_tokens if num_tokens < cap else cap for num_tokens in prefills])


def backlog_limit(max_step_tokens: int) -> int:
    return _MAX_BACKLOG_PASSES * max_step_tokens
