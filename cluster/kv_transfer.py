"""Transfers cached KV blocks from one replica to another, through their tiers in host RAM.

A transfer only saves time. The target computes whatever fails to arrive.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, time
from typing import Literal, NamedTuple, Self
from uuid import uuid4

from cluster.protocol import Command, PinBlocks, ReplicaHandle, ReplicaInfo, UnpinBlocks
from engine.core.errors import GenerationError
from engine.core.sizes import MiB

logger = logging.getLogger(__name__)

Purpose = Literal["fetch", "hand_over", "drain"]
"""Why blocks are transferred.

- fetch: a request was routed away from the replica that has its prefix.
- hand_over: a prefill replica has computed a prompt, which another replica will decode.
- drain: a replica is leaving, and passes its recent prompts on.
"""

# A payload blocks a replica's event loop while it is copied, and those in flight must fit in Ray's
# object store.
_PAYLOAD_BYTES = 16 * MiB
_MAX_PAYLOADS_IN_FLIGHT = 4
# A transfer times out after this many times its predicted duration, plus the minimum.
_TIMEOUT_FACTOR = 4
_MIN_TIMEOUT_S = 5
_DRAIN_TIMEOUT_S = 30
_REPLICA_LOST = "a replica was lost"

# The speed estimate starts as if one payload had been timed at this rate.
_ASSUMED_BYTES_PER_S = 1e9
_ASSUMED_BYTES = 16 * MiB
_ROUND_TRIPS_S = 0.02
# Older measurements keep this share of their weight after each transfer, and after each request.
_DECAY_PER_TRANSFER = 0.8
_DECAY_PER_REQUEST = 0.995


class Fetch(NamedTuple):
    """The blocks of a prompt that the router wants a replica to get from another."""

    source: str
    blocks: range
    """Indexes into the prompt's blocks."""


@dataclass(slots=True, kw_only=True)
class KVTransferRecord:
    """One transfer, for metrics and traces. Its times are Unix times."""

    purpose: Purpose
    source: str
    target: str
    start_s: float
    end_s: float = 0
    num_blocks: int = 0
    """The blocks of the main table. `nbytes` also counts those of any window tables."""
    nbytes: int = 0
    failure: str | None = None

    def finish(self, failure: str | None) -> Self:
        self.end_s = time()
        self.failure = failure
        return self


class KVTransferSpeed:
    """Predicts how long a transfer takes once both replicas have pinned their blocks."""

    def __init__(self) -> None:
        self._total_bytes = 0.0
        self._total_s = 0.0

    def time_s(self, nbytes: int) -> float:
        total_s = self._total_s + _ASSUMED_BYTES / _ASSUMED_BYTES_PER_S
        return _ROUND_TRIPS_S + nbytes * total_s / (self._total_bytes + _ASSUMED_BYTES)

    def record(self, nbytes: int, duration_s: float) -> None:
        self._total_bytes = _DECAY_PER_TRANSFER * self._total_bytes + nbytes
        self._total_s = _DECAY_PER_TRANSFER * self._total_s + duration_s

    def decay(self) -> None:
        """Call this for each request. Otherwise a few slow transfers would stop all later ones for good."""
        self._total_bytes *= _DECAY_PER_REQUEST
        self._total_s *= _DECAY_PER_REQUEST


@dataclass(frozen=True, slots=True, eq=False)
class PinHandle:
    """Blocks that one replica keeps in host RAM until `KVTransferManager.unpin`."""

    replica: str
    command: PinBlocks
    granted: asyncio.Future[range] = field(default_factory=asyncio.Future)
    replica_lost: asyncio.Future[None] = field(default_factory=asyncio.Future)

    async def pinned_hashes(self) -> Sequence[bytes]:
        """Waits for the replica's answer, and returns the hashes that it could pin."""
        granted = await asyncio.shield(self.granted)
        return self.command.hashes[granted.start : granted.stop]


class _Connection(NamedTuple):
    handle: ReplicaHandle
    send: Callable[[Command], None]
    info: ReplicaInfo


class KVTransferManager:
    """Runs one ingress's transfers. Use it on one event loop."""

    def __init__(self, speed: KVTransferSpeed, on_transfer: Callable[[KVTransferRecord], None]) -> None:
        self._speed = speed
        self._on_transfer = on_transfer
        self._replicas: dict[str, _Connection] = {}
        self._pins: dict[str, PinHandle] = {}
        self._payload_slots = asyncio.Semaphore(_MAX_PAYLOADS_IN_FLIGHT)
        # The fetches in flight, by their target and the hash of their first block.
        self._fetches: dict[tuple[str, bytes], asyncio.Task[None]] = {}

    def add_replica(
        self, name: str, handle: ReplicaHandle, send: Callable[[Command], None], info: ReplicaInfo
    ) -> None:
        self._replicas[name] = _Connection(handle, send, info)

    def remove_replica(self, name: str) -> None:
        """Ends the transfers to and from the replica, whose pins have gone with it."""
        del self._replicas[name]
        for pin in list(self._pins.values()):
            if pin.replica == name:
                del self._pins[pin.command.pin_id]
                pin.replica_lost.set_result(None)

    def new_pin(self, replica: str, hashes: Sequence[bytes], is_incoming: bool = False) -> PinHandle:
        """Pins these blocks and any sliding window at their end. The caller must send the command."""
        hashes = self._replicas[replica].info.windows.transfer_hashes(hashes)
        pin = PinHandle(replica, PinBlocks(uuid4().hex, hashes, is_incoming))
        self._pins[pin.command.pin_id] = pin
        return pin

    def unpin(self, pin: PinHandle) -> None:
        if self._pins.pop(pin.command.pin_id, None):
            self._replicas[pin.replica].send(UnpinBlocks(pin.command.pin_id))

    def has_pins(self, replica: str) -> bool:
        return any(pin.replica == replica for pin in self._pins.values())

    def on_pin_grants(self, grants: Mapping[str, range]) -> None:
        for pin_id, granted in grants.items():
            if pin_id in self._pins:
                self._pins[pin_id].granted.set_result(granted)

    def fetch_prefix(
        self,
        target: str,
        prompt_hashes: Sequence[bytes],
        fetch: Fetch | None,
        source_pin: PinHandle | None,
        on_done: Callable[[KVTransferRecord | None], None],
    ) -> asyncio.Task[None] | None:
        """Calls `on_done` once no more of the prompt's blocks will arrive at the target.

        It waits for other requests' fetches of the same prefix, and then makes `fetch`, if any.
        Returns the task that does so, or None if there was nothing to wait for.
        """
        earlier_fetches = self._fetches_of(prompt_hashes, target)
        if fetch is None and not earlier_fetches:
            on_done(None)
            return None

        async def wait_and_fetch() -> None:
            if earlier_fetches:
                await asyncio.wait(earlier_fetches)
            record = None
            if fetch is not None:
                hashes = prompt_hashes[fetch.blocks.start : fetch.blocks.stop]
                purpose: Purpose = "hand_over" if source_pin else "fetch"
                record = await self._transfer(purpose, fetch.source, target, hashes, source_pin)
            on_done(record)

        task = asyncio.create_task(wait_and_fetch())
        if fetch is not None:
            self._track_fetch((target, prompt_hashes[fetch.blocks.start]), task)
        return task

    async def drain(
        self, source: str, prompts: Sequence[tuple[str, Sequence[bytes]]]
    ) -> list[KVTransferRecord]:
        """Transfers each prompt's blocks to its target, until time runs out or the source is lost."""
        records = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_S):
                for target, hashes in prompts:
                    records.append(await self._transfer("drain", source, target, hashes))
                    if source not in self._replicas:
                        break
        return records

    def _fetches_of(self, prompt_hashes: Sequence[bytes], target: str) -> list[asyncio.Task[None]]:
        if not self._fetches:
            return []
        hashes = set(prompt_hashes)
        return [
            task
            for (fetch_target, first_hash), task in self._fetches.items()
            if fetch_target == target and first_hash in hashes
        ]

    def _track_fetch(self, key: tuple[str, bytes], task: asyncio.Task[None]) -> None:
        def forget(_: object) -> None:
            # A later fetch may have taken the key.
            if self._fetches.get(key) is task:
                del self._fetches[key]

        self._fetches[key] = task
        task.add_done_callback(forget)

    async def _transfer(
        self,
        purpose: Purpose,
        source: str,
        target: str,
        hashes: Sequence[bytes],
        source_pin: PinHandle | None = None,
    ) -> KVTransferRecord:
        """The caller keeps any `source_pin` that it passes. Without one, this pins the source itself."""
        record = KVTransferRecord(purpose=purpose, source=source, target=target, start_s=time())
        if source in self._replicas and target in self._replicas:
            record.finish(await self._pin_and_copy(record, hashes, source_pin))
        else:
            record.finish(_REPLICA_LOST)
        self._on_transfer(record)
        return record

    async def _pin_and_copy(
        self, record: KVTransferRecord, hashes: Sequence[bytes], source_pin: PinHandle | None
    ) -> str | None:
        """Returns why the transfer failed, or None if it succeeded."""
        target_pin = self.new_pin(record.target, hashes, is_incoming=True)
        own_pins = [target_pin]
        if source_pin is None:
            source_pin = self.new_pin(record.source, hashes)
            own_pins.append(source_pin)
        for pin in own_pins:
            self._replicas[pin.replica].send(pin.command)

        source = self._replicas[record.source]
        target = self._replicas[record.target]
        copying = asyncio.create_task(self._copy(record, set(hashes), source, source_pin, target, target_pin))
        try:
            endings = [copying, source_pin.replica_lost, target_pin.replica_lost]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            copying.cancel()
            for pin in own_pins:
                self.unpin(pin)
        if not copying.done():
            return _REPLICA_LOST

        error = copying.exception()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if error is None:
            return None
        if not isinstance(error, GenerationError | TimeoutError):
            logger.error("A transfer of KV failed", exc_info=error)
        return str(error) or "it took too long"

    async def _copy(
        self,
        record: KVTransferRecord,
        main_hashes: set[bytes],
        source: _Connection,
        source_pin: PinHandle,
        target: _Connection,
        target_pin: PinHandle,
    ) -> None:
        source_hashes = set(await source_pin.pinned_hashes())
        hashes = [each for each in await target_pin.pinned_hashes() if each in source_hashes]
        block_bytes = source.info.block_bytes
        payload_blocks = max(_PAYLOAD_BYTES // block_bytes, 1)
        batches = (hashes[start : start + payload_blocks] for start in range(0, len(hashes), payload_blocks))

        async def copy_batches(shared_batches: Iterator[Sequence[bytes]]) -> None:
            for batch in shared_batches:
                async with self._payload_slots:
                    payload = source.handle.read(source_pin.command.pin_id, batch)
                    await target.handle.write(target_pin.command.pin_id, payload)
                record.num_blocks += len(main_hashes.intersection(batch))
                record.nbytes += len(batch) * block_bytes

        timeout_s = _MIN_TIMEOUT_S + _TIMEOUT_FACTOR * self._speed.time_s(len(hashes) * block_bytes)
        start_s = monotonic()
        try:
            async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as tasks:
                for _ in range(_MAX_PAYLOADS_IN_FLIGHT):
                    tasks.create_task(copy_batches(batches))
        finally:
            duration_s = monotonic() - start_s
            # A small, quick transfer measures only the round trips.
            if record.nbytes >= _PAYLOAD_BYTES or duration_s > _MIN_TIMEOUT_S:
                self._speed.record(record.nbytes, duration_s)
