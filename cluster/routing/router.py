"""Picks a replica by the predicted time to the first token, plus the time taken from other requests."""

import sys
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import Literal, NamedTuple

from cluster.kv_transfer import Fetch
from cluster.protocol import Report
from cluster.routing.cache_tracker import CacheTracker, PrefixMatch
from cluster.routing.replica_state import PendingOffer, ReplicaState
from cluster.routing.ticket import Ticket
from engine.core.capacity import GROWTH_TOKENS, num_blocks_to_reserve
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.scheduling.admission import Refusal

Reason = Literal["cached_prefix", "fetched_prefix", "least_loaded", "spill", "reserved"]
"""Why a replica was chosen. `spill` means that another had more of the prompt cached, but was too busy."""

# Costs within this ratio are a tie, which goes to the longer cached prefix, then to the lighter load.
_TIE_RATIO = 1.25
# Every chat begins with the same few blocks of template, which must not draw all chats to one
# replica. So a cached prefix counts only beyond this many tokens, and this share of the prompt.
_TRIVIAL_PREFIX_TOKENS = 2 * BLOCK_TOKENS
_TRIVIAL_PREFIX_SHARE = 1 / 8


class _Candidate(NamedTuple):
    """A replica, and what a request would take from it."""

    replica: ReplicaState
    match: PrefixMatch
    missing_tokens: int
    """The prompt's tokens that are not in the replica's own cache."""
    uncached_tokens: int
    """Those of them that it would compute, and not fetch."""
    num_new_blocks: int

    def predict_refusal(
        self, min_context: int, uncached_tokens: int, assumed_new_blocks: int
    ) -> Refusal | None:
        num_total_blocks = self.num_new_blocks + self.match.shared_blocks
        return self.replica.predict_refusal(
            min_context, uncached_tokens, assumed_new_blocks, num_total_blocks
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    ticket: Ticket
    replica: str
    reason: Reason
    cached_tokens: int
    first_token_s: float
    """The predicted time to the first token."""
    fetch: Fetch | None
    """The blocks to transfer to the replica before the request is offered to it."""


class Router:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaState] = {}
        self.cache_tracker = CacheTracker()
        # It grows with every change to a replica's state.
        self._version = 0

    @property
    def decode_replicas(self) -> list[ReplicaState]:
        return [replica for replica in self.replicas.values() if not replica.info.prefill_only]

    def on_report(self, name: str, report: Report, now_s: float) -> list[Ticket]:
        """Updates the replica's state, and returns the tickets that it refused."""
        if report.info is not None:
            self.replicas[name] = ReplicaState(name, self._unused_bit(), report.info, report.load)
        replica = self.replicas[name]
        replica.on_load(report.load, now_s)
        if not report.load.are_costs_fresh:
            self._discount_stale_costs(replica)
        self._mark_changed(replica)
        self.cache_tracker.on_cache_changes(replica, report.cache_changes)

        refused_tickets = []
        for request_id, refusal in report.admissions.items():
            replica.remove_offer(request_id)
            ticket = replica.tickets.get(request_id)
            if refusal is not None and ticket is not None:
                self.release(ticket)
                ticket.blocked_by = refusal
                ticket.refused_at[name] = replica.num_times_freed
                ticket.tried_at_version = -1
                refused_tickets.append(ticket)
        return refused_tickets

    def remove_replica(self, name: str) -> list[Ticket]:
        """Returns the tickets that were on the replica."""
        replica = self.replicas.pop(name)
        self.cache_tracker.remove_replica(replica)
        for ticket in replica.tickets.values():
            ticket.replica = None
        return list(replica.tickets.values())

    def release(self, ticket: Ticket) -> None:
        """Takes the ticket off its replica, if it has one."""
        if ticket.replica is None:
            return
        replica = self.replicas[ticket.replica]
        ticket.replica = None
        del replica.tickets[ticket.id]
        replica.remove_offer(ticket.id)
        self.cache_tracker.remove_request(replica, ticket.hashes)

    def place(self, ticket: Ticket, now_s: float) -> Placement | None:
        """Puts the ticket on the best replica that has room. If none has, it sets `ticket.blocked_by`.

        A long prompt goes to a prefill replica if there is any, but only while some other replica
        has room to decode its response.
        """
        decode_replicas, prefill_replicas = self._eligible_replicas(ticket)
        # A replica that has not changed since the last try still has no room. But the choice
        # of a prefill replica depends on every decode replica, so then none can be skipped.
        if not prefill_replicas:
            decode_replicas = [each for each in decode_replicas if each.version > ticket.tried_at_version]
        ticket.tried_at_version = self._version

        candidates = self._candidates(ticket, decode_replicas)
        if prefill_replicas and _is_long_for_all(candidates):
            if not any(_could_decode(ticket, candidate) for candidate in candidates):
                return None
            candidates = self._candidates(ticket, prefill_replicas)
        best = _best_with_room(ticket, candidates, now_s)
        if best is None:
            return None
        return self._assign(ticket, best, _reason_for(ticket, best, most_cached=candidates[0]), now_s)

    def reserve(self, ticket: Ticket, now_s: float) -> Placement | None:
        """Puts the ticket on the replica that is nearest to having room.

        That replica then refuses all other requests until this one fits.
        """
        replicas, prefill_replicas = self._eligible_replicas(ticket)
        if prefill_replicas and _is_long_for_all(self._candidates(ticket, replicas)):
            replicas = prefill_replicas
        replicas = [each for each in replicas if not each.has_waiting and _has_context_for(ticket, each)]
        candidates = self._candidates(ticket, replicas)
        if not candidates:
            return None
        best = min(candidates, key=lambda each: max(each.num_new_blocks - each.replica.spare_blocks, 0))
        return self._assign(ticket, best, "reserved", now_s)

    def _discount_stale_costs(self, replica: ReplicaState) -> None:
        """Assumes that any slow spell of the replica's has ended.

        A replica that measured itself slow gets no requests, and would otherwise never be measured again.
        """
        # Only a replica with the same role has measured passes of the same sizes.
        peers = [
            each
            for each in self.replicas.values()
            if each.load.are_costs_fresh and each.info.prefill_only == replica.info.prefill_only
        ]
        if peers:
            replica.limit_slowdown_to(min(peers, key=lambda each: each.slowdown(num_tokens=1)))

    def _eligible_replicas(self, ticket: Ticket) -> tuple[list[ReplicaState], list[ReplicaState]]:
        """Returns the replicas that could take the request, and those that could take only its prompt."""
        replicas = [each for each in self.replicas.values() if ticket.arrived_s < each.draining_since_s]
        decode_replicas = [each for each in replicas if not each.info.prefill_only]
        if ticket.request.output or len(decode_replicas) == len(replicas):
            return decode_replicas, []

        decode_fingerprints = {each.info.kv_fingerprint for each in decode_replicas}
        prefill_replicas = [
            each
            for each in replicas
            if each.info.prefill_only
            and each.info.kv_fingerprint in decode_fingerprints
            and _has_context_for(ticket, each)
        ]
        return decode_replicas, prefill_replicas

    def _candidates(self, ticket: Ticket, replicas: list[ReplicaState]) -> list[_Candidate]:
        """Returns a candidate for each replica, with the longest cached prefix first."""
        if not replicas:
            return []
        request = ticket.request
        length = request.length
        max_tokens = request.sampling.max_tokens
        max_length = len(request.prompt) + (sys.maxsize if max_tokens is None else max_tokens)
        blocks_to_decode = num_blocks_to_reserve(length, max_length)
        blocks_to_prefill = blocks_for(length)

        candidates = []
        matches = self.cache_tracker.match(ticket, replicas, self.replicas.values())
        for replica, match in zip(replicas, matches, strict=True):
            num_blocks = blocks_to_prefill if replica.info.prefill_only else blocks_to_decode
            num_blocks = min(num_blocks, replica.max_request_blocks)
            uncached_tokens = length - match.num_blocks * BLOCK_TOKENS
            num_blocks += replica.num_own_blocks(num_blocks, uncached_tokens)
            candidate = _Candidate(
                replica,
                match,
                missing_tokens=length - match.local_blocks * BLOCK_TOKENS,
                uncached_tokens=uncached_tokens,
                num_new_blocks=num_blocks - match.shared_blocks,
            )
            candidates.append(candidate)
        return sorted(candidates, key=attrgetter("missing_tokens"))

    def _assign(self, ticket: Ticket, candidate: _Candidate, reason: Reason, now_s: float) -> Placement:
        replica = candidate.replica
        first_token_s = replica.predict_first_token_s(candidate.uncached_tokens, now_s)

        ticket.replica = replica.name
        replica.tickets[ticket.id] = ticket
        offer = PendingOffer(candidate.uncached_tokens, candidate.num_new_blocks, reason == "reserved")
        replica.add_offer(ticket.id, offer, now_s)
        self.cache_tracker.add_request(replica, ticket.hashes)
        self._mark_changed(replica)
        if reason != "cached_prefix":
            replica.last_new_prefix_version = self._version

        return Placement(
            ticket=ticket,
            replica=replica.name,
            reason=reason,
            cached_tokens=ticket.request.length - candidate.uncached_tokens,
            first_token_s=first_token_s + candidate.match.wait_s,
            fetch=candidate.match.fetch,
        )

    def _mark_changed(self, replica: ReplicaState) -> None:
        self._version += 1
        replica.version = self._version

    def _unused_bit(self) -> int:
        used_bits = {replica.bit for replica in self.replicas.values()}
        bit = 1
        while bit in used_bits:
            bit <<= 1
        return bit


def _has_context_for(ticket: Ticket, replica: ReplicaState) -> bool:
    return ticket.request.min_context <= replica.info.limits.max_model_len


def _is_long_for_all(candidates: list[_Candidate]) -> bool:
    return not any(each.replica.is_short_prompt(each.uncached_tokens) for each in candidates)


def _could_decode(ticket: Ticket, candidate: _Candidate) -> bool:
    """Returns whether the replica would have room for the request once another has computed its prompt."""
    refusal = candidate.predict_refusal(ticket.request.min_context, 0, candidate.num_new_blocks)
    if refusal is not None:
        ticket.blocked_by = refusal
    return refusal in (None, "backlog") and not candidate.replica.has_waiting


def _best_with_room(ticket: Ticket, candidates: list[_Candidate], now_s: float) -> _Candidate | None:
    """A candidate's cost is its time to the first token, plus the time that it takes from other requests."""
    min_context = ticket.request.min_context
    likely: list[tuple[float, _Candidate]] = []
    # These may well refuse, and are tried only if none is likely to admit the request.
    doubtful: list[tuple[float, _Candidate]] = []
    max_tied_cost_s = inf
    for candidate in candidates:
        replica = candidate.replica
        uncached_tokens = candidate.uncached_tokens
        work_and_wait_s = replica.prefill_work_s(uncached_tokens) + candidate.match.wait_s
        # This is a part of the cost, so it is also a lower bound on it.
        if work_and_wait_s > max_tied_cost_s:
            continue

        has_just_refused = ticket.refused_at.get(replica.name) == replica.num_times_freed
        refusal = candidate.predict_refusal(min_context, uncached_tokens, candidate.num_new_blocks)
        if refusal is not None:
            ticket.blocked_by = refusal
            if has_just_refused or not _might_have_room(candidate, min_context):
                continue

        cost_s = replica.predict_first_token_s(uncached_tokens, now_s) + work_and_wait_s
        if refusal is not None or has_just_refused:
            doubtful.append((cost_s, candidate))
        else:
            likely.append((cost_s, candidate))
            max_tied_cost_s = min(max_tied_cost_s, _TIE_RATIO * cost_s)

    if not likely and not doubtful:
        return None
    return _cheapest(likely or doubtful, _trivial_prefix_tokens(ticket))


def _might_have_room(candidate: _Candidate, min_context: int) -> bool:
    """Cached blocks take no more room if another ingress's requests hold them. Only an offer can tell."""
    replica = candidate.replica
    if not replica.serves_other_ingresses:
        return False
    min_new_blocks = blocks_for(candidate.missing_tokens + GROWTH_TOKENS)
    min_new_blocks += replica.num_own_blocks(min_new_blocks, candidate.uncached_tokens)
    return candidate.predict_refusal(min_context, candidate.uncached_tokens, min_new_blocks) is None


def _cheapest(costs_s: list[tuple[float, _Candidate]], trivial_tokens: float) -> _Candidate:
    max_tied_cost_s = _TIE_RATIO * min(cost_s for cost_s, _ in costs_s)
    tied = [candidate for cost_s, candidate in costs_s if cost_s <= max_tied_cost_s]
    max_missing_tokens = min(each.missing_tokens for each in tied) + trivial_tokens
    best_cached = [each for each in tied if each.missing_tokens <= max_missing_tokens]
    return min(best_cached, key=lambda each: (each.replica.num_running, each.replica.last_new_prefix_version))


def _reason_for(ticket: Ticket, chosen: _Candidate, most_cached: _Candidate) -> Reason:
    trivial_tokens = _trivial_prefix_tokens(ticket)
    if chosen.match.fetch:
        return "fetched_prefix"
    if chosen.missing_tokens > most_cached.missing_tokens + trivial_tokens:
        return "spill"
    if ticket.request.length - chosen.missing_tokens > trivial_tokens:
        return "cached_prefix"
    return "least_loaded"


def _trivial_prefix_tokens(ticket: Ticket) -> float:
    return max(_TRIVIAL_PREFIX_TOKENS, ticket.request.length * _TRIVIAL_PREFIX_SHARE)
