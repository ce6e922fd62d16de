"""The order in which waiting requests are served, and which of them a full queue gives up."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from cluster.routing.ticket import Ticket

# What a request costs beyond its prompt, in tokens, so that a flood of tiny ones is not free.
_BASE_COST = 256
# The first part of a turn. A resumed reply has a reader waiting in mid-sentence.
_RESUMED, _NEGLECTED, _ORDINARY = range(3)


def _cost(ticket: Ticket) -> int:
    return ticket.request.length + _BASE_COST


def _turn(ticket: Ticket) -> tuple[int, float]:
    assert ticket.turn is not None
    return ticket.turn


@dataclass(slots=True)
class _Client:
    unserved_since_s: float
    tickets: list[Ticket] = field(default_factory=list)


class FairQueue:
    """Weighted fair queueing: clients share prompt tokens equally, and a client's short prompts go first.

    A ticket's turn is fixed when it arrives, and the queue's own time moves on with each one served. So
    everyone reaches the front.
    """

    def __init__(self) -> None:
        self._line: list[Ticket] = []
        self._clients: dict[str, _Client] = {}
        self._served = 0.0
        self._now_s = 0.0
        self.sheddable = 0

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[Ticket]:
        """Over a copy, so that tickets may be removed meanwhile."""
        return iter(self._line.copy())

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket.client in self._clients and ticket in self._clients[ticket.client].tickets

    def add(self, ticket: Ticket) -> None:
        own = self._clients.setdefault(ticket.client, _Client(max(self._now_s, ticket.arrived_s))).tickets
        if ticket.turn is None:
            cost = _cost(ticket)
            share = self._served + cost + sum(min(_cost(each), cost) for each in own)
            ticket.turn = (_RESUMED, ticket.arrived_s) if ticket.request.output else (_ORDINARY, share)
        own.append(ticket)
        insort(self._line, ticket, key=_turn)
        self.sheddable += not ticket.promised

    def remove(self, ticket: Ticket, served: bool = False) -> None:
        client = self._clients[ticket.client]
        if served:
            self._served += _cost(ticket) / len(self._clients)
            client.unserved_since_s = self._now_s
        self._line.remove(ticket)
        client.tickets.remove(ticket)
        if not client.tickets:
            del self._clients[ticket.client]
        self.sheddable -= not ticket.promised

    def age(self, now_s: float, longest_s: float) -> None:
        """Among many clients, a long prompt's turn could come too late. So one left unserved moves up."""
        self._now_s = now_s
        for client in self._clients.values():
            if now_s - client.unserved_since_s > longest_s:
                first = min(client.tickets, key=_turn)
                if _turn(first)[0] == _ORDINARY:
                    self._line.remove(first)
                    first.turn = (_NEGLECTED, client.unserved_since_s)
                    insort(self._line, first, key=_turn)

    def shed(self) -> Ticket:
        """Remove the newest ticket of the client that has the most."""
        victim = max(
            (ticket for ticket in self._line if not ticket.promised),
            key=lambda ticket: (len(self._clients[ticket.client].tickets), ticket.arrived_s),
        )
        self.remove(victim)
        return victim
