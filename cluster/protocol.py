"""What an ingress and a replica say to each other.

An ingress keeps one feed open to each replica. It sends commands, in order, and all that it learns of the
replica comes back as reports on that feed. When a feed closes, its requests are aborted and its leases end.

KV travels between replicas at an ingress's bidding. It takes a lease at each end, has parcels read from one
written to the other, and settles both.
"""

from collections.abc import AsyncGenerator, Awaitable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine.core.capacity import PassCosts
from engine.core.events import (
    CacheChanges,
    DraftStats,
    Move,
    MoveKind,
    PassTimes,
    RequestOutput,
    SchedulerStats,
)
from engine.core.hardware import Hardware
from engine.core.request import Limits, Request
from engine.scheduling.admission import Refusal
from engine.scheduling.pinned_blocks import KVPayload


@dataclass(frozen=True, slots=True)
class Lease:
    """Asks to read these blocks or, if `incoming`, to write them. Answered by a grant."""

    id: str
    hashes: Sequence[bytes]
    incoming: bool = False


@dataclass(frozen=True, slots=True)
class Settle:
    lease_id: str


@dataclass(frozen=True, slots=True)
class Offer:
    """Answered by a verdict."""

    request: Request
    hold: bool = False
    """If it cannot start now, keep it and refuse everyone else until it can."""
    traced: bool = False
    then: Lease | None = None
    """To be taken the moment that the request ends."""


@dataclass(frozen=True, slots=True)
class Abort:
    request_id: str


@dataclass(frozen=True, slots=True)
class Queued:
    """This replica's share of the requests that wait at the ingress, for the autoscaler."""

    requests: float


Order = Offer | Abort | Lease | Settle
"""What the engine's thread carries out."""
Command = Order | Queued


@dataclass(frozen=True, slots=True)
class ReplicaInfo:
    """What never changes about a replica."""

    model: str
    model_digest: str
    """Differs if any byte of the weights does, or the config's arithmetic."""
    limits: Limits
    hardware: Hardware
    prefill_only: bool
    kv_fingerprint: str
    block_bytes: int
    level_blocks: tuple[int, ...]
    """The size of the pool at each level."""
    burst_blocks: int
    host_blocks: int
    step_tokens: int
    max_sequences: int
    weight_bytes: int
    """What a pass multiplies by, wherever it lives."""
    state_blocks: int
    """What each sequence takes from the pool beside its KV."""


@dataclass(slots=True)
class Clocks:
    """Where a replica's time has gone. The first five and its moves add up to its life."""

    link_bound_s: float = 0
    compute_bound_s: float = 0
    vram_bound_s: float = 0
    host_s: float = 0
    """Between passes, with work waiting."""
    idle_s: float = 0
    stall_s: float = 0
    link_busy_s: float = 0
    drafting_s: float = 0
    """Before passes. It also counts as bound by VRAM."""


class Moved(NamedTuple):
    times: int = 0
    nbytes: int = 0
    duration_s: float = 0


@dataclass(frozen=True, slots=True)
class Load:
    stats: SchedulerStats
    holding: bool
    held_host_blocks: int
    """Those of the host tier that cannot be evicted: swapped out, about to be restored, or leased."""
    chunk_tokens: int
    """The size that passes are kept to at present."""
    costs: PassCosts
    clocks: Clocks
    moved: dict[MoveKind, Moved]


@dataclass(frozen=True, slots=True)
class Pass:
    """One pass, for the traces of the requests in it."""

    times: PassTimes
    token_count: int
    prefills: dict[str, range]
    decodes: dict[str, int]
    """How many tokens each other request got."""
    drafting: DraftStats | None
    moves: list[Move]

    @property
    def request_ids(self) -> set[str]:
        return {*self.prefills, *self.decodes, *(move.request_id for move in self.moves if move.request_id)}


@dataclass(slots=True)
class Report:
    """All that happened since the last one. The load already counts every request that it admits."""

    load: Load
    verdicts: dict[str, Refusal | None] = field(default_factory=dict)
    updates: list[RequestOutput] = field(default_factory=list)
    cache_changes: CacheChanges = field(default_factory=CacheChanges)
    grants: dict[str, range] = field(default_factory=dict)
    """Which of each lease's hashes it covers."""
    passes: list[Pass] = field(default_factory=list)
    card: ReplicaInfo | None = None
    """On a feed's first report, whose cache changes are the whole cache."""


class ReplicaHandle(Protocol):
    """A replica as an ingress reaches it. Every call raises GenerationError if it has failed."""

    def reports(self, feed_id: str) -> AsyncGenerator[Report, None]: ...

    async def send(self, feed_id: str, commands: list[Command]) -> None: ...

    def read(self, lease_id: str, hashes: Sequence[bytes]) -> Awaitable[KVPayload]: ...

    async def write(self, lease_id: str, parcel: Awaitable[KVPayload]) -> None:
        """`parcel` is another peer's `read`, whose bytes need not pass through the caller."""
