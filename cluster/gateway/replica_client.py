"""An ingress's connection to one replica."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from uuid import uuid4

from cluster.protocol import Command, ReplicaHandle, Report
from engine.core.errors import GenerationError

logger = logging.getLogger(__name__)

_RECONNECT_DELAY_S = 1.0


class ReplicaClient:
    """Reconnects until it is closed. Each connection is a new report stream, and ends in `on_loss`."""

    def __init__(
        self,
        handle: ReplicaHandle,
        timeout_s: float,
        on_report: Callable[[Report], None],
        on_loss: Callable[[str], None],
    ) -> None:
        """A replica that sends no report for `timeout_s` is lost. `on_loss` is given the cause."""
        self.handle = handle
        self._timeout_s = timeout_s
        self._on_report = on_report
        self._on_loss = on_loss
        self._outbox: asyncio.Queue[Command] = asyncio.Queue()
        self._is_closed = False
        self._task = asyncio.create_task(self._run())

    def send(self, command: Command) -> None:
        self._outbox.put_nowait(command)

    def close(self) -> None:
        # A task group drops a cancellation if one of its tasks fails at the same moment.
        self._is_closed = True
        self._task.cancel()

    async def _run(self) -> None:
        while not self._is_closed:
            stream_id = uuid4().hex
            self._outbox = asyncio.Queue()
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._receive_reports(stream_id))
                    tasks.create_task(self._send_commands(stream_id))
            except ExceptionGroup as errors:
                if self._is_closed:
                    return
                error = errors.exceptions[0]
                if not isinstance(error, GenerationError | TimeoutError):
                    logger.exception("The connection to a replica failed")
                self._on_loss(str(error) or f"the replica was silent for {self._timeout_s:g} s")
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _receive_reports(self, stream_id: str) -> None:
        async with (
            aclosing(self.handle.reports(stream_id)) as reports,
            asyncio.timeout(self._timeout_s) as timeout,
        ):
            async for report in reports:
                timeout.reschedule(asyncio.get_running_loop().time() + self._timeout_s)
                self._on_report(report)
        raise GenerationError("the replica closed its report stream")

    async def _send_commands(self, stream_id: str) -> None:
        """Making one call at a time keeps the commands in order, and batches those that queue up."""
        while True:
            commands = [await self._outbox.get()]
            while not self._outbox.empty():
                commands.append(self._outbox.get_nowait())
            async with asyncio.timeout(self._timeout_s):
                await self.handle.send(stream_id, commands)
