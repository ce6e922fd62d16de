"""What a scheduler knows of its plan: the sizes that it must keep to, and what its choices cost."""

from bisect import bisect_left
from dataclasses import dataclass

from engine.core.plan import blocks_for

GROWTH_TOKENS = 64
"""Admission leaves each sequence room for this many more tokens. Preemption covers growth beyond it."""
FREE_STRETCH = 1.1
"""Tokens that make a pass no more than this much longer ride free, whatever the target."""


def wanted_blocks(length: int, max_length: int) -> int:
    """For a sequence's tokens and some growth. A reply's last token is never fed back, so needs no KV."""
    return blocks_for(max(min(length + GROWTH_TOKENS, max_length - 1), length))


@dataclass(frozen=True, slots=True)
class PassCosts:
    """A pass's time by its tokens, in straight lines between the sizes. It never falls."""

    sizes: tuple[int, ...]
    times_s: tuple[float, ...]

    def time_s(self, tokens: int) -> float:
        sizes, times_s = self.sizes, self.times_s
        index = min(bisect_left(sizes, tokens), len(sizes) - 1)
        if index == 0:
            return times_s[0]
        slope = (times_s[index] - times_s[index - 1]) / (sizes[index] - sizes[index - 1])
        return times_s[index] - slope * (sizes[index] - tokens)

    def tokens_within(self, target_s: float, decodes: int) -> int:
        """The largest pass that meets the target, or else the largest that is no slower than its decodes."""
        allowed_s = max(target_s, FREE_STRETCH * self.time_s(decodes))
        return bisect_left(range(1, self.sizes[-1] + 1), True, key=lambda n: self.time_s(n) > allowed_s)


@dataclass(frozen=True, slots=True)
class LevelCapacity:
    blocks: int
    lookahead_tokens: int
    """How far beyond its last token a sequence may store KV for drafts."""
    costs: PassCosts
    tokens_per_s: float
    """Predicted for one stream."""


@dataclass(frozen=True, slots=True)
class Capacity:
    levels: tuple[LevelCapacity, ...]
    burst_level: int
    host_blocks: int
    block_s: float
    """What one block takes of the link."""
    max_model_len: int
    step_tokens: int
    max_sequences: int
    state_blocks: int = 0
