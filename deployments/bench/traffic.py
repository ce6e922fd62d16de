"""The shapes of traffic, in tokens. A load test turns them into text, and the simulation into ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from random import Random

_TURNS = 4
_LONG_SHARE = 0.1


class Pattern(StrEnum):
    SHARED_PREFIX = "shared-prefix"
    MULTI_TURN = "multi-turn"
    MIXED_LENGTH = "mixed-length"


@dataclass(frozen=True, slots=True)
class Turn:
    new_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class Conversation:
    """Each turn's prompt is the prefix, all earlier turns with their replies, and its own new tokens."""

    prefix: int
    prefix_tokens: int
    turns: list[Turn]


@dataclass(frozen=True, slots=True)
class Traffic:
    pattern: Pattern
    prompt_tokens: int
    """About the longest prompt."""
    output_tokens: int
    """The mean reply."""
    prefixes: int
    skew: float = 0
    """The nth prefix is chosen in proportion to 1 / n ** skew."""

    def conversations(self, random: Random) -> Iterator[Conversation]:
        longest, weights = self.prompt_tokens, [1 / n**self.skew for n in range(1, self.prefixes + 1)]

        def turn(min_tokens: int, max_tokens: int) -> Turn:
            output_tokens = random.randint(-(-self.output_tokens // 2), self.output_tokens * 3 // 2)
            return Turn(random.randint(max(min_tokens, 1), max(max_tokens, 1)), output_tokens)

        while True:
            match self.pattern:
                case Pattern.SHARED_PREFIX:
                    (prefix,) = random.choices(range(self.prefixes), weights)
                    yield Conversation(prefix, longest * 15 // 16, [turn(longest // 64, longest // 16)])
                case Pattern.MULTI_TURN:
                    later = [turn(longest // 32, longest // 8) for _ in range(_TURNS - 1)]
                    yield Conversation(0, 0, [turn(longest // 4, longest // 2), *later])
                case Pattern.MIXED_LENGTH:
                    is_long = random.random() < _LONG_SHARE
                    yield Conversation(
                        0, 0, [turn(longest // 2, longest) if is_long else turn(8, longest // 8)]
                    )
