"""One HTTP request's replies, from admission to the last token, and the span that covers them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from time import monotonic, time
from typing import Any

from opentelemetry.trace import StatusCode

from cluster.api.errors import describe_error
from cluster.gateway.flight import Caller
from cluster.gateway.gateway import Gateway
from cluster.telemetry.spans import ReplyTrace
from cluster.telemetry.tracing import Tracing
from cluster.text.reply import Delta, Reply

# A batch of thousands of prompts must not fill the queue ahead of everyone else.
_PROMPTS_AT_ONCE = 128
_TRACED_PROMPTS = 8


@dataclass(frozen=True, slots=True)
class Exchange:
    gateway: Gateway
    tracing: Tracing
    operation: str
    model: str
    response_id: str
    replies: Sequence[Reply]
    client: str
    arrived_s: float
    headers: Mapping[str, str]

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Every reply's deltas, each with its reply's index. The first comes on admission."""
        span = self.tracing.begin(
            f"{self.operation} {self.model}",
            self.headers,
            time() - (monotonic() - self.arrived_s),
            self._asked(),
        )
        queue: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        turns = asyncio.Semaphore(_PROMPTS_AT_ONCE)

        async def follow(index: int) -> None:
            async with turns:
                trace = None
                if span.is_recording() and index < _TRACED_PROMPTS:
                    trace = ReplyTrace(self.tracing.tracer, span, index if len(self.replies) > 1 else None)
                reply, caller = self.replies[index], Caller(self.client, self.arrived_s, index > 0, trace)
                flight = self.gateway.take_off(reply.request, caller)
                try:
                    while reply.finish is None:
                        queue.put_nowait((index, reply.advance(await flight.next())))
                except Exception as error:
                    queue.put_nowait(error)
                finally:
                    self.gateway.land(flight, reply.finish)

        tasks: list[asyncio.Task[None]] = []
        unadmitted, unfinished = set(range(len(self.replies))), len(self.replies)
        try:
            with ExitStack() as queueing:
                if len(self.replies) > 1:
                    queueing.enter_context(self.gateway.queueing_batch())
                # The first prompt's admission stands for the batch's, which is never turned away half done.
                tasks.append(asyncio.create_task(follow(0)))
                while unfinished:
                    if isinstance(item := await queue.get(), Exception):
                        raise item
                    tasks += [asyncio.create_task(follow(i)) for i in range(len(tasks), len(self.replies))]
                    unadmitted.discard(item[0])
                    if not unadmitted:
                        queueing.close()
                    unfinished -= item[1].finish is not None
                    yield item
        except Exception as error:
            # An error's own words may quote the request, so only its kind is recorded.
            span.set_attribute("error.type", str(describe_error(error)[0]))
            span.set_status(StatusCode.ERROR)
            raise
        finally:
            try:
                await cancel(tasks)
            finally:
                span.set_attributes(self._answered())
                span.end()

    def _asked(self) -> dict[str, Any]:
        sampling = self.replies[0].request.sampling
        return {
            "gen_ai.operation.name": self.operation,
            "gen_ai.provider.name": "headrace",
            "gen_ai.request.model": self.model,
            "gen_ai.request.temperature": float(sampling.temperature),
            "gen_ai.request.top_p": float(sampling.top_p),
        } | (
            {"gen_ai.request.max_tokens": min(sampling.max_tokens, 2**63 - 1)} if sampling.max_tokens else {}
        )

    def _answered(self) -> dict[str, Any]:
        replies = self.replies
        return {
            "gen_ai.response.id": self.response_id,
            "gen_ai.response.model": self.model,
            "gen_ai.response.finish_reasons": sorted({reply.finish or "abort" for reply in replies}),
            "gen_ai.usage.input_tokens": sum(len(reply.request.prompt) for reply in replies),
            "gen_ai.usage.output_tokens": sum(len(reply.tokens) for reply in replies),
            "gen_ai.usage.cache_read.input_tokens": sum(reply.cached_tokens for reply in replies),
        }


async def cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
