"""The thread that loads an engine and steps it, and the signs that it has failed."""

import asyncio
import logging
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic

from cluster.protocol import Order, Report
from cluster.replica.heap import trim_heap
from cluster.replica.worker import Worker
from cluster.settings import ClusterSettings
from engine.core.errors import GenerationError
from engine.core.plan import MAX_DRAFT_TOKENS, Plan
from engine.engine import Engine
from engine.planning.cost import pass_time_s

logger = logging.getLogger(__name__)

_MIN_HANG_S, _HANG_PASSES = 30, 20
_SLOW_DISK_BYTES_PER_S = 500e6
_IDLE_TURN_S = 0.5


class EngineThread:
    """Orders go in through `inbox`, and reports come out through `publish`, on the loop that started it."""

    def __init__(
        self, load: Callable[[], Engine], settings: ClusterSettings, publish: Callable[[Report], None]
    ) -> None:
        """`load` runs on the thread, because CUDA keeps state for each thread."""
        self.inbox: SimpleQueue[list[Order]] = SimpleQueue()
        self.failure: str | None = None
        self._load_engine, self._settings, self._publish = load, settings, publish
        self._stepping_since_s: float | None = None
        self._is_trimmed = False

    async def start(self) -> None:
        """Returns once the first report is published, and `card`, `leases` and `hang_s` are set."""
        self._loop = asyncio.get_running_loop()
        loaded: asyncio.Future[None] = self._loop.create_future()
        Thread(target=self._run, args=(loaded,), name="engine", daemon=True).start()
        await loaded

    def check_health(self) -> None:
        since_s = self._stepping_since_s
        if self.failure is not None:
            raise GenerationError(self.failure)
        if since_s is not None and monotonic() - since_s > self.hang_s:
            raise GenerationError(f"the engine has been in one pass for over {self.hang_s:g} s")

    def _run(self, loaded: asyncio.Future[None]) -> None:
        try:
            engine = self._load_engine()
            # Kept even after a failure, since freeing an engine waits on its device.
            self._worker = Worker(engine, self._settings.max_itl)
            self.card, self.leases = self._worker.card, engine.leases
            self.hang_s = self._settings.hang_timeout or _default_hang_s(engine.plan)
            self._report()
        except BaseException as error:
            failure = error if isinstance(error, Exception) else RuntimeError(_cause_of(error))
            self._loop.call_soon_threadsafe(loaded.set_exception, failure)
            return
        self._loop.call_soon_threadsafe(loaded.set_result, None)
        try:
            while not self._loop.is_closed():
                self._turn()
        except BaseException as error:  # a panic in a Rust library is not an Exception
            if not self._loop.is_closed():
                logger.exception("The engine failed, so this replica serves no more. %s", _cause_of(error))
                self.failure = f"the engine failed: {_cause_of(error)}"

    def _turn(self) -> None:
        worker = self._worker
        if not (worker.has_work and self.inbox.empty()):
            for order in self._take_orders():
                worker.apply(order)
        if not worker.has_work:
            worker.rest()
        if worker.has_work:
            self._stepping_since_s = monotonic()
            # Woken between passes, the event loop would take the GIL while the device stands idle.
            worker.step(meanwhile=self._report)
            self._stepping_since_s = None
        if not worker.has_work:
            self._report()

    def _take_orders(self) -> list[Order]:
        """All that wait. If none comes for a while, the lull is used to give back RAM."""
        try:
            orders = self.inbox.get(timeout=_IDLE_TURN_S)
        except Empty:
            if not self._is_trimmed:
                trim_heap()
            self._is_trimmed = True
            return []
        self._is_trimmed = False
        while not self.inbox.empty():
            orders += self.inbox.get()
        return orders

    def _report(self) -> None:
        self._loop.call_soon_threadsafe(self._publish, self._worker.report())


def _default_hang_s(plan: Plan) -> float:
    slowest_s = max(map(_slowest_step_s, plan.levels)) + plan.disk_bytes / _SLOW_DISK_BYTES_PER_S
    return max(_MIN_HANG_S, _HANG_PASSES * slowest_s)


def _slowest_step_s(level: Plan) -> float:
    drafting_s = MAX_DRAFT_TOKENS * pass_time_s(level.draft, 1, level.kv_tokens) if level.draft else 0
    return drafting_s + pass_time_s(level, 1, level.kv_tokens, level.step_tokens)


def _cause_of(error: BaseException) -> str:
    """In one line. After a CUDA error the cleanup raises too, so the last error may not be the cause."""
    first = error
    while first.__context__ is not None and not first.__suppress_context__:
        first = first.__context__
    lines = (f"{type(each).__name__}: {each}".splitlines()[0] for each in (first, error))
    return "; then ".join(dict.fromkeys(lines))
