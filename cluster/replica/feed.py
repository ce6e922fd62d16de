"""What one ingress has yet to hear from a replica, and when to tell it."""

import asyncio
from contextlib import suppress
from time import monotonic

from cluster.protocol import Report
from engine.core.events import Update

# Each update costs the ingress and the HTTP proxy a message. A fast engine with many streams would outrun
# them, so its tokens are sent a few at a time. A lone stream, or a slow pass, never waits.
_GAP_PER_UPDATE_S = 0.0005
_LONGEST_GAP_S = 0.04


class Feed:
    def __init__(self, first: Report, max_itl_s: float | None) -> None:
        self.requests: set[str] = set()
        self.traced: set[str] = set()
        self.queued = 0.0
        self._longest_gap_s = min(_LONGEST_GAP_S, (max_itl_s or 1) / 2)
        self._report = first
        self._updates: dict[str, Update] = {}
        self._sent_s = 0.0
        self._news, self._urgent = asyncio.Event(), asyncio.Event()
        self._news.set()

    def forget(self, request_id: str) -> None:
        self.requests.discard(request_id)
        self.traced.discard(request_id)

    def add(self, news: Report) -> None:
        """Take this ingress's part of the replica's news."""
        report, requests = self._report, self.requests
        report.load = news.load
        for digest, cached in news.cache_changes.items():
            if report.cache_changes.pop(digest, None) is None:  # else it undoes one that was never sent
                report.cache_changes[digest] = cached
        for each in news.passes:
            if not (self.traced.isdisjoint(each.prefills) and self.traced.isdisjoint(each.decodes)):
                report.passes.append(each)
            if not requests.isdisjoint(each.prefills):
                self._urgent.set()
        for request_id in requests.intersection(news.verdicts):
            report.verdicts[request_id] = news.verdicts[request_id]
            self._urgent.set()
            if news.verdicts[request_id] is not None:
                self.forget(request_id)
        for update in news.updates:
            if (request_id := update.request_id) in requests:
                earlier = self._updates.get(request_id)
                self._updates[request_id] = update if earlier is None else earlier.followed_by(update)
                if update.is_last:
                    self.forget(request_id)
                    self._urgent.set()
        self._news.set()

    async def next(self, heartbeat_s: float) -> Report:
        """Returns within the heartbeat, if only to say that nothing has changed."""
        await _wait(self._news, heartbeat_s)
        gap_s = _GAP_PER_UPDATE_S * len(self._updates) if self.requests else _LONGEST_GAP_S
        await _wait(self._urgent, self._sent_s + min(gap_s, self._longest_gap_s) - monotonic())
        self._news.clear()
        self._urgent.clear()
        report, self._report = self._report, Report(self._report.load)
        report.updates, self._updates = list(self._updates.values()), {}
        self._sent_s = monotonic()
        return report


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    if timeout_s > 0 and not event.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()
