"""The replicas that an ingress talks to, from joining until they have drained."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from time import monotonic

from opentelemetry.trace import Tracer

from cluster.gateway.courier import Courier
from cluster.gateway.errands import Errands
from cluster.gateway.replica_client import ReplicaClient
from cluster.protocol import QueueShare, ReplicaHandle, ReplicaInfo, Report
from cluster.routing.router import Router
from cluster.settings import ClusterSettings
from cluster.telemetry.request_metrics import RequestMetrics
from engine.core.errors import GenerationError
from engine.core.request import Limits

logger = logging.getLogger(__name__)

_SILENCE_S = 10.0


class ReplicaSet:
    """Its callbacks take a replica's name. They add the replica to the router's views, and remove it."""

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
        self.links: dict[str, ReplicaClient] = {}
        self.members: set[str] = set()
        """Those that do not drain."""
        self.joined = asyncio.Event()
        """Set by the first that decodes."""
        self.last_loss = ""
        self.courier = Courier(self.links, router)
        self.errands = Errands(self.courier, router, metrics, tracer)
        self._model, self._views, self._metrics = model, router.views, metrics
        self._silence_s = min(_SILENCE_S, settings.hang_timeout or inf)
        self._on_report, self._on_loss = on_report, on_loss
        self._limits: Limits
        self._told_queued: dict[str, float] = {}
        self._refused: set[str] = set()

    @property
    def limits(self) -> Limits:
        """What every replica that decodes can take, so that any of them can resume any reply."""
        limits = (view.info.limits for view in self._views.values() if not view.info.prefill_only)
        self._limits = min(limits, key=lambda each: each.max_model_len, default=self._limits)
        return self._limits

    def set_replicas(self, peers: Mapping[str, ReplicaHandle]) -> None:
        """A replica that is no longer listed drains: it finishes what it has, and then its link closes."""
        self.members = set(peers)
        for name in peers.keys() - self.links.keys():
            callbacks = partial(self._observe, name), partial(self._lose, name)
            self.links[name] = ReplicaClient(peers[name], self._silence_s, *callbacks)
        for name, view in self._views.items():
            view.closed_s = inf if name in peers else min(view.closed_s, monotonic())
            if name in peers:
                self.errands.forget(name)

    def close_drained(self) -> None:
        for name in self.links.keys() - self.members:
            if name not in self._views or self._has_drained(name):
                self._lose(name, "it was drained")
                self.links.pop(name).close()
                self._metrics.retire(name)
                self._refused.discard(name)

    def tell_queued(self, requests: int) -> None:
        names = [name for name, view in self._views.items() if not view.info.prefill_only]
        for name in names:
            share = requests / len(names)
            if self._told_queued.get(name, 0) != share:
                self._told_queued[name] = share
                self.links[name].send(QueueShare(share))

    def _observe(self, name: str, report: Report) -> None:
        if (info := report.info) is not None:
            # While an application is updated, replicas of its old and its new model run side by side.
            if info.model != self._model or name not in self.members:
                raise GenerationError("the replica is not one of this application's")
            self._refuse_other_weights(name, info)
            if not info.prefill_only:
                self._limits = info.limits
                self.joined.set()
        self.courier.hear(report.pin_grants)
        self._on_report(name, report)

    def _refuse_other_weights(self, name: str, info: ReplicaInfo) -> None:
        """Two models never answer side by side. A refused replica's link tries again until it is alone."""
        if all(view.info.model_digest == info.model_digest for view in self._views.values()):
            return
        reason = f"its weights or config for {info.model} differ from those of the replicas that serve"
        if name not in self._refused:
            self._refused.add(name)
            logger.error("Replica %s gets no requests, because %s.", name, reason)
        raise GenerationError(reason)

    def _lose(self, name: str, cause: str) -> None:
        if name in self._views:
            self.last_loss = cause
            self._told_queued.pop(name, None)
            self.courier.lose(name)
            self.errands.forget(name)
            self._on_loss(name, cause)

    def _has_drained(self, name: str) -> bool:
        busy = self._views[name].tickets or self.courier.has_loans(name)
        return not busy and self.errands.has_bequeathed(name)
