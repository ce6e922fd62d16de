"""The thread that loads an engine and steps it, and the detection of failures and hangs."""

import asyncio
import logging
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic

from cluster.protocol import EngineCommand, Report
from cluster.replica.heap import trim_heap
from cluster.replica.worker import Worker
from cluster.settings import ClusterSettings
from engine.core.errors import GenerationError
from engine.core.plan import MAX_DRAFT_TOKENS, Level, Plan
from engine.engine import Engine
from engine.planning.cost import PassLoad, decode_time_s, pass_time_s

logger = logging.getLogger(__name__)

# The default hang timeout is this many times the slowest predicted step.
_HANG_TIMEOUT_STEPS = 20
_MIN_HANG_TIMEOUT_S = 30
_SLOW_DISK_BYTES_PER_S = 500e6
# How long an idle thread waits for a command before it runs its idle tasks.
_IDLE_WAIT_S = 0.5


class EngineThread:
    """Runs a `Worker` on a thread of its own.

    Commands go in through `inbox`. Reports come out through `on_report`, which is called
    on the event loop that awaited `start`.
    """

    def __init__(
        self,
        load_engine: Callable[[], Engine],
        settings: ClusterSettings,
        on_report: Callable[[Report], None],
    ) -> None:
        """`load_engine` runs on the new thread, because CUDA keeps state for each thread."""
        self.inbox: SimpleQueue[list[EngineCommand]] = SimpleQueue()
        self.failure: str | None = None
        self._load_engine = load_engine
        self._settings = settings
        self._on_report = on_report
        self._step_started_s: float | None = None
        self._is_heap_trimmed = False

    async def start(self) -> None:
        """Loads the engine and publishes its first report.

        The attributes `info`, `pinned_blocks` and `hang_timeout_s` are set once this returns.
        """
        self._loop = asyncio.get_running_loop()
        loaded: asyncio.Future[None] = self._loop.create_future()
        thread = Thread(target=self._run, args=(loaded,), name="engine", daemon=True)
        thread.start()
        await loaded

    def check_health(self) -> None:
        """Raises GenerationError if the engine has failed or a step has hung."""
        if self.failure is not None:
            raise GenerationError(self.failure)

        # The engine's thread may clear the attribute at any moment, so it is read once.
        step_started_s = self._step_started_s
        if step_started_s is None:
            return
        if monotonic() - step_started_s > self.hang_timeout_s:
            raise GenerationError(f"the engine has been in one pass for over {self.hang_timeout_s:g} s")

    def _run(self, loaded: asyncio.Future[None]) -> None:
        # Both handlers catch BaseException, because a panic in a Rust library is not
        # an Exception.
        try:
            self._load()
        except BaseException as error:
            if not isinstance(error, Exception):
                error = RuntimeError(_summarize_error(error))
            self._loop.call_soon_threadsafe(loaded.set_exception, error)
            return
        self._loop.call_soon_threadsafe(loaded.set_result, None)

        try:
            while not self._loop.is_closed():
                self._run_iteration()
        except BaseException as error:
            if not self._loop.is_closed():
                cause = _summarize_error(error)
                logger.exception("The engine failed, so this replica serves no more. %s", cause)
                self.failure = f"the engine failed: {cause}"

    def _load(self) -> None:
        engine = self._load_engine()
        # The worker is kept even after a failure. Freeing an engine waits for its device,
        # which may never answer.
        self._worker = Worker(engine, self._settings.max_itl, settings=self._settings)
        self.info = self._worker.info
        self.pinned_blocks = engine.pinned_blocks
        self.hang_timeout_s = self._settings.hang_timeout or _default_hang_timeout_s(engine.plan)
        self._publish_report()

    def _run_iteration(self) -> None:
        worker = self._worker
        if not worker.has_work or not self.inbox.empty():
            for command in self._take_commands():
                worker.apply(command)

        if not worker.has_work:
            worker.run_idle_tasks()

        if worker.has_work:
            self._step_started_s = monotonic()
            # Publishing wakes the event loop, which then takes the GIL. So the previous step is
            # reported once the device is busy again, unless getting it busy takes a long time.
            if worker.submits_quickly:
                worker.submit()
                self._publish_report()
            else:
                self._publish_report()
                worker.submit()
            worker.collect()
            self._step_started_s = None

        if not worker.has_work:
            self._publish_report()

    def _take_commands(self) -> list[EngineCommand]:
        """Returns all queued commands, after a short wait if there are none yet.

        The first time that the wait ends with no command, freed RAM is returned to the system.
        """
        try:
            commands = self.inbox.get(timeout=_IDLE_WAIT_S)
        except Empty:
            if not self._is_heap_trimmed:
                trim_heap()
                self._is_heap_trimmed = True
            return []

        self._is_heap_trimmed = False
        while not self.inbox.empty():
            commands += self.inbox.get()
        return commands

    def _publish_report(self) -> None:
        report = self._worker.take_report()
        self._loop.call_soon_threadsafe(self._on_report, report)


def _default_hang_timeout_s(plan: Plan) -> float:
    slowest_step_s = max(_predict_slowest_step_s(level) for level in plan.levels)
    slowest_step_s += (plan.disk_bytes + plan.base_level.manifest.mapped_bytes) / _SLOW_DISK_BYTES_PER_S
    return max(_MIN_HANG_TIMEOUT_S, _HANG_TIMEOUT_STEPS * slowest_step_s)


def _predict_slowest_step_s(level: Level) -> float:
    """Returns the time of a full step at the longest context, with the longest draft."""
    context_tokens = level.max_sequence_tokens
    step_s = pass_time_s(
        level, PassLoad(context_tokens=context_tokens, num_prefill_tokens=level.max_step_tokens)
    )
    if level.draft:
        step_s += MAX_DRAFT_TOKENS * decode_time_s(level.draft, num_streams=1, context_tokens=context_tokens)
    return step_s


def _summarize_error(error: BaseException) -> str:
    """Returns one line that names the first and the last error of a chain.

    After a CUDA error the cleanup raises too, so the last error may not be the cause.
    """
    first_error = error
    while first_error.__context__ is not None and not first_error.__suppress_context__:
        first_error = first_error.__context__

    first_line = _first_line(first_error)
    last_line = _first_line(error)
    if first_line == last_line:
        return first_line
    return f"{first_line}; then {last_line}"


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
