"""The transfers of KV that an ingress has under way: for requests, and from replicas that drain."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from opentelemetry.trace import Tracer

from cluster.gateway.courier import Courier
from cluster.gateway.request_state import RequestState
from cluster.routing.router import Placement, Router
from cluster.telemetry.carriage import Purpose
from cluster.telemetry.request_metrics import RequestMetrics
from cluster.telemetry.spans import write_drain

_LONGEST_DRAIN_S = 30


class Errands:
    def __init__(self, courier: Courier, router: Router, metrics: RequestMetrics, tracer: Tracer) -> None:
        self._courier, self._router, self._metrics, self._tracer = courier, router, metrics, tracer
        # By the target and the first block.
        self._fetches: dict[tuple[str, bytes], asyncio.Task[None]] = {}
        self._drains: dict[str, asyncio.Task[None]] = {}

    def before_offer(self, flight: RequestState, placement: Placement, offer: Callable[[], None]) -> None:
        """Calls `offer` once the replica has the blocks that are on their way to it, or never will."""
        hashes = set(flight.ticket.hashes) if self._fetches else ()
        others = [
            task for (to, first), task in self._fetches.items() if to == placement.replica and first in hashes
        ]
        if not (others or placement.fetch):
            offer()
            return
        task = flight.errand = asyncio.create_task(self._fetch(flight, placement, others, offer))
        if placement.fetch:
            key = placement.replica, flight.ticket.hashes[placement.fetch.blocks.start]
            self._fetches[key] = task
            task.add_done_callback(lambda done: self._fetches.get(key) is done and self._fetches.pop(key))

    def has_bequeathed(self, name: str) -> bool:
        """Whether a replica that drains has handed over its hot prefixes. The first call starts that."""
        if name not in self._drains:
            views = self._router.views
            if not (bequests := self._router.caches.bequests(views[name], views.values())):
                return True
            self._drains[name] = asyncio.create_task(self._bequeath(name, bequests))
        return self._drains[name].done()

    def forget(self, name: str) -> None:
        self._drains.pop(name, None)

    async def _fetch(
        self,
        flight: RequestState,
        placement: Placement,
        others: list[asyncio.Task[None]],
        offer: Callable[[], None],
    ) -> None:
        if others:
            await asyncio.wait(others)
        if placement.fetch:
            source, blocks = placement.fetch
            hashes = flight.ticket.hashes[blocks.start : blocks.stop]
            lent = flight.loan if flight.ticket.lender == source else None
            purpose: Purpose = "hand_over" if lent else "fetch"
            carriage = await self._courier.carry(purpose, source, placement.replica, hashes, lent)
            self._metrics.carried(carriage)
            if flight.caller.trace:
                flight.caller.trace.carried(carriage)
        offer()

    async def _bequeath(self, name: str, bequests: list[tuple[str, Sequence[bytes]]]) -> None:
        carriages = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_DRAIN_S):
                for heir, hashes in bequests:
                    carriages.append(await self._courier.carry("drain", name, heir, hashes))
                    self._metrics.carried(carriages[-1])
                    if name not in self._router.views:
                        break
        write_drain(self._tracer, name, carriages)
