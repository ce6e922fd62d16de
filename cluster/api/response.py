"""Sends an exchange's replies, whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from time import time

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from cluster.api.errors import describe_error, error_response
from cluster.api.exchange import Exchange, cancel
from cluster.api.formats import Format, Json, usage
from cluster.api.schemas import Body
from cluster.text.reply import Delta
from engine.core.errors import HeadraceError

_Deltas = AsyncIterator[tuple[int, Delta]]


class GeneratedResponse(Response):
    """Generation runs only while the client is connected, even if nothing has been sent to it yet."""

    def __init__(self, exchange: Exchange, body: Body, form: Format) -> None:
        super().__init__()
        self._exchange = exchange
        self._replies = exchange.replies
        self._body = body
        self._form = form
        self._envelope = {
            "id": exchange.response_id,
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time()),
            "model": exchange.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [
            asyncio.create_task(each) for each in (self._answer(scope, receive, send), _disconnect(receive))
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await cancel(tasks)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A stream's status line waits for admission, so that it can still be a 429."""
        async with aclosing(self._exchange.deltas()) as deltas:
            try:
                if self._body.stream:
                    await self._stream(await anext(deltas), deltas, send)
                    return
                response = await self._whole(deltas)
            except HeadraceError as error:
                response = error_response(error)
        await response(scope, receive, send)

    async def _whole(self, deltas: _Deltas) -> Response:
        async for _ in deltas:
            pass
        choices = [self._form.whole(index, reply.whole) for index, reply in enumerate(self._replies)]
        return JSONResponse(self._envelope | {"choices": choices, "usage": usage(self._replies)})

    async def _stream(self, first: tuple[int, Delta], rest: _Deltas, send: Send) -> None:
        async with aclosing(self._events(first, rest)) as events:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(
                send
            )

    async def _events(self, first: tuple[int, Delta], rest: _Deltas) -> AsyncGenerator[str, None]:
        def chunks(choices: list[Json]) -> str:
            return "".join(_event(self._envelope | {"choices": [choice]}) for choice in choices)

        if opening := chunks(self._form.opening() + self._form.chunks(*first)):
            yield opening
        try:
            async for index, delta in rest:
                if events := chunks(self._form.chunks(index, delta)):
                    yield events
            if self._body.stream_options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": usage(self._replies)})
        except HeadraceError as error:
            yield _event(describe_error(error)[1])
        yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
