"""Where each replica could get a prompt's blocks from, and how long that would take."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cluster.routing.prefixes import PrefixIndex
from cluster.routing.replica_state import ReplicaState
from cluster.routing.ticket import Ticket
from cluster.routing.transfer_speed import TransferSpeed
from engine.core.events import CacheChanges
from engine.core.plan import BLOCK_TOKENS

_MIN_FETCHED_BLOCKS = 4
_RECENT_PROMPTS = 256


class Fetch(NamedTuple):
    source: str
    blocks: range
    """Counted from the prompt's first."""


class Supply(NamedTuple):
    """The leading blocks of a prompt that a replica need not compute."""

    shared: int
    """Held by requests in flight, and so free to share."""
    local: int
    """In either of its tiers, or soon to be."""
    fetch: Fetch | None
    wait_s: float
    """For the restore, and any fetch."""

    @property
    def blocks(self) -> int:
        return self.fetch.blocks.stop if self.fetch else self.local


class Caches:
    def __init__(self) -> None:
        self._in_vram, self._in_either, self._in_use = PrefixIndex(), PrefixIndex(), PrefixIndex()
        self._recent: dict[int, dict[bytes, Sequence[bytes]]] = {}
        self.speed = TransferSpeed()

    def observe(self, view: ReplicaState, changes: CacheChanges) -> None:
        for index, tier in (
            (self._in_vram, changes.vram),
            (self._in_either, changes.vram),
            (self._in_either, changes.host),
        ):
            if tier:
                index.add(view.bit, (digest for digest, cached in tier.items() if cached))
                index.remove(view.bit, (digest for digest, cached in tier.items() if not cached))

    def forget(self, view: ReplicaState) -> None:
        for index in (self._in_vram, self._in_either, self._in_use):
            index.drop(view.bit)
        self._recent.pop(view.bit, None)

    def use(self, view: ReplicaState, hashes: Sequence[bytes]) -> None:
        self.speed.fade()
        self._in_use.add(view.bit, hashes)
        if hashes:
            recent = self._recent.setdefault(view.bit, {})
            recent[hashes[-1]] = recent.pop(hashes[-1], hashes)
            if len(recent) > _RECENT_PROMPTS:
                del recent[next(iter(recent))]

    def release(self, view: ReplicaState, hashes: Sequence[bytes]) -> None:
        self._in_use.remove(view.bit, hashes)

    def supplies(
        self, ticket: Ticket, views: Sequence[ReplicaState], everyone: Collection[ReplicaState]
    ) -> Iterator[Supply]:
        """For each of `views`. A fetch is part of it if that beats recomputing, or ends a hand-over."""
        hashes, among = ticket.hashes, sum([view.bit for view in views])
        in_vram, in_use = self._in_vram.match(hashes, among), self._in_use.match(hashes, among)
        held = self._in_either.match(hashes, sum([view.bit for view in everyone]))
        sources: dict[str, tuple[bool, int, ReplicaState]] = {}
        for view in everyone if held else ():
            # KV is of no use to a hybrid without its state, which does not travel.
            if view.bit in held and view.info.host_blocks and not view.info.state_blocks:
                rank = view.name == ticket.lender, held[view.bit]
                if rank > sources.get(view.info.kv_fingerprint, (False, 0))[:2]:
                    sources[view.info.kv_fingerprint] = *rank, view

        for view in views:
            shared = in_use.get(view.bit, 0)
            local = max(held.get(view.bit, 0), shared)
            restore_s = (local - max(in_vram.get(view.bit, 0), shared)) * view.block_s
            supply = Supply(shared, local, None, restore_s)
            lends, reach, source = sources.get(view.info.kv_fingerprint, (False, 0, view))
            count = min(reach - local, view.info.host_blocks, source.info.host_blocks)
            if count >= (1 if lends else _MIN_FETCHED_BLOCKS):
                fetch_s = max(view.boundary_s, source.boundary_s) + self.speed.time_s(
                    count * view.info.block_bytes
                )
                fetch_s += count * (view.block_s + source.block_s)
                if lends or fetch_s < view.work_s(count * BLOCK_TOKENS):
                    fetch = Fetch(source.name, range(local, local + count))
                    supply = Supply(shared, local, fetch, restore_s + fetch_s)
            yield supply

    def bequests(
        self, view: ReplicaState, everyone: Collection[ReplicaState]
    ) -> list[tuple[str, Sequence[bytes]]]:
        """The latest prompts that only a leaving replica has, each with the replica that should take it."""
        heirs = [
            each
            for each in everyone
            if each.is_open
            and each.info.kv_fingerprint == view.info.kv_fingerprint
            and not each.info.prefill_only
        ]
        room = {heir.name: heir.info.host_blocks // 2 for heir in heirs}
        given: dict[bytes, str] = {}
        bequests: list[tuple[str, Sequence[bytes]]] = []
        for prompt in (
            reversed(self._recent.get(view.bit, {}).values()) if heirs and not view.info.state_blocks else ()
        ):
            held = self._in_either.match(prompt, sum(each.bit for each in (view, *heirs)))
            hashes = prompt[: held.get(view.bit, 0)]
            has = {heir.name: held.get(heir.bit, 0) for heir in heirs}
            for count, digest in enumerate(hashes, 1):
                if digest in given:
                    has[given[digest]] = max(has[given[digest]], count)
            # The one that has most of it, unless that is next to nothing or it is full.
            wanting = [name for name in has if len(hashes) - has[name] <= room[name]]
            if wanting and len(hashes) - max(has.values()) >= _MIN_FETCHED_BLOCKS:
                heir = max(wanting, key=lambda name: (has[name] // _MIN_FETCHED_BLOCKS, room[name]))
                room[heir] -= len(hashes) - has[heir]
                given |= dict.fromkeys(hashes, heir)
                bequests.append((heir, hashes))
        return bequests
