"""Collects the part of a replica's reports that one ingress needs, and decides when to send it.

Each request's output costs the ingress and the HTTP proxy one message, and a fast engine with many
streams would outrun them. So tokens are coalesced: they are flushed at an interval of 1 ms for each
request that has unsent tokens, up to 40 ms. A request's first and last tokens are sent at once.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from cluster.protocol import Report
from engine.core.events import RequestOutput

_FLUSH_INTERVAL_PER_REQUEST_S = 0.001
_MAX_FLUSH_INTERVAL_S = 0.04
# Coalescing may use this share of --max-itl.
_MAX_SHARE_OF_ITL = 1 / 4
# The first report after the flush deadline triggers the flush. If that report is late because its
# forward pass is long, a timer flushes this long after the deadline.
_FLUSH_TIMER_DELAY_S = 0.01


class ReportStream:
    def __init__(self, first_report: Report, max_itl_s: float | None) -> None:
        self.request_ids: set[str] = set()
        self.traced_ids: set[str] = set()
        self.pin_ids: set[str] = set()
        self.queue_share = 0.0
        """This replica's share of the requests that wait at the ingress."""
        self._max_flush_interval_s = _MAX_FLUSH_INTERVAL_S
        if max_itl_s is not None:
            self._max_flush_interval_s = min(_MAX_FLUSH_INTERVAL_S, _MAX_SHARE_OF_ITL * max_itl_s)
        self._unsent_report = first_report
        self._coalesced_outputs: dict[str, RequestOutput] = {}
        self._last_flush_s = 0.0
        self._has_unsent = asyncio.Event()
        self._has_unsent.set()
        self._send_now = asyncio.Event()

    def forget(self, request_id: str) -> None:
        self.request_ids.discard(request_id)
        self.traced_ids.discard(request_id)

    def add(self, report: Report) -> None:
        """Adds what concerns this ingress in one of the replica's reports."""
        unsent = self._unsent_report
        unsent.load = report.load
        unsent.cache_changes.add(report.cache_changes)
        for pin_id in self.pin_ids.intersection(report.pin_grants):
            unsent.pin_grants[pin_id] = report.pin_grants[pin_id]

        prefilled_ids = set()
        for forward_pass in report.passes:
            prefilled_ids |= self.request_ids.intersection(forward_pass.prefills)
            if self.traced_ids and not self.traced_ids.isdisjoint(forward_pass.request_ids):
                unsent.passes.append(forward_pass)

        for request_id in self.request_ids.intersection(report.admissions):
            refusal = report.admissions[request_id]
            unsent.admissions[request_id] = refusal
            if refusal is not None:
                self.forget(request_id)

        for output in report.outputs:
            if output.request_id in self.request_ids:
                self._add_output(output, is_first=output.request_id in prefilled_ids)

        self._has_unsent.set()
        is_urgent = prefilled_ids or unsent.admissions or unsent.outputs or unsent.pin_grants
        if is_urgent or monotonic() >= self._flush_deadline_s():
            self._send_now.set()

    async def next(self, heartbeat_s: float) -> Report:
        """Waits for the next report to send. After `heartbeat_s` it returns one even if it is empty."""
        await _wait(self._has_unsent, heartbeat_s)
        await _wait(self._send_now, self._flush_deadline_s() + _FLUSH_TIMER_DELAY_S - monotonic())
        self._send_now.clear()

        report = self._unsent_report
        self._unsent_report = Report(report.load)
        if monotonic() >= self._flush_deadline_s():
            report.outputs += self._coalesced_outputs.values()
            self._coalesced_outputs = {}
            self._last_flush_s = monotonic()
        if not self._coalesced_outputs:
            self._has_unsent.clear()
        return report

    def _add_output(self, output: RequestOutput, is_first: bool) -> None:
        if earlier := self._coalesced_outputs.pop(output.request_id, None):
            output = earlier.followed_by(output)
        if output.is_last:
            self.forget(output.request_id)
        if is_first or output.is_last:
            self._unsent_report.outputs.append(output)
        else:
            self._coalesced_outputs[output.request_id] = output

    def _flush_deadline_s(self) -> float:
        interval_s = self._max_flush_interval_s
        if self._coalesced_outputs:
            interval_s = min(interval_s, _FLUSH_INTERVAL_PER_REQUEST_S * len(self._coalesced_outputs))
        return self._last_flush_s + interval_s


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    if timeout_s > 0 and not event.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()
