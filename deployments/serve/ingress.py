"""The deployment that speaks HTTP and text, and routes to the engine replicas."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any, cast

from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.api.app import build_api
from cluster.gateway.gateway import Gateway
from cluster.protocol import Command, Report
from cluster.telemetry.exposition import ingress_metrics
from cluster.telemetry.request_metrics import RequestMetrics
from cluster.telemetry.tracing import Tracing, exporter_classes
from deployments.local_ray import keep_replica_on_loopback
from deployments.serve import roster
from deployments.serve.config import ServeConfig
from deployments.voice import voice_for
from engine.core.errors import GenerationError
from engine.scheduling.leases import Parcel

_METRICS_TIMEOUT_S = 3


@serve.ingress()
class Ingress:
    async def __init__(self, config: ServeConfig, *pools: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._tracing = Tracing([exporter() for exporter in exporter_classes()])
        config = config.with_key_from_environment()
        voice = await asyncio.to_thread(voice_for, config.model, config.tokenizer)
        metrics = RequestMetrics(config.model_name, self._name)
        gateway = self._gateway = Gateway(config.model, config, metrics, self._tracing.tracer)
        handles, members = {pool.deployment_name: pool for pool in pools}, dict[str, set[str]]()

        def change(pool: str, names: set[str]) -> None:
            members[pool] = names
            gateway.set_replicas({n: _HandlePeer(handles[key], n) for key in members for n in members[key]})

        roster.linked = gateway.links
        loop = asyncio.get_running_loop()
        roster.on_change = lambda pool, names: loop.call_soon_threadsafe(change, pool, names)
        for pool in pools:
            await pool.check_health.remote()  # a handle's first call starts its router
        await gateway.ready()

        others = self._others_metrics if config.ingress_replicas > 1 else None
        self._app = build_api(config.model_name, voice, gateway, self._tracing, config, others)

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


class _HandlePeer:
    """One replica of an engine deployment, as a `cluster.protocol.Peer`."""

    def __init__(self, engine: DeploymentHandle[Any], name: str) -> None:
        self._name = name
        # By value means gRPC, whose streams end with their caller. An actor's would outlive a dead ingress,
        # and keep the replica from draining. The default comes from whichever process bound the handle.
        self._reports = engine.options(method_name="reports", stream=True, _by_reference=False)
        self._send = engine.options(method_name="send", _by_reference=False)
        # By reference, a parcel goes from replica to replica through Ray's object store.
        self._read = engine.options(method_name="read", _by_reference=True)
        self._write = engine.options(method_name="write", _by_reference=True)

    async def reports(self, feed_id: str) -> AsyncGenerator[Report, None]:
        with _calling(self._call(self._reports, feed_id)) as response:
            async for report in response:
                yield report

    async def send(self, feed_id: str, commands: list[Command]) -> None:
        with _calling(self._call(self._send, feed_id, commands)) as response:
            await response

    def read(self, lease_id: str, hashes: Sequence[bytes]) -> Awaitable[Parcel]:
        return cast(Awaitable[Parcel], self._call(self._read, lease_id, hashes))

    async def write(self, lease_id: str, parcel: Awaitable[Parcel]) -> None:
        with _calling(parcel), _calling(self._call(self._write, lease_id, parcel)) as response:
            await response

    def _call(self, method: DeploymentHandle[Any], *arguments: object) -> Any:
        """In an empty context, or the call would inherit the id of the HTTP request that led to it.

        Serve would cancel it along with that request. And Serve's router tells waiting calls apart by that
        id: given two with one, it spins or swaps replicas.
        """
        return Context().run(method.remote, *arguments, replica=self._name)


@contextmanager
def _calling(response: Any) -> Iterator[Any]:
    try:
        yield response
    except (RayError, RayServeException) as error:
        cause = str(error.cause) if isinstance(error, RayTaskError) else "the replica's process died"
        raise GenerationError(cause) from error
    except BaseException:
        response.cancel()  # leaving a stream does not stop it
        raise
