"""Sends an exchange's replies, whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import aclosing
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster.api.errors import error_response
from cluster.api.exchange import Exchange, cancel
from cluster.api.writer import Writer, encoded
from cluster.generation.response import Delta
from cluster.validation import Json
from engine.core.errors import HeadraceError

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Delivery(Response):
    """Generation runs only while the client is connected, even if nothing has been sent to it yet."""

    def __init__(self, exchange: Exchange, stream: bool, heartbeat_s: float) -> None:
        super().__init__()
        self._exchange, self._writer = exchange, exchange.writer
        self._streams, self._heartbeat_s = stream, heartbeat_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _Stream(self._writer, send)
        work = [self._answer(stream, scope, receive, send), _disconnect(receive)]
        if self._streams:
            work.append(stream.keep_alive(self._heartbeat_s))
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await cancel(tasks)

    async def _answer(self, stream: "_Stream", scope: Scope, receive: Receive, send: Send) -> None:
        """A stream's status line waits for admission or the first heartbeat, so it can still be a 429."""
        writer = self._writer
        try:
            async with aclosing(self._exchange.deltas()) as deltas:
                if self._streams:
                    async for index, delta in deltas:
                        await stream.write(index, delta)
                    await stream.end(None)
                    return
                async for _ in deltas:
                    pass
            is_laborious = len(writer.replies) > 1 or writer.is_laborious(0, writer.replies[0].whole)
            body = await asyncio.to_thread(self._whole) if is_laborious else self._whole()
            response = Response(body, media_type="application/json")
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.exception("A request failed")
            if stream.has_begun:
                await stream.end(error)
                return
            stream.has_ended = True
            response = error_response(scope, error)
        await response(scope, receive, send)

    def _whole(self) -> bytes:
        return encoded(self._writer.whole())


class _Stream:
    """Events are made and sent under one lock, so that a heartbeat never comes out of turn."""

    def __init__(self, writer: Writer, send: Send) -> None:
        self.has_begun = self.has_ended = False
        self._writer, self._send = writer, send
        self._lock = asyncio.Lock()
        self._sent_s = monotonic()

    async def write(self, index: int, delta: Delta) -> None:
        writer = self._writer
        async with self._lock:
            await self._begin()
            if writer.is_laborious(index, delta):
                await self._put(await asyncio.to_thread(lambda: writer.framed(writer.events(index, delta))))
            else:
                await self._put(writer.framed(writer.events(index, delta)))

    async def end(self, error: Exception | None) -> None:
        async with self._lock:
            self.has_ended = True
            events: Iterable[Json] = self._writer.failure(error) if error else self._writer.closing()
            await self._send(
                {"type": "http.response.body", "body": self._writer.framed(events) + self._writer.ending}
            )

    async def keep_alive(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s if self.has_ended else self._sent_s + interval_s - monotonic())
            async with self._lock:
                if not self.has_ended and monotonic() >= self._sent_s + interval_s:
                    await self._begin()
                    await self._put(self._writer.framed(self._writer.heartbeat()) or b": keep-alive\n\n")

    async def _begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
            await self._put(self._writer.framed(self._writer.opening()))

    async def _put(self, data: bytes) -> None:
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._sent_s = monotonic()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
