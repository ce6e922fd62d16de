"""Headrace's dispatcher, and the balancers that it is compared with."""

from collections.abc import Callable
from functools import partial
from itertools import count
from time import perf_counter

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.replica import CostModel, SimulatedReplica
from cluster.protocol import Abort, Offer, Report
from cluster.routing.dispatcher import Dispatcher
from cluster.routing.router import Placement
from cluster.routing.ticket import Ticket
from cluster.settings import ClusterSettings
from engine.core.errors import GenerationError
from engine.core.events import RequestOutput
from engine.core.hashing import prefix_hashes, root_hash
from engine.core.request import Request

Listener = Callable[[RequestOutput], None]


class Policy:
    """Sends each request straight to a replica, in whose scheduler it waits if it must."""

    def __init__(self, model: CostModel, replicas: int, clock: Clock, listener: Listener) -> None:
        self._clock, self._listener = clock, listener
        self._model = model.plan.spec.name
        self._in_flight = [0] * replicas
        self._turns = count()
        self.replicas = [SimulatedReplica(model, clock, partial(self._hear, n)) for n in range(replicas)]

    def submit(self, request: Request, client: str) -> None:
        index = self._choose(request, next(self._turns))
        self._in_flight[index] += 1
        self.replicas[index].call_between_steps(partial(self.replicas[index].engine.add, request))

    def _choose(self, request: Request, turn: int) -> int:
        raise NotImplementedError

    def _hashes(self, request: Request) -> list[bytes]:
        return prefix_hashes(root_hash(self._model, request.cache_salt), request.prompt)

    def _load(self, index: int, turn: int) -> tuple[int, int]:
        return self._in_flight[index], (index - turn) % len(self.replicas)

    def _hear(self, index: int, report: Report) -> None:
        for update in report.outputs:
            self._in_flight[index] -= update.is_last
            self._listener(update)


class RoundRobin(Policy):
    def _choose(self, request: Request, turn: int) -> int:
        return turn % len(self.replicas)


class LeastLoaded(Policy):
    """The fewest requests in flight."""

    def _choose(self, request: Request, turn: int) -> int:
        return min(range(len(self.replicas)), key=lambda index: self._load(index, turn))


class PrefixOnly(Policy):
    """The longest cached prefix, read from the caches themselves; among equals, the least loaded."""

    def _choose(self, request: Request, turn: int) -> int:
        hashes = self._hashes(request)
        hits = [len(replica.engine.scheduler.pool.match(hashes)) for replica in self.replicas]
        return min(range(len(hits)), key=lambda index: (-hits[index], self._load(index, turn)))


class Headrace(Policy):
    def __init__(self, model: CostModel, replicas: int, clock: Clock, listener: Listener) -> None:
        self.settings = ClusterSettings()
        self.dispatcher = Dispatcher(self.settings)
        self.routing_s: list[float] = []
        """Real time, for each request, from its tokens to its offer or its place in the queue."""
        self._tickets: dict[str, Ticket] = {}
        super().__init__(model, replicas, clock, listener)
        self._tick()

    def submit(self, request: Request, client: str) -> None:
        began_s, now_s = perf_counter(), self._clock.now_s
        hashes = self._hashes(request)
        ticket = Ticket(request, hashes, client, now_s, now_s + self.settings.queue_timeout)
        self._tickets[request.id] = ticket
        self.dispatcher.submit(ticket)
        self._pump()
        self.routing_s.append(perf_counter() - began_s)

    def _hear(self, index: int, report: Report) -> None:
        self.dispatcher.observe(str(index), report, self._clock.now_s)
        for update in report.outputs:
            if update.is_last and update.request_id in self._tickets:
                self.dispatcher.withdraw(self._tickets.pop(update.request_id))
            self._listener(update)
        self._pump()

    def _pump(self) -> None:
        placements, shed = self.dispatcher.pump(self._clock.now_s)
        for each in placements:
            self._offer(each)
        for ticket, _ in shed:
            self._reject(ticket)

    def _offer(self, placement: Placement) -> None:
        offer = Offer(placement.ticket.request, should_reserve=placement.reason == "reserved")
        self.replicas[int(placement.replica)].send(offer)

    def _tick(self) -> None:
        for ticket, _ in self.dispatcher.expire(self._clock.now_s):
            self._reject(ticket)
        self._clock.call_later(0.1, self._tick)

    def _reject(self, ticket: Ticket) -> None:
        if ticket.replica is not None:
            self.replicas[int(ticket.replica)].send(Abort(ticket.id))
        self.dispatcher.withdraw(self._tickets.pop(ticket.id))
        self._clock.call_later(
            0, partial(self._listener, RequestOutput(ticket.id, [], error=GenerationError("rejected")))
        )


BASELINES: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "prefix-only": PrefixOnly,
}
