"""An engine as ingresses reach it: a `cluster.protocol.ReplicaHandle` with a report stream for each."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

from cluster.protocol import Abort, Command, Offer, PinBlocks, QueueShare, Report, UnpinBlocks
from cluster.replica.demand import replica_demand
from cluster.replica.engine_thread import EngineThread
from cluster.replica.report_stream import ReportStream
from cluster.settings import ClusterSettings
from engine.core.errors import GenerationError
from engine.core.events import CacheChanges
from engine.engine import Engine
from engine.scheduling.pinned_blocks import KVPayload

_HEARTBEAT_S = 0.5


class Replica:
    """Create it, await `thread.start`, and then make every call from that same event loop."""

    def __init__(self, load_engine: Callable[[], Engine], settings: ClusterSettings) -> None:
        self.thread = EngineThread(load_engine, settings, self._publish)
        self._settings = settings
        self._streams: dict[str, ReportStream] = {}
        # These are all changes since the start, and so the whole prefix cache.
        self._cache_contents = CacheChanges()

    async def reports(self, stream_id: str) -> AsyncGenerator[Report, None]:
        first_report = Report(self._load, info=self.thread.info)
        first_report.cache_changes.add(self._cache_contents)
        stream = ReportStream(first_report, self._settings.max_itl)
        self._streams[stream_id] = stream
        heartbeat_s = min(_HEARTBEAT_S, self.thread.hang_timeout_s / 4)
        try:
            while True:
                report = await stream.next(heartbeat_s)
                self.thread.check_health()
                yield report
        finally:
            del self._streams[stream_id]
            aborts = [Abort(request_id) for request_id in stream.request_ids]
            unpins = [UnpinBlocks(pin_id) for pin_id in stream.pin_ids]
            self.thread.inbox.put([*aborts, *unpins])

    async def send(self, stream_id: str, commands: list[Command]) -> None:
        stream = self._streams.get(stream_id)
        if stream is None:
            raise GenerationError("the report stream from the replica has closed")
        for command in commands:
            _track(command, stream)
        self.thread.inbox.put([command for command in commands if not isinstance(command, QueueShare)])

    async def read(self, pin_id: str, hashes: Sequence[bytes]) -> KVPayload:
        self._check_pinned(pin_id)
        return self.thread.pinned_blocks.read(pin_id, hashes)

    async def write(self, pin_id: str, payload: Awaitable[KVPayload] | KVPayload) -> None:
        if not isinstance(payload, KVPayload):
            payload = await payload
        self._check_pinned(pin_id)
        self.thread.pinned_blocks.write(pin_id, payload)

    def demand(self) -> float:
        num_queued = sum(stream.queue_share for stream in self._streams.values())
        return replica_demand(self.thread.info, self._load.stats, num_queued)

    def _check_pinned(self, pin_id: str) -> None:
        """Only this event loop unpins, so the blocks stay pinned until the caller next awaits."""
        if not any(pin_id in stream.pin_ids for stream in self._streams.values()):
            raise GenerationError("the blocks are no longer pinned")

    def _publish(self, report: Report) -> None:
        self._load = report.load
        self._cache_contents.add(report.cache_changes)
        for stream in self._streams.values():
            stream.add(report)


def _track(command: Command, stream: ReportStream) -> None:
    """Records which requests and pins belong to the stream, so that it gets their results."""
    match command:
        case Offer():
            stream.request_ids.add(command.request.id)
            if command.is_traced:
                stream.traced_ids.add(command.request.id)
            if command.pin_on_finish:
                stream.pin_ids.add(command.pin_on_finish.pin_id)
        case Abort():
            stream.forget(command.request_id)
        case PinBlocks():
            stream.pin_ids.add(command.pin_id)
        case UnpinBlocks():
            stream.pin_ids.discard(command.pin_id)
        case QueueShare():
            stream.queue_share = command.num_requests
