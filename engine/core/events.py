"""What the engine reports. Replies, metrics and traces are all made from these."""

from dataclasses import dataclass
from typing import Literal

from engine.core.errors import HeadraceError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids and their logprobs, best first."""


Scores = dict[int, Token]
"""Tokens of a prompt with their logprobs, by position. After a preemption or a failover, some come again."""


@dataclass(frozen=True, slots=True)
class Update:
    """One request's news from one step."""

    request_id: str
    tokens: list[Token]
    cached_tokens: int = 0
    finish: FinishReason | None = None
    error: HeadraceError | None = None
    scores: Scores | None = None

    def followed_by(self, later: "Update") -> "Update":
        tokens, scores = self.tokens + later.tokens, (self.scores or {}) | (later.scores or {})
        return Update(self.request_id, tokens, later.cached_tokens, later.finish, later.error, scores or None)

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
    used_s: float
    """When compute began to multiply by it, in Unix time."""
    compute_s: float
    """How long compute then ran, until it needed the next streamed tile."""


@dataclass(slots=True)
class Totals:
    """Counts since the engine loaded, warm-up aside."""

    passes: int = 0
    streamed_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_steps: int = 0
    drafts: int = 0
    """Runs of drafted tokens that a pass verified."""
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Stats:
    running: int
    waiting: int
    kv_usage: float
    spare_blocks: int
    """What admission can still give, after the room that it leaves the running to grow."""
    prefills: tuple[int, ...]
    """For each running sequence that is not yet decoding, the tokens that it has left to compute."""
    totals: Totals


@dataclass(frozen=True, slots=True)
class PassTimes:
    """From the moment that the idle device got a pass, until it had finished."""

    start_s: float
    """Unix time."""
    duration_s: float
    transfers: list[Transfer]

    @property
    def stall_s(self) -> float:
        return sum(transfer.wait_s for transfer in self.transfers)

    @property
    def streamed_bytes(self) -> int:
        return sum(transfer.nbytes for transfer in self.transfers)


@dataclass(frozen=True, slots=True)
class Drafting:
    """The drafts of one pass."""

    start_s: float
    """Unix time."""
    duration_s: float
    """Before the pass."""
    steps: int
    steps_ahead: int
    """Further steps, which ran during the pass."""
    verified: dict[str, int]
    """How many drafted tokens the pass took, for each request that had any."""

    @property
    def verified_tokens(self) -> int:
        return sum(self.verified.values())


def note_cache_change(unseen: dict[bytes, bool], digest: bytes, cached: bool) -> None:
    """Add a change to those that nobody has seen yet. One that undoes another cancels it."""
    if unseen.pop(digest, None) is None:
        unseen[digest] = cached


@dataclass(frozen=True, slots=True)
class StepReport:
    updates: list[Update]
    token_count: int
    """With drafted tokens."""
    prefills: dict[str, range]
    """The positions computed for each request whose chunk was not a decode."""
    cache_changes: dict[bytes, bool]
    """Hashes that entered the prefix cache (True) or left it (False) since the last report."""
    times: PassTimes
    drafting: Drafting | None
