"""What the scheduler hands the runner, and what comes back."""

from dataclasses import dataclass

from engine.core.events import PassTimes, Token
from engine.core.request import Request


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one token."""

    request: Request
    start: int
    tokens: list[int]
    blocks: list[int]
    output: list[int]
    """The committed reply so far, from which penalties are derived."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the sequence's end, so that a new token follows it."""
        return self.end == len(self.request.prompt) + len(self.output)

    @property
    def is_decode(self) -> bool:
        return len(self.tokens) == 1 and bool(self.output) and self.samples


@dataclass(slots=True)
class Step:
    chunks: list[Chunk]
    """Chunks of one token come first, since attention treats them apart."""

    @property
    def token_count(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


@dataclass(slots=True)
class StepResult:
    tokens: list[list[Token] | None]
    """For each chunk its new tokens: none inside a prompt, and None if its logits were not finite."""
    streamed_bytes: int
    times: PassTimes
