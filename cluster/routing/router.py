"""Picks the replica that should give a request its first token soonest."""

from dataclasses import dataclass
from itertools import count
from math import inf
from operator import attrgetter
from typing import Literal, NamedTuple

from cluster.protocol import Report
from cluster.routing.prefixes import PrefixIndex
from cluster.routing.ticket import Ticket
from cluster.routing.view import Claim, View
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.scheduling.admission import GROWTH_TOKENS

Reason = Literal["cached_prefix", "least_loaded", "spill", "reserved"]

# Predictions this close are a tie, which goes to the cache, then to the lighter load.
_TIE = 1.25
# Every chat begins with the same few blocks of template, which must not draw all of them to one replica.
_TRIVIAL_TOKENS, _TRIVIAL_SHARE = 2 * BLOCK_TOKENS, 1 / 8


class _Fit(NamedTuple):
    """What a request would take from a replica."""

    view: View
    uncached_tokens: int
    blocks: int


@dataclass(frozen=True, slots=True)
class Placement:
    ticket: Ticket
    replica: str
    reason: Reason
    cached_tokens: int
    first_token_s: float
    """Predicted."""


class Router:
    def __init__(self) -> None:
        self.views: dict[str, View] = {}
        self._version = 0
        self._cached = PrefixIndex()
        # The prompts of requests in flight. Their blocks are cached or soon will be, and are free to share.
        self._in_use = PrefixIndex()

    def observe(self, name: str, report: Report, now_s: float) -> list[Ticket]:
        """Returns the tickets that the replica refused."""
        if report.card is not None:
            taken = {view.bit for view in self.views.values()}
            bit = next(1 << n for n in count() if 1 << n not in taken)
            self.views[name] = View(name, bit, report.card, report.load)
        view = self.views[name]
        view.observe(report.load, now_s)
        self._touch(view)
        if changes := report.cache_changes:
            self._cached.add(view.bit, (digest for digest, cached in changes.items() if cached))
            self._cached.remove(view.bit, (digest for digest, cached in changes.items() if not cached))
        refused = []
        for request_id, refusal in report.verdicts.items():
            view.settle(request_id)
            if refusal is not None and (ticket := view.tickets.get(request_id)):
                self.release(ticket)
                ticket.blocked_by, ticket.refused_at[name], ticket.seen_version = refusal, view.eased, -1
                refused.append(ticket)
        return refused

    def forget(self, name: str) -> list[Ticket]:
        """Returns the tickets that were on the replica."""
        view = self.views.pop(name)
        self._cached.drop(view.bit)
        self._in_use.drop(view.bit)
        for ticket in view.tickets.values():
            ticket.replica = None
        return list(view.tickets.values())

    def release(self, ticket: Ticket) -> None:
        if ticket.replica is not None:
            view, ticket.replica = self.views[ticket.replica], None
            del view.tickets[ticket.id]
            view.settle(ticket.id)
            self._in_use.remove(view.bit, ticket.hashes)

    def place(self, ticket: Ticket, now_s: float) -> Placement | None:
        """On the best replica that has room. If none has, the ticket says what it lacks."""
        views = [
            v
            for v in self.views.values()
            if v.version > ticket.seen_version and ticket.arrived_s < v.closed_s
        ]
        ticket.seen_version = self._version
        fits, length, context = self._fits(ticket, views), ticket.request.length, ticket.request.least_context
        roomy: dict[_Fit, float] = {}
        doubtful: dict[_Fit, float] = {}
        tied_s = inf
        for fit in fits:
            view, uncached, blocks = fit
            if view.work_s(uncached) > tied_s:  # it cannot win, whatever its load
                continue
            just_refused = ticket.refused_at.get(view.name) == view.eased
            if refusal := view.refusal(context, uncached, blocks):
                ticket.blocked_by = refusal
                # Cached blocks cost nothing if another ingress's requests hold them. Only asking will tell.
                own_blocks = blocks_for(uncached + GROWTH_TOKENS)
                if just_refused or not view.is_shared or view.refusal(context, uncached, own_blocks):
                    continue
            cost_s = view.first_token_s(uncached, now_s) + view.work_s(uncached)
            if refusal or just_refused:
                doubtful[fit] = cost_s
            else:
                roomy[fit], tied_s = cost_s, min(tied_s, _TIE * cost_s)
        if not (roomy or doubtful):
            return None

        trivial = max(_TRIVIAL_TOKENS, length * _TRIVIAL_SHARE)
        best = _choose(roomy or doubtful, trivial)
        reason: Reason = "cached_prefix" if length - best.uncached_tokens > trivial else "least_loaded"
        if best.uncached_tokens > fits[0].uncached_tokens + trivial:
            reason = "spill"
        return self._take(ticket, best, reason, now_s)

    def reserve(self, ticket: Ticket, now_s: float) -> Placement | None:
        """On the replica that is nearest to having room, which will admit nobody else meanwhile."""
        views = [
            view
            for view in self.views.values()
            if not view.is_blocked
            and ticket.arrived_s < view.closed_s
            and ticket.request.least_context <= view.card.limits.max_model_len
        ]
        if not (fits := self._fits(ticket, views)):
            return None
        best = min(fits, key=lambda fit: max(fit.blocks - fit.view.spare_blocks, 0))
        return self._take(ticket, best, "reserved", now_s)

    def _fits(self, ticket: Ticket, views: list[View]) -> list[_Fit]:
        """The most cached first."""
        if not views:
            return []
        request, among = ticket.request, sum([view.bit for view in views])
        cached, in_use = (index.match(ticket.hashes, among) for index in (self._cached, self._in_use))
        length, max_tokens = request.length, request.sampling.max_tokens
        growth = GROWTH_TOKENS if max_tokens is None else max(max_tokens - len(request.output) - 1, 0)
        wanted_blocks, fits = blocks_for(length + min(growth, GROWTH_TOKENS)), []
        for view in views:
            shared = in_use.get(view.bit, 0)
            uncached = length - max(cached.get(view.bit, 0), shared) * BLOCK_TOKENS
            fits.append(_Fit(view, uncached, min(wanted_blocks, view.context_blocks) - shared))
        return sorted(fits, key=attrgetter("uncached_tokens"))

    def _take(self, ticket: Ticket, fit: _Fit, reason: Reason, now_s: float) -> Placement:
        view, uncached, blocks = fit
        cached, first_token_s = ticket.request.length - uncached, view.first_token_s(uncached, now_s)
        view.tickets[ticket.id], ticket.replica = ticket, view.name
        view.claim(ticket.id, Claim(uncached, blocks, hold=reason == "reserved"), now_s)
        self._in_use.add(view.bit, ticket.hashes)
        self._touch(view)
        if reason != "cached_prefix":
            view.chosen = self._version
        return Placement(ticket, view.name, reason, cached, first_token_s)

    def _touch(self, view: View) -> None:
        view.version = self._version = self._version + 1


def _choose(costs_s: dict[_Fit, float], trivial_tokens: float) -> _Fit:
    tied_s = _TIE * min(costs_s.values())
    tied = [fit for fit, cost_s in costs_s.items() if cost_s <= tied_s]
    most_tokens = min(fit.uncached_tokens for fit in tied) + trivial_tokens
    return min(
        (fit for fit in tied if fit.uncached_tokens <= most_tokens),
        key=lambda fit: (fit.view.running, fit.view.chosen),
    )
