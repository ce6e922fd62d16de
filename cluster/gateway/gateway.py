"""Takes each request from the queue to a replica and its tokens back, and moves it off one that is lost."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic

from opentelemetry.trace import Tracer

from cluster.errors import Overloaded, Rejected, Unavailable
from cluster.gateway.replica_set import ReplicaSet
from cluster.gateway.request_state import RequestContext, RequestState
from cluster.protocol import Abort, Offer, Report
from cluster.routing.dispatcher import Dispatcher
from cluster.routing.router import Placement
from cluster.routing.ticket import Ticket
from cluster.settings import ClusterSettings
from cluster.telemetry.request_metrics import RequestMetrics
from engine.core.errors import GenerationError
from engine.core.events import FinishReason, RequestOutput
from engine.core.hashing import prefix_hashes, root_hash
from engine.core.request import Request
from engine.scheduling.admission import Refusal

logger = logging.getLogger(__name__)

_TICK_S = 0.1
# A request that itself brings replicas down must not go on to all of them.
_MAX_RESUMES = 3
_MIN_BATCHES, _BATCH_RETRY_S = 4, 10


class Gateway:
    """Create and use it on one event loop."""

    def __init__(
        self, model: str, settings: ClusterSettings, metrics: RequestMetrics, tracer: Tracer
    ) -> None:
        self.dispatcher = Dispatcher(settings)
        self.views = self.dispatcher.router.views
        self.metrics = metrics
        router = self.dispatcher.router
        self.fleet = ReplicaSet(model, settings, router, metrics, tracer, self._observe, self._lose)
        self.flights: dict[str, RequestState] = {}
        """By their present ticket's id."""
        self._model, self._settings = model, settings
        self._batches = 0
        self._ticker = asyncio.create_task(self._tick())

    def submit(self, request: Request, caller: RequestContext) -> RequestState:
        """The flight's first update comes on admission, and may be empty. Always `land` it."""
        room = max(self.fleet.limits.max_model_len - len(request.prompt), 1)
        if (sampling := request.sampling).max_tokens is None or sampling.max_tokens > room:
            sampling = replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))
            request = replace(request, sampling=sampling)
        deadline_s = inf if caller.follows else monotonic() + self._settings.queue_timeout
        flight = RequestState(request, caller, self._ticket(request, caller, deadline_s, caller.follows))
        self._submit(flight)
        self._pump()
        return flight

    def resume_from(self, flight: RequestState, output: list[int]) -> None:
        """Go on from other tokens than those that the replica wrote."""
        if flight.ticket.id in self.flights and flight.caller.trace:
            flight.caller.trace.left()
        self._withdraw(flight)
        flight.replace_output(output)
        self._resume(flight, monotonic() + self._settings.queue_timeout)
        self._pump()

    def release(self, flight: RequestState, finish: FinishReason | None) -> None:
        """Free whatever the flight still holds. `finish` is how its reply ended, if it did."""
        self._withdraw(flight)
        self._settle(flight)
        self._pump()
        if finish is not None:
            self.metrics.finished(flight.replica, finish, monotonic() - flight.caller.arrived_s)
        if flight.caller.trace:
            flight.caller.trace.end()

    @contextmanager
    def queueing_batch(self) -> Iterator[None]:
        """Until all its prompts are admitted. The queue cannot shed those, so batches are bounded here."""
        if self._batches >= max(self._settings.max_queue, _MIN_BATCHES):
            self.metrics.rejected("overloaded")
            raise Overloaded(f"{self._batches} batches of prompts are already waiting", _BATCH_RETRY_S)
        self._batches += 1
        try:
            yield
        finally:
            self._batches -= 1

    def _ticket(self, request: Request, caller: RequestContext, deadline_s: float, promised: bool) -> Ticket:
        hashes = [] if request.scores else self._hashes(request, [*request.prompt, *request.output])
        return Ticket(request, hashes, caller.client, caller.arrived_s, deadline_s, promised)

    def _hashes(self, request: Request, tokens: list[int]) -> list[bytes]:
        return prefix_hashes(root_hash(self._model, request.cache_salt), tokens)

    def _submit(self, flight: RequestState) -> None:
        self.flights[flight.ticket.id] = flight
        self.dispatcher.submit(flight.ticket)
        if flight.caller.trace:
            flight.caller.trace.queued()

    def _withdraw(self, flight: RequestState, abort: bool = True) -> None:
        ticket = flight.ticket
        if self.flights.pop(ticket.id, None):
            if flight.errand is not None:
                flight.errand.cancel()
            if abort and ticket.replica is not None:
                self.fleet.links[ticket.replica].send(Abort(ticket.id))
            self.dispatcher.withdraw(ticket)

    def _settle(self, flight: RequestState) -> None:
        if flight.loan is not None:
            self.fleet.courier.settle(flight.loan)
            flight.loan = None

    def _pump(self) -> None:
        placements, shed = self.dispatcher.pump(monotonic())
        for placement in placements:
            flight = self.flights[placement.ticket.id]
            if flight.caller.trace:
                flight.caller.trace.routed(placement)
            self.metrics.routed(placement.replica, placement.reason)
            self.fleet.errands.before_offer(flight, placement, partial(self._offer, flight, placement))
        self._reject(shed)

    def _offer(self, flight: RequestState, placement: Placement) -> None:
        """A prefill replica is asked for the first token, and then to lend the prompt's blocks."""
        request, name, lease = placement.ticket.request, placement.replica, None
        self._settle(flight)
        if self.views[name].info.prefill_only and (request.sampling.max_tokens or 0) > 1:
            flight.loan = self.fleet.courier.expect(name, self._hashes(request, [*request.prompt, 0]))
            sampling = replace(request.sampling, max_tokens=1, min_tokens=min(request.sampling.min_tokens, 1))
            request, lease = replace(request, sampling=sampling), flight.loan.lease
        hold, traced = placement.reason == "reserved", flight.caller.trace is not None
        self.fleet.links[name].send(Offer(request, hold, traced, lease))

    def _resume(self, flight: RequestState, deadline_s: float, lender: str | None = None) -> None:
        promised = flight.admitted or flight.ticket.promised
        flight.ticket = self._ticket(flight.resumed_request(), flight.caller, deadline_s, promised)
        flight.ticket.lender = lender
        self._submit(flight)

    def _reject(self, rejections: list[tuple[Ticket, Rejected]]) -> None:
        for ticket, rejection in rejections:
            flight = self.flights[ticket.id]
            self._withdraw(flight)
            self.metrics.rejected(type(rejection).__name__.lower())
            cause = self.fleet.last_loss
            if flight.admitted:
                flight.fail(GenerationError(f"the reply lost its replica ({cause}): {rejection}"))
            elif isinstance(rejection, Unavailable):
                flight.fail(Unavailable(f"{rejection}: {cause}", rejection.retry_after_s))
            else:
                flight.fail(rejection)

    def _observe(self, name: str, report: Report) -> None:
        now_s = monotonic()
        if report.info is not None:
            self._fail_replies_of_other_models(report.info.model_digest)
        self.dispatcher.observe(name, report, now_s)
        for request_id, refusal in report.admissions.items():
            if flight := self.flights.get(request_id):
                self._hear_verdict(flight, name, refusal, now_s)
        for each in report.passes:
            for request_id in each.request_ids:
                if (flight := self.flights.get(request_id)) and flight.caller.trace:
                    flight.caller.trace.passed(each, request_id)
        for update in report.outputs:
            if flight := self.flights.get(update.request_id):
                self._hear_update(flight, update, now_s)
        self._pump()

    def _fail_replies_of_other_models(self, model_digest: str) -> None:
        """After an update, a reply that waits for a new replica must not go on with other weights."""
        for flight in list(self.flights.values()):
            if flight.output and flight.model_digest != model_digest:
                self._withdraw(flight)
                flight.fail(GenerationError("the reply lost its replica, and the new one has other weights"))

    def _hear_verdict(
        self, flight: RequestState, replica: str, refusal: Refusal | None, now_s: float
    ) -> None:
        if flight.caller.trace:
            flight.caller.trace.answered(refusal, flight.ticket.blocked_by)
        if refusal is None:
            if not flight.admitted:
                self.metrics.admitted(replica, now_s - flight.caller.arrived_s)
            flight.admitted, flight.replica = True, replica
            flight.model_digest = self.views[replica].info.model_digest
            flight.deliver(RequestOutput(flight.request.id, []))

    def _hear_update(self, flight: RequestState, update: RequestOutput, now_s: float) -> None:
        if update.tokens:
            is_first = flight.last_token_s is None
            waited_s = now_s - (flight.last_token_s or flight.caller.arrived_s)
            self.metrics.tokens_came(flight.replica, len(update.tokens), waited_s, is_first)
            flight.last_token_s = now_s
        loan = flight.loan if update.finish == "length" else None
        flight.deliver(replace(update, finish=None) if loan else update)
        if update.is_last:
            self._withdraw(flight, abort=False)
        if loan:
            if flight.caller.trace:
                flight.caller.trace.left()
            self._resume(flight, inf, loan.replica)

    def _lose(self, name: str, cause: str) -> None:
        tickets = self.dispatcher.router.forget(name)
        if tickets or name in self.fleet.members:
            logger.warning("Lost replica %s with %d requests: %s", name, len(tickets), cause)
        for ticket in tickets:
            flight = self.flights[ticket.id]
            self._withdraw(flight)
            if flight.caller.trace:
                flight.caller.trace.lost(name)
            if (losses := flight.losses + 1) > _MAX_RESUMES:
                flight.fail(GenerationError(f"{losses} replicas failed under this reply: {cause}"))
                continue
            flight.losses = losses
            self.metrics.resumed(name)
            deadline_s = monotonic() + self._settings.queue_timeout if flight.admitted else ticket.deadline_s
            self._resume(flight, deadline_s, ticket.lender)
        self._pump()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            try:
                self._reject(self.dispatcher.expire(monotonic()))
                self._pump()
                self.fleet.close_drained()
                self.fleet.tell_queued(len(self.dispatcher.queue))
            except Exception:  # timeouts and draining must go on
                logger.exception("The gateway's upkeep failed")
