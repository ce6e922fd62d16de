"""An engine as ingresses reach it: a `cluster.protocol.ReplicaHandle`, with a feed for each of them."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

from cluster.protocol import Abort, Command, Offer, PinBlocks, QueueShare, Report, UnpinBlocks
from cluster.replica.engine_thread import EngineThread
from cluster.replica.pressure import pressure
from cluster.replica.report_stream import ReportStream
from cluster.settings import ClusterSettings
from engine.core.errors import GenerationError
from engine.core.events import CacheChanges
from engine.engine import Engine
from engine.scheduling.pinned_blocks import KVPayload

_HEARTBEAT_S = 0.5


class Replica:
    """Create it, await `thread.start`, and call everything from that one event loop."""

    def __init__(self, load: Callable[[], Engine], settings: ClusterSettings) -> None:
        self.thread = EngineThread(load, settings, self._publish)
        self._settings = settings
        self._feeds: dict[str, ReportStream] = {}
        self._cached = CacheChanges()  # since the start, and so the whole cache

    async def reports(self, feed_id: str) -> AsyncGenerator[Report, None]:
        first = Report(self._load, info=self.thread.info)
        first.cache_changes.add(self._cached)
        feed = self._feeds[feed_id] = ReportStream(first, self._settings.max_itl)
        try:
            while True:
                report = await feed.next(min(_HEARTBEAT_S, self.thread.hang_timeout_s / 4))
                self.thread.check_health()
                yield report
        finally:
            del self._feeds[feed_id]
            self.thread.inbox.put([*map(Abort, feed.requests), *map(UnpinBlocks, feed.leases)])

    async def send(self, feed_id: str, commands: list[Command]) -> None:
        feed = self._feeds.get(feed_id)
        if feed is None:
            raise GenerationError("the feed from the replica has closed")
        for command in commands:
            match command:
                case Offer(request, _, traced, then):
                    feed.requests.add(request.id)
                    feed.leases.update([then.pin_id] if then else [])
                    if traced:
                        feed.traced.add(request.id)
                case Abort(request_id):
                    feed.forget(request_id)
                case PinBlocks(lease_id):
                    feed.leases.add(lease_id)
                case UnpinBlocks(lease_id):
                    feed.leases.discard(lease_id)
                case QueueShare(requests):
                    feed.queued = requests
        self.thread.inbox.put([command for command in commands if not isinstance(command, QueueShare)])

    async def read(self, lease_id: str, hashes: Sequence[bytes]) -> KVPayload:
        self._check_lease(lease_id)
        return self.thread.pinned_blocks.read(lease_id, hashes)

    async def write(self, lease_id: str, parcel: Awaitable[KVPayload] | KVPayload) -> None:
        arrived = parcel if isinstance(parcel, KVPayload) else await parcel
        self._check_lease(lease_id)
        self.thread.pinned_blocks.write(lease_id, arrived)

    def pressure(self) -> float:
        return pressure(self.thread.info, self._load.stats, sum(feed.queued for feed in self._feeds.values()))

    def _check_lease(self, lease_id: str) -> None:
        """Only this loop ends a lease, so its blocks stay put until the caller next awaits."""
        if not any(lease_id in feed.leases for feed in self._feeds.values()):
            raise GenerationError("the lease has ended")

    def _publish(self, report: Report) -> None:
        self._load = report.load
        self._cached.add(report.cache_changes)
        for feed in self._feeds.values():
            feed.add(report)
