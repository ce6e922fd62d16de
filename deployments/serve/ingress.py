"""The deployment that speaks HTTP and text, and routes to the engine replicas."""

import asyncio
import gc
from typing import Any

from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle

from cluster.api.app import build_api
from cluster.gateway.gateway import Gateway
from cluster.telemetry.exposition import ingress_metrics
from cluster.telemetry.request_metrics import RequestMetrics
from cluster.telemetry.tracing import Tracing, exporter_classes
from deployments.local_ray import keep_replica_on_loopback
from deployments.serve import roster
from deployments.serve.config import ServeConfig
from deployments.serve.exposure import check_exposure
from deployments.serve.replica_handle import ServeReplicaHandle
from deployments.text_processor import text_processor_for

_METRICS_TIMEOUT_S = 3


@serve.ingress()
class Ingress:
    async def __init__(self, config: ServeConfig, *pools: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._tracing = Tracing([exporter() for exporter in exporter_classes()])
        config = config.with_key_from_environment()
        check_exposure(config)
        text_processor = await asyncio.to_thread(text_processor_for, config.model, config.tokenizer)
        metrics = RequestMetrics(config.model_name, self._name)
        gateway = self._gateway = Gateway(config.model, config, metrics, self._tracing.tracer)
        handles, members = {pool.deployment_name: pool for pool in pools}, dict[str, set[str]]()

        def change(pool: str, names: set[str]) -> None:
            members[pool] = names
            peers = {name: ServeReplicaHandle(handles[key], name) for key in members for name in members[key]}
            gateway.fleet.set_replicas(peers)

        roster.linked = gateway.fleet.links
        loop = asyncio.get_running_loop()
        roster.on_change = lambda pool, names: loop.call_soon_threadsafe(change, pool, names)
        for pool in pools:
            await pool.check_health.remote()  # a handle's first call starts its router
        await gateway.fleet.joined.wait()

        others = self._others_metrics if config.ingress_replicas > 1 else None
        self._app = build_api(config.model_name, text_processor, gateway, self._tracing, config, others)
        # Serve leaves pieces of bodies in reference cycles. Python looks for old cycles only when the objects
        # have grown by a quarter, so those that the libraries have made are taken out of that count.
        gc.freeze()
        gc.collect()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def __del__(self) -> None:
        if hasattr(self, "_tracing"):
            self._tracing.flush()

    async def own_metrics(self, asker: str) -> list[Metric]:
        gateway = self._gateway
        return [] if asker == self._name else list(ingress_metrics(gateway.dispatcher, gateway.metrics))

    async def _others_metrics(self) -> list[Metric]:
        """One that does not answer is left out, so that the page still shows the rest."""
        if not hasattr(self, "_ingresses"):
            context = serve.get_replica_context()
            self._ingresses = serve.get_deployment_handle(context.deployment, context.app_name)
        answers = await self._ingresses.broadcast("own_metrics", self._name).results_async(
            timeout_s=_METRICS_TIMEOUT_S, return_exceptions=True
        )
        return [metric for answer in answers if isinstance(answer, list) for metric in answer]
