"""Generates the token counts of synthetic conversations.

The load test fills them with text, and the cluster simulation with token ids.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from math import ceil
from random import Random

_NUM_TURNS = 4
"""The turns in a multi-turn conversation."""
_LONG_PROMPT_SHARE = 0.1
"""The share of mixed-length prompts that are long."""


class Pattern(StrEnum):
    """The values of `--workload`."""

    SHARED_PREFIX = "shared-prefix"
    MULTI_TURN = "multi-turn"
    MIXED_LENGTH = "mixed-length"


@dataclass(frozen=True, slots=True)
class Turn:
    """One request of a conversation."""

    new_tokens: int
    """The length of the user's message."""
    output_tokens: int


@dataclass(frozen=True, slots=True)
class Conversation:
    """A turn's prompt is the prefix, the earlier turns with their responses, and its new tokens."""

    turns: list[Turn]
    prefix: int = 0
    """Which shared prefix it starts with. Equal numbers stand for equal text."""
    prefix_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Traffic:
    """A distribution of conversations. Its fields appear in the JSON of `bench --url`."""

    pattern: Pattern
    prompt_tokens: int
    """The approximate length of the longest prompt."""
    output_tokens: int
    """The mean length of a response."""
    prefixes: int
    """How many different shared prefixes there are."""
    skew: float = 0
    """The Zipf exponent: the nth prefix is chosen in proportion to 1 / n ** skew."""

    def conversations(self, random: Random) -> Iterator[Conversation]:
        """Yields random conversations without end."""
        prefix_weights = [1 / rank**self.skew for rank in range(1, self.prefixes + 1)]
        while True:
            match self.pattern:
                case Pattern.SHARED_PREFIX:
                    yield self._sample_shared_prefix(random, prefix_weights)
                case Pattern.MULTI_TURN:
                    yield self._sample_multi_turn(random)
                case Pattern.MIXED_LENGTH:
                    yield self._sample_mixed_length(random)

    def _sample_shared_prefix(self, random: Random, prefix_weights: list[float]) -> Conversation:
        """Returns a long shared system prompt with a short question."""
        (prefix,) = random.choices(range(self.prefixes), prefix_weights)
        question = self._sample_turn(random, self.prompt_tokens // 64, self.prompt_tokens // 16)
        return Conversation([question], prefix=prefix, prefix_tokens=self.prompt_tokens * 15 // 16)

    def _sample_multi_turn(self, random: Random) -> Conversation:
        """Returns a long first turn with short follow-ups."""
        follow_ups = [
            self._sample_turn(random, self.prompt_tokens // 32, self.prompt_tokens // 8)
            for _ in range(_NUM_TURNS - 1)
        ]
        first_turn = self._sample_turn(random, self.prompt_tokens // 4, self.prompt_tokens // 2)
        return Conversation([first_turn, *follow_ups])

    def _sample_mixed_length(self, random: Random) -> Conversation:
        """Returns a single turn, which is usually short."""
        if random.random() < _LONG_PROMPT_SHARE:
            turn = self._sample_turn(random, self.prompt_tokens // 2, self.prompt_tokens)
        else:
            max_tokens = self.prompt_tokens // 8
            turn = self._sample_turn(random, min(8, max_tokens), max_tokens)
        return Conversation([turn])

    def _sample_turn(self, random: Random, min_new_tokens: int, max_new_tokens: int) -> Turn:
        output_tokens = random.randint(ceil(self.output_tokens / 2), self.output_tokens * 3 // 2)
        new_tokens = random.randint(max(min_new_tokens, 1), max(max_new_tokens, 1))
        return Turn(new_tokens=new_tokens, output_tokens=output_tokens)
