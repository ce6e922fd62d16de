"""An engine on its own thread, behind an asyncio interface."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Protocol

from engine.core.errors import GenerationError
from engine.core.events import Stats, StepReport, Update
from engine.core.request import Limits, Request

logger = logging.getLogger(__name__)


class SteppedEngine(Protocol):
    """`engine.engine.Engine`, which this package cannot import without torch."""

    limits: Limits

    @property
    def has_work(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def abort(self, request_id: str) -> None: ...
    def step(self) -> StepReport: ...
    def stats(self) -> Stats: ...
    def close(self) -> None: ...


class Replica:
    """Create it, await `start`, and call everything from that one event loop."""

    limits: Limits

    def __init__(self, load: Callable[[], SteppedEngine], step_deadline_s: float) -> None:
        """`load` runs on the engine's thread, because CUDA keeps state for each thread."""
        self._step_deadline_s = step_deadline_s
        self._thread = Thread(target=self._run, args=(load,), name="engine", daemon=True)
        # A request to add, the id of one to abort, or None to stop.
        self._inbox: SimpleQueue[Request | str | None] = SimpleQueue()
        self._streams: dict[str, asyncio.Queue[Update]] = {}
        self._stepping_since_s: float | None = None
        self._failure: str | None = None

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[None] = self._loop.create_future()
        self._thread.start()
        await self._loaded

    async def stop(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join, self._step_deadline_s)

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        self._check_health()
        self.limits.check(request)  # here, so that a bad request cannot reach the engine's thread
        stream = self._streams[request.id] = asyncio.Queue()
        self._inbox.put(request)
        try:
            while True:
                update = await stream.get()
                while not (stream.empty() or update.is_last):  # a slow reader gets fewer, larger updates
                    later = stream.get_nowait()
                    update = replace(later, tokens=update.tokens + later.tokens)
                yield update
                if update.is_last:
                    return
        finally:
            del self._streams[request.id]
            self._inbox.put(request.id)

    async def stats(self) -> Stats:
        self._check_health()
        return self._stats

    def _check_health(self) -> None:
        since_s = self._stepping_since_s
        if self._failure is not None:
            raise GenerationError(self._failure)
        if since_s is not None and monotonic() - since_s > self._step_deadline_s:
            raise GenerationError(f"the engine has been in one pass for over {self._step_deadline_s:.0f} s")

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if stream := self._streams.get(update.request_id):
                stream.put_nowait(update)

    def _fail(self, failure: str) -> None:
        self._failure = failure
        self._deliver([Update(request_id, [], error=failure) for request_id in self._streams])

    # What follows runs on the engine's thread.

    def _run(self, load: Callable[[], SteppedEngine]) -> None:
        try:
            engine = load()
        except Exception as error:
            self._loop.call_soon_threadsafe(self._loaded.set_exception, error)
            return
        self.limits, self._stats = engine.limits, engine.stats()
        self._loop.call_soon_threadsafe(self._loaded.set_result, None)
        try:
            while self._take_commands(engine):
                self._stepping_since_s = monotonic()
                updates = engine.step().updates
                self._stepping_since_s, self._stats = None, engine.stats()
                self._loop.call_soon_threadsafe(self._deliver, updates)
        except Exception as error:
            logger.exception("The engine failed")
            self._loop.call_soon_threadsafe(self._fail, f"the engine failed: {error}")
        else:
            self._loop.call_soon_threadsafe(self._fail, "the engine was stopped")
            engine.close()

    def _take_commands(self, engine: SteppedEngine) -> bool:
        """Apply what has arrived, and wait for more while there is no work. False means stop."""
        while not (engine.has_work and self._inbox.empty()):
            command = self._inbox.get()
            if command is None:
                return False
            if isinstance(command, str):
                engine.abort(command)
            else:
                engine.add(command)
            self._stats = engine.stats()
        return True
