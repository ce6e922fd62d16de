"""An ingress's connection to one replica."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from uuid import uuid4

from cluster.protocol import Command, ReplicaHandle, Report
from engine.core.errors import GenerationError

logger = logging.getLogger(__name__)

_RECONNECT_S = 1.0


class ReplicaClient:
    """Reconnects until closed. Each connection is a new feed, and ends with a call of `on_loss`."""

    def __init__(
        self,
        peer: ReplicaHandle,
        silence_s: float,
        on_report: Callable[[Report], None],
        on_loss: Callable[[str], None],
    ) -> None:
        self.peer = peer
        self._silence_s = silence_s
        self._on_report, self._on_loss = on_report, on_loss
        self._outbox: asyncio.Queue[Command] = asyncio.Queue()
        self._closed = False
        self._task = asyncio.create_task(self._run())

    def send(self, command: Command) -> None:
        self._outbox.put_nowait(command)

    def close(self) -> None:
        self._closed = True  # a task group drops the cancellation if one of its tasks fails at that moment
        self._task.cancel()

    async def _run(self) -> None:
        while not self._closed:
            feed_id, self._outbox = uuid4().hex, asyncio.Queue()
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._listen(feed_id))
                    tasks.create_task(self._speak(feed_id))
            except ExceptionGroup as errors:
                if self._closed:
                    return
                error = errors.exceptions[0]
                if not isinstance(error, GenerationError | TimeoutError):
                    logger.exception("A link to a replica failed")
                self._on_loss(str(error) or f"the replica was silent for {self._silence_s:g} s")
            await asyncio.sleep(_RECONNECT_S)

    async def _listen(self, feed_id: str) -> None:
        async with (
            aclosing(self.peer.reports(feed_id)) as reports,
            asyncio.timeout(self._silence_s) as limit,
        ):
            async for report in reports:
                limit.reschedule(asyncio.get_running_loop().time() + self._silence_s)
                self._on_report(report)
        raise GenerationError("the replica closed its feed")

    async def _speak(self, feed_id: str) -> None:
        """One call at a time keeps the commands in order, and batches those that pile up behind it."""
        while True:
            commands = [await self._outbox.get()]
            commands += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            async with asyncio.timeout(self._silence_s):
                await self.peer.send(feed_id, commands)
