"""The Ray Serve application: an ingress that speaks HTTP and text, in front of an engine replica."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.experimental.tqdm_ray import tqdm
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.api.app import build_api
from cluster.replica import Replica
from cluster.text.codec import Codec
from deployments.config import ServeConfig
from deployments.local_ray import keep_replica_on_loopback
from engine.core.errors import GenerationError
from engine.core.events import Stats, Update
from engine.core.plan import Plan
from engine.core.request import Limits, Request
from engine.planning.cost import pass_time_s
from engine.startup import load_engine

_COMMON_OPTIONS: dict[str, Any] = {
    # The engine's scheduler does the queueing, so Serve's limit of 5 must not.
    "max_ongoing_requests": 10_000,
    # A model that failed to load will fail again, after as long a wait.
    "max_constructor_retry_count": 1,
}
_LEAST_STEP_DEADLINE_S = 120


class EngineReplica:
    async def __init__(self, config: ServeConfig, plan: Plan) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        slowest_pass_s = pass_time_s(plan, 1, plan.kv_tokens, plan.step_tokens)
        deadline_s = max(_LEAST_STEP_DEADLINE_S, 20 * slowest_pass_s)
        self._replica = Replica(partial(load_engine, config, plan, tqdm), deadline_s)
        await self._replica.start()

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        async with aclosing(self._replica.generate(request)) as updates:
            async for update in updates:
                yield update

    async def limits(self) -> Limits:
        return self._replica.limits

    async def stats(self) -> Stats:
        return await self._replica.stats()

    async def check_health(self) -> None:
        await self._replica.stats()


class HandleBackend:
    """The engine deployment as a `cluster.backend.Backend`."""

    def __init__(self, engine: DeploymentHandle[Any]) -> None:
        self._engine = engine
        self._generate = engine.options(method_name="generate", stream=True)

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        response: Any = self._generate.remote(request)
        try:
            async for update in response:
                yield update
        except (RayError, RayServeException) as error:
            raise _engine_error(error) from error
        finally:
            response.cancel()  # leaving the loop does not stop the replica

    async def stats(self) -> Stats:
        response: Any = self._engine.stats.remote()
        try:
            stats: Stats = await response
        except (RayError, RayServeException) as error:
            raise _engine_error(error) from error
        return stats


def _engine_error(error: Exception) -> GenerationError:
    return GenerationError(
        str(error.cause) if isinstance(error, RayTaskError) else "the engine's process died"
    )


@serve.ingress()
class Ingress:
    async def __init__(self, config: ServeConfig, engine: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        codec = Codec(config.tokenizer or config.model)
        limits: Any = await engine.limits.remote()
        self._app = build_api(config.served_model_name or config.model, codec, limits, HandleBackend(engine))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def bind_application(config: ServeConfig, plan: Plan) -> serve.Application:
    resources = {"num_cpus": 0, "num_gpus": int(not plan.hardware.is_cpu)}
    engine = serve.deployment(EngineReplica, name="engine", ray_actor_options=resources, **_COMMON_OPTIONS)
    ingress = serve.deployment(Ingress, name="ingress", ray_actor_options={"num_cpus": 0}, **_COMMON_OPTIONS)
    return ingress.bind(config, engine.bind(config, plan))
