"""Admission at an ingress: a request goes to a replica with room, or waits its turn, or is rejected."""

from collections import defaultdict
from math import ceil, inf

from cluster.errors import Overloaded, Rejected, Unavailable
from cluster.protocol import Report
from cluster.routing.fair_queue import FairQueue
from cluster.routing.router import Placement, Router
from cluster.routing.ticket import Ticket
from cluster.settings import ClusterSettings

# How many tickets that do not fit are stepped over, in search of one that does.
_LOOKAHEAD = 16
# As shares of the queue's timeout: how long a client may go unserved before it moves to the front, and how
# long the front may be stepped over before room is reserved for it.
_NEGLECT, _PATIENCE = 1 / 4, 1 / 8
_LONGEST_RETRY_S = 60
_LACKS = {
    "kv": "free KV",
    "backlog": "room in its prefill backlog",
    "sequences": "a place in its batch",
    "context": "a context that is long enough",
    None: "room",
}


class Dispatcher:
    """After any change, call `pump`. Call `expire` a few times a second."""

    def __init__(self, settings: ClusterSettings) -> None:
        self.router = Router()
        self.queue = FairQueue()
        self.blocked_s: defaultdict[str, float] = defaultdict(float)
        """How long the front of the queue has waited, by what it lacked."""
        self._settings = settings
        self._reserved: set[Ticket] = set()
        self._checked_s: float | None = None
        self._deserted_s = 0.0

    @property
    def is_staffed(self) -> bool:
        """Whether any replica is running that could finish a reply."""
        return any(not view.info.prefill_only for view in self.router.views.values())

    def submit(self, ticket: Ticket) -> None:
        self.queue.add(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        """The request has ended, for whatever reason."""
        if ticket in self.queue:
            self.queue.remove(ticket)
        self._reserved.discard(ticket)
        self.router.release(ticket)

    def observe(self, replica: str, report: Report, now_s: float) -> None:
        for ticket in self.router.observe(replica, report, now_s):
            self.queue.add(ticket)
        if report.admissions:
            self._reserved = {ticket for ticket in self._reserved if ticket.id not in report.admissions}

    def pump(self, now_s: float) -> tuple[list[Placement], list[tuple[Ticket, Rejected]]]:
        """The offers to make, and the tickets that the queue has no room for."""
        placements: list[Placement] = []
        blocked = 0
        for ticket in self.queue:
            placement = self.router.place(ticket, now_s)
            if placement is None and not blocked and self._has_lost_patience(ticket, now_s):
                placement = self.router.reserve(ticket, now_s)
                self._reserved.update([ticket] if placement else [])
            if placement is None:
                if (blocked := blocked + 1) == _LOOKAHEAD:
                    break
                continue
            self.queue.remove(ticket, served=True)
            placements.append(placement)

        shed = [self.queue.shed() for _ in range(self.queue.sheddable - self._settings.max_queue)]
        return placements, [(each, self._rejection(each, "and the queue is full", now_s)) for each in shed]

    def expire(self, now_s: float) -> list[tuple[Ticket, Rejected]]:
        """The tickets that have waited too long. The caller withdraws them."""
        elapsed_s, self._checked_s = now_s - (self._checked_s or now_s), now_s
        waiting = [*self._reserved, *self.queue]
        if waiting and waiting[0].blocked_by and self.is_staffed:
            self.blocked_s[waiting[0].blocked_by] += elapsed_s
        self._deserted_s = 0 if self.is_staffed or not waiting else self._deserted_s + elapsed_s
        timeout_s = self._settings.queue_timeout
        self.queue.age(now_s, _NEGLECT * timeout_s)
        return [
            (ticket, self._rejection(ticket, f"after {timeout_s:g} s in the queue", now_s))
            for ticket in waiting
            if now_s > ticket.deadline_s or (ticket.deadline_s == inf and self._deserted_s > timeout_s)
        ]

    def _has_lost_patience(self, ticket: Ticket, now_s: float) -> bool:
        if ticket.first_since_s is None:
            ticket.first_since_s = now_s
        waited_s = now_s - ticket.first_since_s
        return bool(ticket.request.output) or waited_s > _PATIENCE * self._settings.queue_timeout

    def _rejection(self, ticket: Ticket, circumstance: str, now_s: float) -> Rejected:
        # The oldest ticket's wait is how long the queue now takes to pass through.
        oldest_s = min((each.arrived_s for each in self.queue if not each.promised), default=now_s)
        retry_after_s = min(max(ceil(now_s - oldest_s), 1), _LONGEST_RETRY_S)
        if not self.is_staffed:
            return Unavailable(f"no replica is running, {circumstance}", retry_after_s)
        lack = ticket.blocked_by or next((each.blocked_by for each in self.queue), None)
        return Overloaded(f"no replica has {_LACKS[lack]} for this request, {circumstance}", retry_after_s)
