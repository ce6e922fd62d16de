"""Generates a request's replies and sends them, whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from time import time

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from cluster.api.errors import describe_error, error_response
from cluster.api.formats import Format, Json, usage
from cluster.api.schemas import Body
from cluster.backend import Backend
from cluster.text.reply import Delta, Reply
from engine.core.errors import HeadraceError

# A batch of thousands of prompts must not fill the queue ahead of everyone else.
_PROMPTS_AT_ONCE = 128


class GeneratedResponse(Response):
    """Generation runs only while the client is connected, even if nothing has been sent to it yet."""

    def __init__(
        self, backend: Backend, model: str, body: Body, form: Format, replies: Sequence[Reply]
    ) -> None:
        super().__init__()
        self._backend = backend
        self._body = body
        self._form = form
        self._replies = replies
        self._envelope = {
            "id": f"{form.id_prefix}-{replies[0].request.id}",
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._send_stream(send) if self._body.stream else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(answer), asyncio.create_task(_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await _cancel(tasks)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._deltas():
                pass
        except HeadraceError as error:
            response = error_response(error)
        else:
            choices = [self._form.whole(index, reply.whole) for index, reply in enumerate(self._replies)]
            response = JSONResponse(self._envelope | {"choices": choices, "usage": usage(self._replies)})
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async with aclosing(self._events()) as events:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(
                send
            )

    async def _events(self) -> AsyncGenerator[str, None]:
        def chunks(choices: list[Json]) -> str:
            return "".join(_event(self._envelope | {"choices": [choice]}) for choice in choices)

        if opening := chunks(self._form.opening()):
            yield opening
        try:
            async with aclosing(self._deltas()) as deltas:
                async for index, delta in deltas:
                    if events := chunks(self._form.chunks(index, delta)):
                        yield events
            if self._body.stream_options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": usage(self._replies)})
        except HeadraceError as error:
            yield _event(describe_error(error)[1])
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Every reply's deltas as they come, each with its reply's index."""
        queue: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        turns = asyncio.Semaphore(_PROMPTS_AT_ONCE)

        async def follow(index: int, reply: Reply) -> None:
            try:
                async with turns, aclosing(self._backend.generate(reply.request)) as updates:
                    while reply.finish is None:
                        queue.put_nowait((index, reply.advance(await anext(updates))))
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(follow(index, reply)) for index, reply in enumerate(self._replies)]
        try:
            unfinished = len(tasks)
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item[1].finish is not None
                yield item
        finally:
            await _cancel(tasks)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
