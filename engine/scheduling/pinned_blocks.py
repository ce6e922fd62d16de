"""Host blocks that are held while their bytes travel to or from another engine.

The engine's thread opens and ends a lease. In between, once it is granted, any one other thread may read or
write its blocks, and so a transfer never waits for a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from engine.core.errors import GenerationError
from engine.scheduling.tiers import TieredPool


@dataclass(frozen=True, slots=True)
class KVPayload:
    kv_fingerprint: str
    hashes: Sequence[bytes]
    blocks: np.ndarray
    """The bytes of each."""


@dataclass(slots=True)
class _Lease:
    slots: dict[bytes, int]
    written: set[bytes] = field(default_factory=set)


class PinnedBlocks:
    """A lease is asked for with hashes, and granted for a range of them, which may be empty."""

    def __init__(self, pool: TieredPool, kv_fingerprint: str, host_memory: np.ndarray) -> None:
        self._pool, self._kv_fingerprint, self._memory = pool, kv_fingerprint, host_memory
        self._open: dict[str, _Lease] = {}
        self._asked: dict[str, range] = {}
        self._granted: dict[str, range] = {}

    @property
    def are_waiting(self) -> bool:
        return bool(self._asked)

    def lend(self, lease_id: str, hashes: Sequence[bytes]) -> None:
        """The leading blocks that are cached, as far as host RAM holds them."""
        pool, slots = self._pool, {}
        spared = [slot for digest in hashes if (slot := pool.host.find(digest)) is not None]
        pool.host.share(spared)  # or saving the first blocks could evict the later ones
        for digest in hashes:
            block, slot = pool.find(digest), pool.host.find(digest)
            if block is not None:
                slot = pool.save(block, digest, "save")
            elif slot is not None:
                pool.host.share([slot])
            if slot is None:
                break
            slots[digest] = slot
        pool.host.release(spared)
        self._open[lease_id], self._asked[lease_id] = _Lease(slots), range(len(slots))

    def receive(self, lease_id: str, hashes: Sequence[bytes]) -> None:
        """Room for what follows the leading blocks that are cached already."""
        pool = self._pool
        have, spared = pool.reach(hashes)
        pool.host.share(spared)
        slots = {digest: pool.host.allocate() for digest in hashes[have:][: pool.host.available]}
        pool.host.release(spared)
        self._open[lease_id], self._asked[lease_id] = _Lease(slots), range(have, have + len(slots))

    def grant(self) -> None:
        """Call once the pool's moves have been made."""
        self._granted |= self._asked
        self._asked = {}

    def take_granted(self) -> dict[str, range]:
        granted, self._granted = self._granted, {}
        return granted

    def end(self, lease_id: str) -> None:
        """What was written enters the cache. An unknown lease is ignored."""
        if (lease := self._open.pop(lease_id, None)) is None:
            return
        self._asked.pop(lease_id, None)
        self._granted.pop(lease_id, None)
        for digest in lease.written:
            self._pool.host.publish(lease.slots[digest], digest)
        self._pool.host.release(list(lease.slots.values()))

    def read(self, lease_id: str, hashes: Sequence[bytes]) -> KVPayload:
        slots = self._open[lease_id].slots
        return KVPayload(self._kv_fingerprint, hashes, self._memory[[slots[digest] for digest in hashes]])

    def write(self, lease_id: str, parcel: KVPayload) -> None:
        if parcel.kv_fingerprint != self._kv_fingerprint:
            raise GenerationError(
                f"the blocks are of {parcel.kv_fingerprint}, and this engine's of {self._kv_fingerprint}"
            )
        lease = self._open[lease_id]
        for digest, block in zip(parcel.hashes, parcel.blocks, strict=True):
            self._memory[lease.slots[digest]] = block
            lease.written.add(digest)
