"""What the scheduler hands the runner, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.core.events import CopyKind, DraftStats, PassTimes, Scores, Token
from engine.core.request import Request
from engine.grammar.matcher import GrammarMatcher


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one token."""

    request: Request
    start: int
    tokens: list[int]
    blocks: list[int]
    output: list[int]
    """The committed reply so far, from which penalties are derived."""
    guide: GrammarMatcher | None = None
    room: int = 0
    """For a decode: how many more tokens its blocks could take, should drafts be accepted."""
    guessed: Sequence[int] = ()
    """Drafted tokens that are assumed to follow the reply, up to and including this chunk's."""
    state: Sequence[int] = ()
    """The blocks of its recurrent state, if the model has one."""
    boundary: int = 0
    """Where the pass leaves that state."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the sequence's end, so that a new token follows it."""
        return self.end == len(self.request.prompt) + len(self.output) + len(self.guessed)

    @property
    def scores(self) -> bool:
        """Whether the logprobs of `predicted` are wanted."""
        return self.request.scores and not self.output and self.start + 1 < len(self.request.prompt)

    @property
    def predicted(self) -> list[int]:
        """The prompt's tokens that follow its own."""
        return self.request.prompt[self.start + 1 : self.end + 1]

    @property
    def is_decode(self) -> bool:
        return len(self.tokens) == 1 and bool(self.output) and self.samples


class Copy(NamedTuple):
    """Of one block. Its kind says which tier each number belongs to."""

    kind: CopyKind
    source: int
    target: int
    request_id: str | None = None


class Resize(NamedTuple):
    level: int


@dataclass(slots=True)
class Step:
    chunks: list[Chunk]
    """Chunks of one token come first, since attention treats them apart. With none, there is no pass."""
    target_s: float | None = None
    """The time beyond which drafting must not stretch the step."""
    moves: list[Copy | Resize] = field(default_factory=list)
    """Made in order, before the pass. Those that save ahead come last, and may run until the next step."""
    token_count: int = field(init=False)
    decodes: int = field(init=False)

    def __post_init__(self) -> None:
        self.token_count = sum(len(chunk.tokens) for chunk in self.chunks)
        self.decodes = sum(chunk.is_decode for chunk in self.chunks)


@dataclass(slots=True)
class StepResult:
    tokens: list[list[Token] | None]
    """For each chunk its new tokens: none inside a prompt or if its mask was late, and None if its
    logits were not finite.

    The KV of all but the last has been stored.
    """
    times: PassTimes
    drafting: DraftStats | None = None
    scores: dict[str, Scores | None] = field(default_factory=dict)
    """For each request that scores, the prompt's tokens that its chunk predicts. None is as above."""
