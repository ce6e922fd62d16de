"""A request's place in line."""

from dataclasses import dataclass, field

from engine.core.request import Request
from engine.scheduling.admission import Refusal


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    hashes: list[bytes]
    client: str
    arrived_s: float
    deadline_s: float
    promised: bool = False
    """Its client has been told that it will be served, so a full queue does not shed it."""
    lender: str | None = None
    """The prefill replica that computed its prompt, and holds the blocks for it."""

    turn: tuple[int, float] | None = None
    """Its rank in the fair queue, which it keeps if a replica refuses it."""
    replica: str | None = None
    blocked_by: Refusal | None = None
    first_since_s: float | None = None
    """When it first stood at the front and did not fit."""
    seen_version: int = -1
    """No replica had room at this version of the router's knowledge."""
    refused_at: dict[str, int] = field(default_factory=dict)
    """For each replica that refused it, `ReplicaState.eased` at the time."""

    @property
    def id(self) -> str:
        return self.request.id
