"""What the engine reports. Replies, metrics and traces are all made from these."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids and their logprobs, best first."""


@dataclass(frozen=True, slots=True)
class Update:
    """One request's news from one step."""

    request_id: str
    tokens: list[Token]
    cached_tokens: int = 0
    finish: FinishReason | None = None
    error: str | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.error is not None


@dataclass(frozen=True, slots=True)
class Transfer:
    """One tile's trip over the link, timed on the device."""

    tile: str
    nbytes: int
    start_s: float
    """Unix time."""
    duration_s: float
    wait_s: float
    """How long compute stood still for it."""


@dataclass(slots=True)
class Totals:
    """Counts since the engine loaded, warm-up aside."""

    passes: int = 0
    streamed_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class Stats:
    running: int
    waiting: int
    kv_usage: float
    totals: Totals


@dataclass(frozen=True, slots=True)
class StepReport:
    updates: list[Update]
    token_count: int
    start_s: float
    """Unix time."""
    duration_s: float
    transfers: list[Transfer]
    """Empty unless the step was asked to time them."""
