"""What the engine reports. Replies, metrics and traces are all made from these."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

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
class RequestOutput:
    """One request's news from one step."""

    request_id: str
    tokens: list[Token]
    cached_tokens: int = 0
    finish: FinishReason | None = None
    error: HeadraceError | None = None
    scores: Scores | None = None

    def followed_by(self, later: "RequestOutput") -> "RequestOutput":
        tokens, scores = self.tokens + later.tokens, (self.scores or {}) | (later.scores or {})
        return RequestOutput(
            self.request_id, tokens, later.cached_tokens, later.finish, later.error, scores or None
        )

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
    disk_wait_s: float | None = None
    """If it came from disk, how long the host waited for that."""


CopyKind = Literal["save", "save_ahead", "swap", "restore", "compact", "fork"]
"""KV blocks go to host RAM when they are evicted or lent, during a pass before they are evicted, or when
their sequence is preempted. They come back on a hit, and move within VRAM before the pool shrinks. A
recurrent state forks within VRAM, to a checkpoint or from one."""
MoveKind = CopyKind | Literal["grow", "shrink"]
MOVE_KINDS: tuple[MoveKind, ...] = (*get_args(CopyKind), "grow", "shrink")


@dataclass(frozen=True, slots=True)
class Move:
    """Memory that moved before a pass."""

    kind: MoveKind
    nbytes: int
    """Of KV or, when the pool grows or shrinks, of the weights that leave or return."""
    tokens: int
    """Of the KV copied, or of the pool afterwards."""
    start_s: float
    """Unix time."""
    duration_s: float
    """How long the pass waited for it."""
    request_id: str | None = None
    """None if it is on behalf of no one request."""


@dataclass(slots=True)
class Totals:
    """Counts since the engine loaded, warm-up aside."""

    passes: int = 0
    streamed_bytes: int = 0
    disk_bytes: int = 0
    """Those of the streamed that came from disk."""
    expert_hits: int = 0
    expert_misses: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    restored_tokens: int = 0
    """Those of the cached that came from host RAM."""
    generated_tokens: int = 0
    preemptions: int = 0
    swaps: int = 0
    """Those of the preemptions whose KV went to host RAM."""
    draft_steps: int = 0
    drafts: int = 0
    """Runs of drafted tokens that a pass verified."""
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    running: int
    waiting: int
    level: int
    held_blocks: int
    spare_blocks: int
    """What admission can still give, after the room that it leaves the running to grow."""
    reserve_blocks: int
    """What it would add to that for a request too long for the burst level."""
    host_blocks: int
    """How many hold KV."""
    prefills: tuple[int, ...]
    """For each running sequence that is not yet decoding, the tokens that it has left to compute."""
    totals: Totals


class ExpertUse(NamedTuple):
    """The experts that a pass looked up in VRAM."""

    hits: int = 0
    misses: int = 0
    missed_bytes: int = 0


@dataclass(frozen=True, slots=True)
class PassTimes:
    """From the moment that the idle device got a pass, until it had finished."""

    start_s: float
    """Unix time."""
    duration_s: float
    transfers: list[Transfer]
    experts: ExpertUse = field(default_factory=ExpertUse)

    @property
    def stall_s(self) -> float:
        return sum(transfer.wait_s + (transfer.disk_wait_s or 0) for transfer in self.transfers)

    @property
    def disk_bytes(self) -> int:
        return sum(transfer.nbytes for transfer in self.transfers if transfer.disk_wait_s is not None)

    @property
    def streamed_bytes(self) -> int:
        return sum(transfer.nbytes for transfer in self.transfers) + self.experts.missed_bytes


@dataclass(frozen=True, slots=True)
class DraftStats:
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
class CacheChanges:
    """Hashes that entered (True) or left (False) each tier of the prefix cache."""

    vram: dict[bytes, bool] = field(default_factory=dict)
    host: dict[bytes, bool] = field(default_factory=dict)

    def add(self, later: "CacheChanges") -> None:
        for unseen, changes in ((self.vram, later.vram), (self.host, later.host)):
            for digest, cached in changes.items():
                note_cache_change(unseen, digest, cached)


@dataclass(frozen=True, slots=True)
class StepReport:
    updates: list[RequestOutput]
    token_count: int
    """With drafted tokens."""
    prefills: dict[str, range]
    """The positions computed for each request whose chunk was not a decode."""
    times: PassTimes
    drafting: DraftStats | None
    moves: list[Move]

    @property
    def duration_s(self) -> float:
        drafting_s = self.drafting.duration_s if self.drafting else 0
        return sum(move.duration_s for move in self.moves) + drafting_s + self.times.duration_s
