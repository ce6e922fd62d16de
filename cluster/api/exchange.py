"""One HTTP request's replies, from admission to the last token, and the span that covers them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from time import monotonic, time
from typing import Any

from opentelemetry.trace import StatusCode

from cluster.api.errors import describe_error
from cluster.api.writer import Writer
from cluster.gateway.gateway import Gateway
from cluster.gateway.request_state import RequestContext
from cluster.generation.response import Delta, ResponseBuilder
from cluster.telemetry.spans import ResponseTrace
from cluster.telemetry.tracing import Tracing

# A batch of thousands of prompts must not fill the queue ahead of everyone else.
_PROMPTS_AT_ONCE = 128
# Of prompts on their way in. Hashing them holds up the ingress, and then the engine.
_TOKENS_AT_ONCE = 2**17
_TRACED_PROMPTS = 8
_BACKLOG = 8
_ID_CHARACTERS = 128


@dataclass(frozen=True, slots=True)
class Exchange:
    gateway: Gateway
    tracing: Tracing
    writer: Writer
    client: str
    arrived_s: float
    headers: Mapping[str, str]

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Every reply's deltas, each with its reply's index. The first comes on admission."""
        replies = self.writer.replies
        span = self.tracing.begin(
            f"{self.writer.operation} {self.writer.model}",
            self.headers,
            time() - (monotonic() - self.arrived_s),
            self._asked(),
        )
        queue: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        turns = asyncio.Semaphore(_PROMPTS_AT_ONCE)
        door = asyncio.Semaphore(max(_TOKENS_AT_ONCE // max(len(r.request.prompt) for r in replies), 1))
        prefilled = {reply.leader: asyncio.Event() for reply in replies if reply.leader}

        async def follow(index: int) -> None:
            reply = replies[index]
            if reply.leader:  # then its prompt's blocks are there to share
                await prefilled[reply.leader].wait()
            async with turns:
                trace = None
                if span.is_recording() and index < _TRACED_PROMPTS:
                    trace = ResponseTrace(self.tracing.tracer, span, index if len(replies) > 1 else None)
                caller = RequestContext(self.client, self.arrived_s, index > 0, trace)
                await door.acquire()
                is_entering = True
                try:
                    async with aclosing(self._generate(reply, caller)) as deltas:
                        async for delta in deltas:
                            queue.put_nowait((index, delta))
                            if is_entering:
                                door.release()
                                is_entering = False
                            if reply in prefilled and (reply.tokens or reply.finish):
                                prefilled[reply].set()
                except Exception as error:
                    queue.put_nowait(error)

        tasks: list[asyncio.Task[None]] = []
        unadmitted, unfinished = set(range(len(replies))), len(replies)
        try:
            with ExitStack() as queueing:
                if len(replies) > 1:
                    queueing.enter_context(self.gateway.queueing_batch())
                # The first prompt's admission stands for the batch's, which is never turned away half done.
                tasks.append(asyncio.create_task(follow(0)))
                while unfinished:
                    if isinstance(item := await queue.get(), Exception):
                        raise item
                    tasks += [asyncio.create_task(follow(i)) for i in range(len(tasks), len(replies))]
                    unadmitted.discard(item[0])
                    if not unadmitted:
                        queueing.close()
                    unfinished -= item[1].finish is not None
                    yield item
                    if queue.qsize() > _BACKLOG:  # after a slow reader, working it off would hold up others
                        await asyncio.sleep(0)
        except Exception as error:
            # An error's own words may quote the request, so only its kind is recorded.
            span.set_attribute("error.type", str(describe_error(error).status))
            span.set_status(StatusCode.ERROR)
            raise
        finally:
            try:
                await cancel(tasks)
            finally:
                span.set_attributes(self._answered())
                span.end()

    async def _generate(self, reply: ResponseBuilder, caller: RequestContext) -> AsyncGenerator[Delta, None]:
        """The last delta comes only once the reply has left its replica, and has passed its check."""
        flight = self.gateway.submit(reply.request, caller)
        try:
            while (delta := reply.advance(await flight.next())).finish is None:
                if delta.redirects:
                    self.gateway.resume_from(flight, reply.output)
                yield delta
        finally:
            self.gateway.release(flight, reply.finish)
        if reply.needs_check:
            await asyncio.to_thread(reply.check)
        yield delta

    def _asked(self) -> dict[str, Any]:
        sampling = self.writer.replies[0].request.sampling
        asked = {
            "gen_ai.operation.name": self.writer.operation,
            "gen_ai.provider.name": "headrace",
            "gen_ai.request.model": self.writer.model,
            "gen_ai.request.temperature": float(1 if sampling.temperature is None else sampling.temperature),
            "gen_ai.request.top_p": float(1 if sampling.top_p is None else sampling.top_p),
            "gen_ai.request.max_tokens": sampling.max_tokens and min(sampling.max_tokens, 2**63 - 1),
            "headrace.request_id": self.headers.get("x-request-id", "")[:_ID_CHARACTERS] or None,
        }
        return {name: value for name, value in asked.items() if value is not None}

    def _answered(self) -> dict[str, Any]:
        writer, usage = self.writer, self.writer.usage
        return {
            "gen_ai.response.id": writer.id,
            "gen_ai.response.model": writer.model,
            "gen_ai.response.finish_reasons": sorted({reply.finish or "abort" for reply in writer.replies}),
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        }


async def cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
