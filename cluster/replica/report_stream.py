"""What one ingress has yet to hear from a replica, and when to tell it."""

import asyncio
from contextlib import suppress
from time import monotonic

from cluster.protocol import Report
from engine.core.events import RequestOutput

# Each update costs the ingress and the HTTP proxy a message. A fast engine with many streams would outrun
# them, so its tokens are sent a few at a time. First and last tokens never wait, nor do those of a slow pass.
_GAP_PER_UPDATE_S = 0.001
_LONGEST_GAP_S = 0.04
# A gap normally ends with the next pass's news. This covers a pass that turns out long.
_GRACE_S = 0.01


class ReportStream:
    def __init__(self, first: Report, max_itl_s: float | None) -> None:
        self.requests: set[str] = set()
        self.traced: set[str] = set()
        self.leases: set[str] = set()
        self.queued = 0.0
        self._longest_gap_s = min(_LONGEST_GAP_S, (max_itl_s or 1) / 4)
        self._report = first
        self._withheld: dict[str, RequestOutput] = {}
        self._flushed_s = 0.0
        self._news, self._due = asyncio.Event(), asyncio.Event()
        self._news.set()

    def forget(self, request_id: str) -> None:
        self.requests.discard(request_id)
        self.traced.discard(request_id)

    def add(self, news: Report) -> None:
        """Take this ingress's part of the replica's news."""
        report, requests = self._report, self.requests
        report.load = news.load
        report.cache_changes.add(news.cache_changes)
        report.pin_grants |= {key: granted for key, granted in news.pin_grants.items() if key in self.leases}
        prefilled = {request_id for each in news.passes for request_id in each.prefills} & requests
        for each in news.passes:
            if self.traced and not self.traced.isdisjoint(each.request_ids):
                report.passes.append(each)
        for request_id in requests.intersection(news.admissions):
            report.admissions[request_id] = news.admissions[request_id]
            if news.admissions[request_id] is not None:
                self.forget(request_id)
        for update in news.outputs:
            if (request_id := update.request_id) in requests:
                if earlier := self._withheld.pop(request_id, None):
                    update = earlier.followed_by(update)
                if update.is_last:
                    self.forget(request_id)
                if update.is_last or request_id in prefilled:
                    report.outputs.append(update)
                else:
                    self._withheld[request_id] = update
        self._news.set()
        urgent = prefilled or report.admissions or report.outputs or report.pin_grants
        if urgent or monotonic() >= self._gap_ends_s():
            self._due.set()

    async def next(self, heartbeat_s: float) -> Report:
        """Returns within the heartbeat, if only to say that nothing has changed."""
        await _wait(self._news, heartbeat_s)
        await _wait(self._due, self._gap_ends_s() + _GRACE_S - monotonic())
        self._due.clear()
        report, self._report = self._report, Report(self._report.load)
        if monotonic() >= self._gap_ends_s():
            report.outputs += self._withheld.values()
            self._withheld, self._flushed_s = {}, monotonic()
        if not self._withheld:
            self._news.clear()
        return report

    def _gap_ends_s(self) -> float:
        gap_s = _GAP_PER_UPDATE_S * len(self._withheld) if self._withheld else _LONGEST_GAP_S
        return self._flushed_s + min(gap_s, self._longest_gap_s)


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    if timeout_s > 0 and not event.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()
