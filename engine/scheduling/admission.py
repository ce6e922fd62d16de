"""The rules of admission. A scheduler applies them, and a router uses them to foresee its answer."""

from collections.abc import Iterable
from typing import Literal

from engine.core.plan import blocks_for

Refusal = Literal["kv", "backlog", "sequences", "context"]
"""What a request lacks: KV blocks, room among the prompts, a place in the batch, or a long enough context."""

GROWTH_TOKENS = 64
"""Admission leaves each sequence room for this many more tokens. Preemption covers growth beyond it."""

# One pass runs, one is ready, and one covers the time that the router takes to send more.
_BACKLOG_PASSES = 3


def wanted_blocks(length: int, max_length: int) -> int:
    """For a sequence's tokens and some growth. A reply's last token is never fed back, so needs no KV."""
    return blocks_for(max(min(length + GROWTH_TOKENS, max_length - 1), length))


def backlog_tokens(prefills: Iterable[int], uncached: int, step_tokens: int) -> int:
    """The prompt tokens that a newcomer must reckon with. A short one overtakes most of a long one."""
    most = max(uncached, step_tokens)
    return sum([pending if pending < most else most for pending in prefills])


def backlog_limit(step_tokens: int) -> int:
    return _BACKLOG_PASSES * step_tokens
