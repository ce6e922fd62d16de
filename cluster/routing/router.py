"""Picks the replica that should give a request its first token soonest."""

import sys
from dataclasses import dataclass
from itertools import count
from math import inf
from operator import attrgetter
from typing import Literal, NamedTuple

from cluster.protocol import Report
from cluster.routing.caches import Caches, Fetch, Supply
from cluster.routing.replica_state import Claim, ReplicaState
from cluster.routing.ticket import Ticket
from engine.core.capacity import GROWTH_TOKENS, wanted_blocks
from engine.core.plan import BLOCK_TOKENS, blocks_for

Reason = Literal["cached_prefix", "fetched_prefix", "least_loaded", "spill", "reserved"]

# Predictions this close are a tie, which goes to the cache, then to the lighter load.
_TIE = 1.25
# Every chat begins with the same few blocks of template, which must not draw all of them to one replica.
_TRIVIAL_TOKENS, _TRIVIAL_SHARE = 2 * BLOCK_TOKENS, 1 / 8


class _Fit(NamedTuple):
    """What a request would take from a replica."""

    view: ReplicaState
    missing_tokens: int
    """Those that it does not have itself."""
    uncached_tokens: int
    """Those that it would compute."""
    blocks: int
    supply: Supply


@dataclass(frozen=True, slots=True)
class Placement:
    ticket: Ticket
    replica: str
    reason: Reason
    cached_tokens: int
    first_token_s: float
    """Predicted."""
    fetch: Fetch | None
    """To be made before the offer."""


class Router:
    def __init__(self) -> None:
        self.views: dict[str, ReplicaState] = {}
        self.caches = Caches()
        self._version = 0

    def observe(self, name: str, report: Report, now_s: float) -> list[Ticket]:
        """Returns the tickets that the replica refused."""
        if report.info is not None:
            taken = {view.bit for view in self.views.values()}
            bit = next(1 << n for n in count() if 1 << n not in taken)
            self.views[name] = ReplicaState(name, bit, report.info, report.load)
        view = self.views[name]
        view.observe(report.load, now_s)
        self._touch(view)
        self.caches.observe(view, report.cache_changes)
        refused = []
        for request_id, refusal in report.admissions.items():
            view.settle(request_id)
            if refusal is not None and (ticket := view.tickets.get(request_id)):
                self.release(ticket)
                ticket.blocked_by, ticket.refused_at[name], ticket.seen_version = refusal, view.eased, -1
                refused.append(ticket)
        return refused

    def forget(self, name: str) -> list[Ticket]:
        """Returns the tickets that were on the replica."""
        view = self.views.pop(name)
        self.caches.forget(view)
        for ticket in view.tickets.values():
            ticket.replica = None
        return list(view.tickets.values())

    def release(self, ticket: Ticket) -> None:
        if ticket.replica is not None:
            view, ticket.replica = self.views[ticket.replica], None
            del view.tickets[ticket.id]
            view.settle(ticket.id)
            self.caches.release(view, ticket.hashes)

    def place(self, ticket: Ticket, now_s: float) -> Placement | None:
        """On the best replica that has room. If none has, the ticket says what it lacks.

        A long prompt goes to the prefill pool, if there is one, and only while its reply would find room too.
        """
        decoders, prefillers = self._pools(ticket)
        if not prefillers:
            decoders = [view for view in decoders if view.version > ticket.seen_version]
        ticket.seen_version = self._version
        fits = self._fits(ticket, decoders)
        if prefillers and _is_long(fits):
            if not any(self._could_decode(ticket, fit) for fit in fits):
                return None
            fits = self._fits(ticket, prefillers)
        if (best := self._best(ticket, fits, now_s)) is None:
            return None

        length, trivial = ticket.request.length, _trivial_tokens(ticket)
        reason: Reason = "cached_prefix" if length - best.missing_tokens > trivial else "least_loaded"
        if best.supply.fetch:
            reason = "fetched_prefix"
        elif best.missing_tokens > fits[0].missing_tokens + trivial:
            reason = "spill"
        return self._take(ticket, best, reason, now_s)

    def reserve(self, ticket: Ticket, now_s: float) -> Placement | None:
        """On the replica that is nearest to having room, which will admit nobody else meanwhile."""
        views, prefillers = self._pools(ticket)
        if prefillers and _is_long(self._fits(ticket, views)):
            views = prefillers
        context = ticket.request.min_context
        views = [view for view in views if not view.is_blocked and context <= view.info.limits.max_model_len]
        if not (fits := self._fits(ticket, views)):
            return None
        best = min(fits, key=lambda fit: max(fit.blocks - fit.view.spare_blocks, 0))
        return self._take(ticket, best, "reserved", now_s)

    def _pools(self, ticket: Ticket) -> tuple[list[ReplicaState], list[ReplicaState]]:
        """The replicas that could take the request, and those that could take only its prompt."""
        views = [view for view in self.views.values() if ticket.arrived_s < view.closed_s]
        decoders = [view for view in views if not view.info.prefill_only]
        if ticket.request.output or len(decoders) == len(views):
            return decoders, []
        names, context = {view.info.kv_fingerprint for view in decoders}, ticket.request.min_context
        cards = ((view, view.info) for view in views if view.info.prefill_only)
        return decoders, [
            v for v, info in cards if info.kv_fingerprint in names and context <= info.limits.max_model_len
        ]

    def _could_decode(self, ticket: Ticket, fit: _Fit) -> bool:
        refusal = fit.view.refusal(ticket.request.min_context, 0, fit.blocks, fit.blocks + fit.supply.shared)
        ticket.blocked_by = refusal or ticket.blocked_by
        return refusal in (None, "backlog")

    def _best(self, ticket: Ticket, fits: list[_Fit], now_s: float) -> _Fit | None:
        context = ticket.request.min_context
        roomy: list[tuple[float, _Fit]] = []
        doubtful: list[tuple[float, _Fit]] = []
        tied_s = inf
        for fit in fits:
            view, _, uncached, blocks, supply = fit
            min_s = view.work_s(uncached) + supply.wait_s
            if min_s > tied_s:  # it cannot win, whatever its load
                continue
            just_refused, all_blocks = ticket.refused_at.get(view.name) == view.eased, blocks + supply.shared
            if refusal := view.refusal(context, uncached, blocks, all_blocks):
                ticket.blocked_by = refusal
                # Cached blocks cost nothing if another ingress's requests hold them. Only asking will tell.
                own_blocks = blocks_for(fit.missing_tokens + GROWTH_TOKENS) + view.info.state_blocks
                if (
                    just_refused
                    or not view.is_shared
                    or view.refusal(context, uncached, own_blocks, all_blocks)
                ):
                    continue
            cost_s = view.first_token_s(uncached, now_s) + min_s
            if refusal or just_refused:
                doubtful.append((cost_s, fit))
            else:
                roomy.append((cost_s, fit))
                tied_s = min(tied_s, _TIE * cost_s)
        return _choose(roomy or doubtful, _trivial_tokens(ticket)) if roomy or doubtful else None

    def _fits(self, ticket: Ticket, views: list[ReplicaState]) -> list[_Fit]:
        """The most cached first."""
        if not views:
            return []
        request, fits = ticket.request, []
        length, max_tokens = request.length, request.sampling.max_tokens
        max_length = len(request.prompt) + (sys.maxsize if max_tokens is None else max_tokens)
        wanted = {False: wanted_blocks(length, max_length), True: blocks_for(length)}  # by `prefill_only`
        for view, supply in zip(views, self.caches.supplies(ticket, views, self.views.values()), strict=True):
            missing, uncached = length - supply.local * BLOCK_TOKENS, length - supply.blocks * BLOCK_TOKENS
            blocks = min(wanted[view.info.prefill_only], view.context_blocks) - supply.shared
            blocks += view.info.state_blocks
            fits.append(_Fit(view, missing, uncached, blocks, supply))
        return sorted(fits, key=attrgetter("missing_tokens"))

    def _take(self, ticket: Ticket, fit: _Fit, reason: Reason, now_s: float) -> Placement:
        view, _, uncached, blocks, supply = fit
        cached, first_token_s = ticket.request.length - uncached, view.first_token_s(uncached, now_s)
        view.tickets[ticket.id], ticket.replica = ticket, view.name
        view.claim(ticket.id, Claim(uncached, blocks, hold=reason == "reserved"), now_s)
        self.caches.use(view, ticket.hashes)
        self._touch(view)
        if reason != "cached_prefix":
            view.chosen = self._version
        return Placement(ticket, view.name, reason, cached, first_token_s + supply.wait_s, supply.fetch)

    def _touch(self, view: ReplicaState) -> None:
        view.version = self._version = self._version + 1


def _trivial_tokens(ticket: Ticket) -> float:
    return max(_TRIVIAL_TOKENS, ticket.request.length * _TRIVIAL_SHARE)


def _is_long(fits: list[_Fit]) -> bool:
    """For every replica that could decode its reply."""
    return not any(fit.view.is_short(fit.uncached_tokens) for fit in fits)


def _choose(costs_s: list[tuple[float, _Fit]], trivial_tokens: float) -> _Fit:
    tied_s = _TIE * min(cost_s for cost_s, _ in costs_s)
    tied = [fit for cost_s, fit in costs_s if cost_s <= tied_s]
    max_tokens = min(fit.missing_tokens for fit in tied) + trivial_tokens
    return min(
        (fit for fit in tied if fit.missing_tokens <= max_tokens),
        key=lambda fit: (fit.view.running, fit.view.chosen),
    )
