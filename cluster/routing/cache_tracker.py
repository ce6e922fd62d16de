"""Mirrors every replica's prefix cache, and finds the quickest way for each to get a prompt's blocks."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from cluster.kv_transfer import Fetch, KVTransferSpeed
from cluster.routing.prefix_index import PrefixIndex
from cluster.routing.replica_state import ReplicaState
from cluster.routing.ticket import Ticket
from engine.core.events import CacheChanges
from engine.core.plan import BLOCK_TOKENS

_MIN_TRANSFER_BLOCKS = 4
_MAX_RECENT_PROMPTS = 256


class PrefixMatch(NamedTuple):
    """The leading blocks of a prompt that one replica need not compute."""

    shared_blocks: int
    """Those that running requests hold, and that so take no more room."""
    local_blocks: int
    """Those in the replica's VRAM or host RAM, or that a running request is about to compute."""
    fetch: Fetch | None
    """Further blocks, to fetch from another replica."""
    wait_s: float
    """The time to restore blocks from host RAM, and for any fetch."""

    @property
    def num_blocks(self) -> int:
        return self.fetch.blocks.stop if self.fetch else self.local_blocks


class _Source(NamedTuple):
    """A replica that others could fetch a prompt's blocks from."""

    replica: ReplicaState
    num_blocks: int
    is_hand_over: bool
    """Whether it is the prefill replica that has just computed the prompt."""

    @property
    def rank(self) -> tuple[bool, int]:
        return self.is_hand_over, self.num_blocks


class CacheTracker:
    def __init__(self) -> None:
        self._in_vram = PrefixIndex()
        self._in_any_tier = PrefixIndex()
        self._in_use = PrefixIndex()
        # By replica bit: the block hashes of its latest prompts, oldest first, by their last hash.
        self._recent_prompts: dict[int, dict[bytes, Sequence[bytes]]] = {}
        self.transfer_speed = KVTransferSpeed()

    def on_cache_changes(self, replica: ReplicaState, changes: CacheChanges) -> None:
        _apply_changes(self._in_vram, replica, changes.vram)
        _apply_changes(self._in_any_tier, replica, changes.vram)
        _apply_changes(self._in_any_tier, replica, changes.host)

    def remove_replica(self, replica: ReplicaState) -> None:
        for index in (self._in_vram, self._in_any_tier, self._in_use):
            index.remove_replica(replica.bit)
        self._recent_prompts.pop(replica.bit, None)

    def add_request(self, replica: ReplicaState, hashes: Sequence[bytes]) -> None:
        self.transfer_speed.decay()
        self._in_use.add(replica.bit, hashes)
        if not hashes:
            return
        prompts = self._recent_prompts.setdefault(replica.bit, {})
        # Removing a repeated prompt first moves it to the end.
        prompts.pop(hashes[-1], None)
        prompts[hashes[-1]] = hashes
        if len(prompts) > _MAX_RECENT_PROMPTS:
            del prompts[next(iter(prompts))]

    def remove_request(self, replica: ReplicaState, hashes: Sequence[bytes]) -> None:
        self._in_use.remove(replica.bit, hashes)

    def match(
        self, ticket: Ticket, candidates: Sequence[ReplicaState], all_replicas: Collection[ReplicaState]
    ) -> list[PrefixMatch]:
        """Returns a match for each of the candidates, which may fetch from any of `all_replicas`."""
        candidate_mask = _mask_of(candidates)
        in_vram = self._in_vram.match(ticket.hashes, candidate_mask)
        in_use = self._in_use.match(ticket.hashes, candidate_mask)
        in_any_tier = self._in_any_tier.match(ticket.hashes, _mask_of(all_replicas))
        hits = self._hits(ticket.hashes, in_any_tier, all_replicas)
        sources = _best_sources(ticket, hits, all_replicas)

        matches = []
        for replica in candidates:
            shared_blocks = in_use.get(replica.bit, 0)
            hit_blocks = hits.get(replica.bit, 0)
            if shared_blocks <= in_any_tier.get(replica.bit, 0):
                # The running request has computed these blocks, and its window may have left them.
                shared_blocks = min(shared_blocks, hit_blocks)
            vram_blocks = max(in_vram.get(replica.bit, 0), shared_blocks)
            local_blocks = max(hit_blocks, shared_blocks)
            num_restored = replica.info.windows.num_transfer_blocks(max(local_blocks - vram_blocks, 0))
            restore_s = num_restored * replica.block_copy_s
            match = PrefixMatch(shared_blocks, local_blocks, fetch=None, wait_s=restore_s)
            if source := sources.get(replica.info.kv_fingerprint):
                match = self._with_fetch(match, replica, source)
            matches.append(match)
        return matches

    def plan_drain(
        self, leaving: ReplicaState, all_replicas: Collection[ReplicaState]
    ) -> list[tuple[str, Sequence[bytes]]]:
        """Returns the recent prompts that only the leaving replica has, each with a replica to take it."""
        targets = [
            replica
            for replica in all_replicas
            if not replica.is_draining
            and not replica.info.prefill_only
            and replica.info.kv_fingerprint == leaving.info.kv_fingerprint
        ]
        if not targets or leaving.info.state_blocks:
            return []

        replicas = [leaving, *targets]
        windows = leaving.info.windows
        # A target keeps half of its host tier for its own prompts.
        free_blocks = {target.name: target.info.host_capacity_blocks // 2 for target in targets}
        target_by_hash: dict[bytes, str] = {}
        transfers: list[tuple[str, Sequence[bytes]]] = []
        for prompt in reversed(self._recent_prompts.get(leaving.bit, {}).values()):
            matched = self._hits(prompt, self._in_any_tier.match(prompt, _mask_of(replicas)), replicas)
            hashes = prompt[: matched.get(leaving.bit, 0)]
            # What each target has, or will have from the transfers planned so far.
            cached_blocks = {target.name: matched.get(target.bit, 0) for target in targets}
            for num_blocks, block_hash in enumerate(hashes, start=1):
                if name := target_by_hash.get(block_hash):
                    cached_blocks[name] = max(cached_blocks[name], num_blocks)
            if len(hashes) - max(cached_blocks.values()) < _MIN_TRANSFER_BLOCKS:
                continue

            missing_blocks = {
                name: windows.num_transfer_blocks(len(hashes) - num_blocks)
                for name, num_blocks in cached_blocks.items()
            }
            names = [name for name in cached_blocks if missing_blocks[name] <= free_blocks[name]]
            if not names:
                continue
            # The target that has most of the prompt takes it. Among near ties, the emptiest does.
            best = max(
                names, key=lambda name: (cached_blocks[name] // _MIN_TRANSFER_BLOCKS, free_blocks[name])
            )
            free_blocks[best] -= missing_blocks[best]
            target_by_hash |= dict.fromkeys(hashes, best)
            transfers.append((best, hashes))
        return transfers

    def _hits(
        self, hashes: Sequence[bytes], num_blocks_by_bit: dict[int, int], replicas: Iterable[ReplicaState]
    ) -> dict[int, int]:
        """Shortens each replica's match to a prefix whose last sliding window it has too."""
        hits = dict(num_blocks_by_bit)
        for replica in replicas:
            windows = replica.info.windows
            if windows.num_tables and replica.bit in hits:
                is_cached = partial(self._in_any_tier.has, replica.bit)
                hits[replica.bit] = windows.longest_hit(hits[replica.bit], hashes.__getitem__, is_cached)
        return hits

    def _with_fetch(self, match: PrefixMatch, target: ReplicaState, source: _Source) -> PrefixMatch:
        """Adds a fetch to the match if that completes a hand-over, or is quicker than computing."""
        windows = target.info.windows
        missing_blocks = source.num_blocks - match.local_blocks
        host_blocks = min(target.info.host_capacity_blocks, source.replica.info.host_capacity_blocks)
        if windows.num_tables and windows.num_transfer_blocks(missing_blocks) > host_blocks:
            # A part of the prefix would be useless, because the source has only the window at its end.
            return match
        num_blocks = min(missing_blocks, host_blocks)
        min_blocks = 1 if source.is_hand_over else _MIN_TRANSFER_BLOCKS
        if num_blocks < min_blocks:
            return match

        num_copied = windows.num_transfer_blocks(num_blocks)
        fetch_s = max(target.command_delay_s, source.replica.command_delay_s)
        fetch_s += self.transfer_speed.time_s(num_copied * target.info.block_bytes)
        fetch_s += num_copied * (target.block_copy_s + source.replica.block_copy_s)
        if not source.is_hand_over and fetch_s >= target.prefill_work_s(num_blocks * BLOCK_TOKENS):
            return match
        blocks = range(match.local_blocks, match.local_blocks + num_blocks)
        return match._replace(fetch=Fetch(source.replica.name, blocks), wait_s=match.wait_s + fetch_s)


def _mask_of(replicas: Iterable[ReplicaState]) -> int:
    return sum([replica.bit for replica in replicas])


def _apply_changes(index: PrefixIndex, replica: ReplicaState, changes: dict[bytes, bool]) -> None:
    if changes:
        index.add(replica.bit, (block_hash for block_hash, is_cached in changes.items() if is_cached))
        index.remove(replica.bit, (block_hash for block_hash, is_cached in changes.items() if not is_cached))


def _best_sources(
    ticket: Ticket, num_blocks_by_bit: dict[int, int], replicas: Collection[ReplicaState]
) -> dict[str, _Source]:
    """Returns the best replica to fetch from, for each KV fingerprint."""
    sources: dict[str, _Source] = {}
    for replica in replicas:
        info = replica.info
        # Transfers go through the host tier. They leave out recurrent states, which a hybrid model needs.
        if replica.bit not in num_blocks_by_bit or not info.host_capacity_blocks or info.state_blocks:
            continue
        is_hand_over = replica.name == ticket.prefill_replica
        source = _Source(replica, num_blocks_by_bit[replica.bit], is_hand_over)
        best = sources.get(info.kv_fingerprint)
        if best is None or source.rank > best.rank:
            sources[info.kv_fingerprint] = source
    return sources
