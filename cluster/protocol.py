"""What an ingress and a replica say to each other.

An ingress keeps one feed open to each replica. It sends commands, in order, and all that it learns of the
replica comes back as reports on that feed. When a feed closes, its requests are aborted.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol

from engine.core.events import Drafting, PassTimes, Stats, Update, note_cache_change
from engine.core.hardware import Hardware
from engine.core.request import Limits, Request
from engine.planning.meter import PassCosts
from engine.scheduling.admission import Refusal


@dataclass(frozen=True, slots=True)
class Offer:
    """Answered by a verdict."""

    request: Request
    hold: bool = False
    """If it cannot start now, keep it and refuse everyone else until it can."""
    traced: bool = False


@dataclass(frozen=True, slots=True)
class Abort:
    request_id: str


@dataclass(frozen=True, slots=True)
class Queued:
    """This replica's share of the requests that wait at the ingress, for the autoscaler."""

    requests: float


Command = Offer | Abort | Queued


@dataclass(frozen=True, slots=True)
class Card:
    """What never changes about a replica."""

    model: str
    limits: Limits
    hardware: Hardware
    kv_blocks: int
    step_tokens: int
    max_sequences: int
    weight_bytes: int
    """What a pass multiplies by, wherever it lives."""


@dataclass(slots=True)
class Clocks:
    """Where a replica's time has gone. The first five add up to its life."""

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


@dataclass(frozen=True, slots=True)
class Load:
    stats: Stats
    holding: bool
    chunk_tokens: int
    """The size that passes are kept to at present."""
    costs: PassCosts
    clocks: Clocks


@dataclass(frozen=True, slots=True)
class Pass:
    """One pass, for the traces of the requests in it."""

    times: PassTimes
    token_count: int
    prefills: dict[str, range]
    decodes: dict[str, int]
    """How many tokens each other request got."""
    drafting: Drafting | None


@dataclass(slots=True)
class Report:
    """All that happened since the last one. The load already counts every request that it admits."""

    load: Load
    verdicts: dict[str, Refusal | None] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    cache_changes: dict[bytes, bool] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    card: Card | None = None
    """On a feed's first report, whose cache changes are the whole cache."""

    def note_cache_changes(self, later: dict[bytes, bool]) -> None:
        for digest, cached in later.items():
            note_cache_change(self.cache_changes, digest, cached)


class Peer(Protocol):
    """A replica as an ingress reaches it. Both calls raise GenerationError if it has failed."""

    def reports(self, feed_id: str) -> AsyncGenerator[Report, None]: ...

    async def send(self, feed_id: str, commands: list[Command]) -> None: ...
