"""Headrace's dispatcher, and the simple load balancers that it is compared with."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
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

OutputCallback = Callable[[RequestOutput], None]

_EXPIRY_INTERVAL_S = 0.1


class Policy(ABC):
    """Distributes requests over simulated replicas, and passes their outputs to `on_output`."""

    def __init__(
        self,
        cost_models: list[CostModel],
        clock: Clock,
        on_output: OutputCallback,
        max_itl_s: float | None = None,
    ) -> None:
        """Starts a replica for each cost model. Each replica reports at once."""
        self._clock = clock
        self._on_output = on_output
        self._model_name = cost_models[0].plan.spec.name
        self.replicas = [
            SimulatedReplica(cost_model, clock, partial(self._on_report, index), max_itl_s)
            for index, cost_model in enumerate(cost_models)
        ]

    @abstractmethod
    def submit(self, request: Request, client: str) -> None: ...

    @abstractmethod
    def _on_report(self, replica_index: int, report: Report) -> None: ...

    def _prefix_hashes(self, request: Request) -> list[bytes]:
        return prefix_hashes(root_hash(self._model_name, request.cache_salt), request.prompt)


class LoadBalancer(Policy):
    """Sends each request straight to a replica, where it waits in the scheduler if it must."""

    def __init__(self, cost_models: list[CostModel], clock: Clock, on_output: OutputCallback) -> None:
        self._num_in_flight = [0] * len(cost_models)
        self._num_submitted = 0
        super().__init__(cost_models, clock, on_output)

    def submit(self, request: Request, client: str) -> None:
        index = self._choose_replica(request)
        self._num_submitted += 1
        self._num_in_flight[index] += 1
        replica = self.replicas[index]
        replica.call_between_steps(partial(replica.engine.add, request))

    @abstractmethod
    def _choose_replica(self, request: Request) -> int: ...

    def _load_key(self, index: int) -> tuple[int, int]:
        """Sorts replicas by their requests in flight. Ties are broken in round-robin order."""
        turns_to_wait = (index - self._num_submitted) % len(self.replicas)
        return self._num_in_flight[index], turns_to_wait

    def _on_report(self, replica_index: int, report: Report) -> None:
        for output in report.outputs:
            if output.is_last:
                self._num_in_flight[replica_index] -= 1
            self._on_output(output)


class RoundRobin(LoadBalancer):
    def _choose_replica(self, request: Request) -> int:
        return self._num_submitted % len(self.replicas)


class LeastLoaded(LoadBalancer):
    """Chooses the replica with the fewest requests in flight."""

    def _choose_replica(self, request: Request) -> int:
        return min(range(len(self.replicas)), key=self._load_key)


class PrefixOnly(LoadBalancer):
    """Chooses the least loaded of the replicas with the longest cached prefix. It sees their real caches."""

    def _choose_replica(self, request: Request) -> int:
        hashes = self._prefix_hashes(request)
        hit_blocks = [len(replica.engine.scheduler.kv_cache.pool.match(hashes)) for replica in self.replicas]
        max_hit_blocks = max(hit_blocks)
        candidates = [index for index, num_blocks in enumerate(hit_blocks) if num_blocks == max_hit_blocks]
        return min(candidates, key=self._load_key)


class Headrace(Policy):
    """Drives the real dispatcher, as the gateway does. A replica's name is its index, as a string."""

    def __init__(
        self,
        cost_models: list[CostModel],
        clock: Clock,
        on_output: OutputCallback,
        max_itl_s: float | None = None,
    ) -> None:
        self.settings = ClusterSettings()
        self.dispatcher = Dispatcher(self.settings)
        self.routing_times_s: list[float] = []
        """The real time that each request took to be hashed, and then offered or queued."""
        self._tickets: dict[str, Ticket] = {}
        super().__init__(cost_models, clock, on_output, max_itl_s)
        self._expire_periodically()

    def submit(self, request: Request, client: str) -> None:
        real_start_s = perf_counter()
        now_s = self._clock.now_s
        ticket = Ticket(
            request=request,
            hashes=self._prefix_hashes(request),
            client=client,
            arrived_s=now_s,
            deadline_s=now_s + self.settings.queue_timeout,
        )
        self._enqueue(ticket)
        self.routing_times_s.append(perf_counter() - real_start_s)

    def _enqueue(self, ticket: Ticket) -> None:
        self._tickets[ticket.id] = ticket
        self.dispatcher.submit(ticket)
        self._dispatch()

    def _on_report(self, replica_index: int, report: Report) -> None:
        self.dispatcher.on_report(str(replica_index), report, self._clock.now_s)
        for output in report.outputs:
            if output.is_last and output.request_id in self._tickets:
                self.dispatcher.withdraw(self._tickets.pop(output.request_id))
            self._on_output(output)
        self._dispatch()

    def _dispatch(self) -> None:
        placements, rejections = self.dispatcher.dispatch(self._clock.now_s)
        for placement in placements:
            self._offer(placement)
        for ticket, _ in rejections:
            self._reject(ticket)

    def _offer(self, placement: Placement) -> None:
        offer = Offer(placement.ticket.request, should_reserve=placement.reason == "reserved")
        self._replica_named(placement.replica).send(offer)

    def _expire_periodically(self) -> None:
        for ticket, _ in self.dispatcher.expire(self._clock.now_s):
            self._reject(ticket)
        self._clock.call_later(_EXPIRY_INTERVAL_S, self._expire_periodically)

    def _reject(self, ticket: Ticket) -> None:
        if ticket.replica is not None:
            self._replica_named(ticket.replica).send(Abort(ticket.id))
        self.dispatcher.withdraw(self._tickets.pop(ticket.id))
        output = RequestOutput(ticket.id, tokens=[], error=GenerationError("rejected"))
        self._clock.call_later(0, partial(self._on_output, output))

    def _replica_named(self, name: str) -> SimulatedReplica:
        return self.replicas[int(name)]


PolicyFactory = Callable[[list[CostModel], Clock, OutputCallback], Policy]

BASELINES: dict[str, PolicyFactory] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "prefix-only": PrefixOnly,
}
