"""The order in which waiting requests are served, and which of them a full queue gives up."""

from bisect import insort
from collections.abc import Iterator
from math import inf

from cluster.routing.ticket import Ticket

# What a request costs beyond its prompt, in tokens, so that a flood of tiny ones is not free.
_BASE_COST = 256


def _cost(ticket: Ticket) -> int:
    return ticket.request.length + _BASE_COST


class FairQueue:
    """Weighted fair queueing: clients share prompt tokens equally, and a client's short prompts go first.

    A ticket's turn is fixed when it arrives, and the queue's own time moves on with each one served. So
    everyone reaches the front.
    """

    def __init__(self) -> None:
        self._line: list[Ticket] = []
        self._by_client: dict[str, list[Ticket]] = {}
        self._served = 0.0
        self.sheddable = 0

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[Ticket]:
        """Over a copy, so that tickets may be removed meanwhile."""
        return iter(self._line.copy())

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._by_client.get(ticket.client, ())

    def add(self, ticket: Ticket) -> None:
        own = self._by_client.setdefault(ticket.client, [])
        if ticket.turn is None:
            cost = _cost(ticket)
            ticket.turn = self._served + cost + sum(min(_cost(each), cost) for each in own)
            if ticket.request.output:
                ticket.turn = -inf  # a reader is waiting in mid-sentence
        own.append(ticket)
        insort(self._line, ticket, key=lambda each: each.turn or 0.0)
        self.sheddable += not ticket.promised

    def remove(self, ticket: Ticket, served: bool = False) -> None:
        if served:
            self._served += _cost(ticket) / len(self._by_client)
        self._line.remove(ticket)
        self._by_client[ticket.client].remove(ticket)
        if not self._by_client[ticket.client]:
            del self._by_client[ticket.client]
        self.sheddable -= not ticket.promised

    def shed(self) -> Ticket:
        """Remove the newest ticket of the client that has the most."""
        _, _, victim = max(
            (
                (len(own), ticket.arrived_s, ticket)
                for own in self._by_client.values()
                for ticket in own
                if not ticket.promised
            ),
            key=lambda entry: entry[:2],
        )
        self.remove(victim)
        return victim
