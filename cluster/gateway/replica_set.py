"""The replicas that an ingress is connected to, from when they join until they have drained."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from time import monotonic

from opentelemetry.trace import Tracer

from cluster.gateway.replica_client import ReplicaClient
from cluster.kv_transfer import KVTransferManager
from cluster.protocol import QueueShare, ReplicaHandle, ReplicaInfo, Report
from cluster.routing.router import Router
from cluster.settings import ClusterSettings
from cluster.telemetry.request_metrics import RequestMetrics
from cluster.telemetry.spans import write_drain_trace
from engine.core.errors import GenerationError
from engine.core.request import Limits

logger = logging.getLogger(__name__)

_REPORT_TIMEOUT_S = 10.0


class ReplicaSet:
    def __init__(
        self,
        model: str,
        settings: ClusterSettings,
        router: Router,
        metrics: RequestMetrics,
        tracer: Tracer,
        on_report: Callable[[str, Report], None],
        on_loss: Callable[[str, str], None],
    ) -> None:
        """Both callbacks take a replica's name. They must add it to the router, and remove it."""
        self.clients: dict[str, ReplicaClient] = {}
        self.members: set[str] = set()
        """The replicas that are not draining."""
        self.commit: str | None = None
        """The hub commit of the replica that joined last."""
        self.ready = asyncio.Event()
        """It is set when the first replica that can decode has joined."""
        self.last_loss = ""
        """Why the latest replica was lost."""
        self.kv_transfers = KVTransferManager(router.cache_tracker.transfer_speed, metrics.record_kv_transfer)
        self._model = model
        self._router = router
        self._metrics = metrics
        self._tracer = tracer
        self._on_report = on_report
        self._on_loss = on_loss
        self._report_timeout_s = min(_REPORT_TIMEOUT_S, settings.hang_timeout or inf)
        self._limits: Limits
        self._sent_queue_shares: dict[str, float] = {}
        self._refused_names: set[str] = set()
        self._drain_tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def limits(self) -> Limits:
        """The limits of the smallest replica that decodes, so that any can resume any response."""
        limits = [replica.info.limits for replica in self._router.decode_replicas]
        if limits:
            self._limits = min(limits, key=lambda each: each.max_model_len)
        return self._limits

    def set_replicas(self, handles: Mapping[str, ReplicaHandle]) -> None:
        """A replica that is no longer listed drains: it finishes its requests, and is disconnected."""
        self.members = set(handles)
        for name in handles.keys() - self.clients.keys():
            self.clients[name] = ReplicaClient(
                handles[name],
                self._report_timeout_s,
                on_report=partial(self._handle_report, name),
                on_loss=partial(self._handle_loss, name),
            )
        for name, replica in self._router.replicas.items():
            if name in handles:
                replica.draining_since_s = inf
                self._drain_tasks.pop(name, None)
            elif not replica.is_draining:
                replica.draining_since_s = monotonic()

    def close_drained(self) -> None:
        for name in self.clients.keys() - self.members:
            if name not in self._router.replicas or self._has_drained(name):
                self._handle_loss(name, "it was drained")
                self.clients.pop(name).close()
                self._metrics.remove_replica_later(name)
                self._refused_names.discard(name)

    def send_queue_shares(self, num_queued: int) -> None:
        """Tells each replica its share of the queue, which it adds to the demand that it reports."""
        replicas = self._router.decode_replicas
        for replica in replicas:
            share = num_queued / len(replicas)
            if self._sent_queue_shares.get(replica.name, 0) != share:
                self._sent_queue_shares[replica.name] = share
                self.clients[replica.name].send(QueueShare(share))

    def _handle_report(self, name: str, report: Report) -> None:
        if report.info is not None:
            self._join(name, report.info)
        self.kv_transfers.on_pin_grants(report.pin_grants)
        self._on_report(name, report)

    def _join(self, name: str, info: ReplicaInfo) -> None:
        # While an application is updated, replicas of its old and its new model run side by side.
        if info.model != self._model or name not in self.members:
            raise GenerationError("the replica is not one of this application's")
        self._check_same_weights(name, info)
        client = self.clients[name]
        self.kv_transfers.add_replica(name, client.handle, client.send, info)
        if not info.prefill_only:
            self._limits = info.limits
            self.commit = info.commit
            self.ready.set()

    def _check_same_weights(self, name: str, info: ReplicaInfo) -> None:
        """Two models never serve side by side. A refused replica can join once the others have left."""
        if all(other.info.model_digest == info.model_digest for other in self._router.replicas.values()):
            return
        reason = f"its weights or config for {info.model} differ from those of the replicas that serve"
        if name not in self._refused_names:
            self._refused_names.add(name)
            logger.error("Replica %s gets no requests, because %s.", name, reason)
        raise GenerationError(reason)

    def _handle_loss(self, name: str, cause: str) -> None:
        if name not in self._router.replicas:
            return
        self.last_loss = cause
        self._sent_queue_shares.pop(name, None)
        self._drain_tasks.pop(name, None)
        self.kv_transfers.remove_replica(name)
        self._on_loss(name, cause)

    def _has_drained(self, name: str) -> bool:
        """Once the replica is idle, this starts to pass its recent prompts' KV to the others."""
        replicas = self._router.replicas
        if replicas[name].tickets or self.kv_transfers.has_pins(name):
            return False
        if name not in self._drain_tasks:
            prompts = self._router.cache_tracker.plan_drain(replicas[name], replicas.values())
            if not prompts:
                return True
            self._drain_tasks[name] = asyncio.create_task(self._drain_cache(name, prompts))
        return self._drain_tasks[name].done()

    async def _drain_cache(self, name: str, prompts: Sequence[tuple[str, Sequence[bytes]]]) -> None:
        records = await self.kv_transfers.drain(name, prompts)
        write_drain_trace(self._tracer, name, records)
