"""Carries KV from one replica to another. Whatever fails to arrive is simply computed there."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic, time
from uuid import uuid4

from cluster.gateway.replica_client import ReplicaClient
from cluster.protocol import PinBlocks, UnpinBlocks
from cluster.routing.router import Router
from cluster.telemetry.carriage import Carriage, Purpose
from engine.core.errors import GenerationError
from engine.core.sizes import MiB

logger = logging.getLogger(__name__)

# A parcel holds up a replica's event loop while it is copied. Those in flight must fit Ray's object store.
_PARCEL_BYTES, _PARCELS_IN_FLIGHT = 16 * MiB, 4
# A transfer is cut short after so many times its predicted time, and this much more.
_PATIENCE, _GRACE_S = 4, 5


@dataclass(frozen=True, slots=True, eq=False)
class Loan:
    """A lease on one replica, which the holder must `settle`."""

    replica: str
    lease: PinBlocks
    granted: asyncio.Future[range] = field(default_factory=asyncio.Future)
    lost: asyncio.Future[None] = field(default_factory=asyncio.Future)

    async def hashes(self) -> Sequence[bytes]:
        granted = await asyncio.shield(self.granted)
        return self.lease.hashes[granted.start : granted.stop]


class Courier:
    def __init__(self, links: Mapping[str, ReplicaClient], router: Router) -> None:
        self._links, self._router = links, router
        self._loans: dict[str, Loan] = {}
        self._lanes = asyncio.Semaphore(_PARCELS_IN_FLIGHT)

    def expect(self, replica: str, hashes: Sequence[bytes], incoming: bool = False) -> Loan:
        """The caller sends the lease."""
        loan = Loan(replica, PinBlocks(uuid4().hex, hashes, incoming))
        self._loans[loan.lease.pin_id] = loan
        return loan

    def settle(self, loan: Loan) -> None:
        if self._loans.pop(loan.lease.pin_id, None):
            self._links[loan.replica].send(UnpinBlocks(loan.lease.pin_id))

    def has_loans(self, replica: str) -> bool:
        return any(loan.replica == replica for loan in self._loans.values())

    def hear(self, grants: Mapping[str, range]) -> None:
        for lease_id, granted in grants.items():
            if lease_id in self._loans:
                self._loans[lease_id].granted.set_result(granted)

    def lose(self, replica: str) -> None:
        for loan in [each for each in self._loans.values() if each.replica == replica]:
            del self._loans[loan.lease.pin_id]
            loan.lost.set_result(None)

    async def carry(
        self, purpose: Purpose, source: str, target: str, hashes: Sequence[bytes], lent: Loan | None = None
    ) -> Carriage:
        """`lent` is a loan on the source that the caller has, and keeps. What arrives is cached in order."""
        carriage = Carriage(purpose, source, target, time())
        if not {source, target} <= self._router.views.keys():
            return carriage.ended("a replica was lost")
        own = [self.expect(target, hashes, incoming=True), *([] if lent else [self.expect(source, hashes)])]
        for loan in own:
            self._links[loan.replica].send(loan.lease)
        loans = lent or own[1], own[0]
        copying = asyncio.create_task(self._copy(carriage, *loans))
        try:
            await asyncio.wait([copying, *(loan.lost for loan in loans)], return_when=asyncio.FIRST_COMPLETED)
        finally:
            copying.cancel()
            for loan in own:
                self.settle(loan)
        if not copying.done():
            return carriage.ended("a replica was lost")
        error = copying.exception()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, GenerationError | TimeoutError | None):
            logger.error("A transfer of KV failed", exc_info=error)
        return carriage.ended(None if error is None else str(error) or "it took too long")

    async def _copy(self, carriage: Carriage, lent: Loan, room: Loan) -> None:
        source, target = self._links[lent.replica].peer, self._links[room.replica].peer
        speed = self._router.caches.speed
        block_bytes = self._router.views[lent.replica].info.block_bytes
        offered = set(await lent.hashes())
        hashes = [digest for digest in await room.hashes() if digest in offered]
        size = max(_PARCEL_BYTES // block_bytes, 1)

        async def work(parcels: Iterator[Sequence[bytes]]) -> None:
            for parcel in parcels:
                async with self._lanes:
                    await target.write(room.lease.pin_id, source.read(lent.lease.pin_id, parcel))
                carriage.blocks += len(parcel)
                carriage.nbytes += len(parcel) * block_bytes

        parcels = (hashes[first : first + size] for first in range(0, len(hashes), size))
        began_s = monotonic()
        try:
            async with (
                asyncio.timeout(_GRACE_S + _PATIENCE * speed.time_s(len(hashes) * block_bytes)),
                asyncio.TaskGroup() as tasks,
            ):
                for _ in range(_PARCELS_IN_FLIGHT):
                    tasks.create_task(work(parcels))
        finally:
            took_s = monotonic() - began_s
            if carriage.nbytes >= _PARCEL_BYTES or took_s > _GRACE_S:  # or it timed only the round trips
                speed.record(carriage.nbytes, took_s)
