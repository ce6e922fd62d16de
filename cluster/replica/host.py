"""An engine on its own thread, which ingresses reach as a `cluster.protocol.Peer`."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic

from cluster.protocol import Abort, Command, Offer, Queued, Report
from cluster.replica.feed import Feed
from cluster.replica.pressure import pressure
from cluster.replica.worker import Worker
from cluster.settings import ClusterSettings
from engine.core.errors import GenerationError
from engine.core.plan import MOST_DRAFT_TOKENS
from engine.engine import Engine
from engine.planning.cost import pass_time_s

logger = logging.getLogger(__name__)

_LEAST_HANG_S, _HANG_PASSES = 30, 20
_HEARTBEAT_S = 0.5


class Replica:
    """Create it, await `start`, and call everything from that one event loop."""

    def __init__(self, load: Callable[[], Engine], settings: ClusterSettings) -> None:
        """`load` runs on the engine's thread, because CUDA keeps state for each thread."""
        self._settings = settings
        self._thread = Thread(target=self._run, args=(load,), name="engine", daemon=True)
        self._inbox: SimpleQueue[list[Offer | Abort]] = SimpleQueue()
        self._feeds: dict[str, Feed] = {}
        self._cached: set[bytes] = set()
        self._stepping_since_s: float | None = None
        self._failure: str | None = None

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[None] = self._loop.create_future()
        self._thread.start()
        await self._loaded

    async def reports(self, feed_id: str) -> AsyncGenerator[Report, None]:
        first = Report(self._load, cache_changes=dict.fromkeys(self._cached, True), card=self._card)
        feed = self._feeds[feed_id] = Feed(first, self._settings.max_itl)
        try:
            while True:
                report = await feed.next(min(_HEARTBEAT_S, self._hang_s / 4))
                self.check_health()
                yield report
        finally:
            del self._feeds[feed_id]
            self._inbox.put([Abort(request_id) for request_id in feed.requests])

    async def send(self, feed_id: str, commands: list[Command]) -> None:
        feed = self._feeds.get(feed_id)
        if feed is None:
            raise GenerationError("the feed from the replica has closed")
        for command in commands:
            match command:
                case Offer(request, _, traced):
                    feed.requests.add(request.id)
                    if traced:
                        feed.traced.add(request.id)
                case Abort(request_id):
                    feed.forget(request_id)
                case Queued(requests):
                    feed.queued = requests
        self._inbox.put([command for command in commands if not isinstance(command, Queued)])

    def pressure(self) -> float:
        return pressure(self._card, self._load.stats, sum(feed.queued for feed in self._feeds.values()))

    def check_health(self) -> None:
        since_s = self._stepping_since_s
        if self._failure is not None:
            raise GenerationError(self._failure)
        if since_s is not None and monotonic() - since_s > self._hang_s:
            raise GenerationError(f"the engine has been in one pass for over {self._hang_s:g} s")

    def _publish(self, report: Report) -> None:
        self._load = report.load
        for digest, cached in report.cache_changes.items():
            (self._cached.add if cached else self._cached.discard)(digest)
        for feed in self._feeds.values():
            feed.add(report)

    # What follows runs on the engine's thread.

    def _run(self, load: Callable[[], Engine]) -> None:
        try:
            engine = load()
            worker = Worker(engine, self._settings.max_itl)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._loaded.set_exception, error)
            return
        plan = engine.plan
        slowest_s = pass_time_s(plan, 1, plan.kv_tokens, plan.step_tokens)
        slowest_s += MOST_DRAFT_TOKENS * pass_time_s(plan.draft, 1, plan.kv_tokens) if plan.draft else 0
        self._hang_s = self._settings.hang_timeout or max(_LEAST_HANG_S, _HANG_PASSES * slowest_s)
        self._card, self._load = worker.card, worker.report().load
        self._loop.call_soon_threadsafe(self._loaded.set_result, None)
        try:
            while not self._loop.is_closed():
                self._turn(worker)
        except Exception as error:
            if not self._loop.is_closed():
                logger.exception("The engine failed")
                self._failure = f"the engine failed: {error}"

    def _turn(self, worker: Worker) -> None:
        if not (worker.has_work and self._inbox.empty()):
            with suppress(Empty):
                commands = self._inbox.get(timeout=_HEARTBEAT_S)
                while not self._inbox.empty():
                    commands += self._inbox.get()
                for command in commands:
                    worker.apply(command)

        def hand_over() -> None:
            self._loop.call_soon_threadsafe(self._publish, worker.report())

        if worker.has_work:
            self._stepping_since_s = monotonic()
            # Woken between passes, the event loop would take the GIL while the device stands idle.
            worker.step(meanwhile=hand_over)
            self._stepping_since_s = None
        if not worker.has_work:
            hand_over()
