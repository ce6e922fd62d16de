"""The deployment that holds one engine, planned for whichever card Ray gave it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from ray import serve
from ray.experimental.tqdm_ray import tqdm

from cluster.protocol import Command, Report
from cluster.replica.host import Replica
from deployments.local_ray import keep_replica_on_loopback
from deployments.serve.config import ServeConfig
from deployments.voice import voice_for
from engine.core.sizes import format_size
from engine.device.discovery import find_device, pci_address
from engine.device.numa import stay_near
from engine.engine import Engine
from engine.startup import load_engine, plan_here


class EngineReplica:
    """`replica` in a call is for `NamedRouter`."""

    async def __init__(self, config: ServeConfig) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(partial(_load, config, name), config)
        await self._replica.start()

    async def reports(self, feed_id: str, *, replica: str) -> AsyncGenerator[Report, None]:
        async with aclosing(self._replica.reports(feed_id)) as reports:
            async for report in reports:
                yield report

    async def send(self, feed_id: str, commands: list[Command], *, replica: str) -> None:
        await self._replica.send(feed_id, commands)

    async def check_health(self) -> None:
        self._replica.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"pressure": self._replica.pressure()}


def _load(config: ServeConfig, name: str) -> Engine:
    where = find_device(config.device)
    cpus = stay_near(pci_address(where)) if where.type == "cuda" else None
    plan = plan_here(config, config.gpu_fraction)
    print(
        f"Replica {name} on {plan.hardware.name}{f', near CPUs {cpus}' if cpus else ''}: "
        f"{format_size(plan.streamed_bytes)} streamed a pass, {plan.kv_tokens:,} tokens of KV.",
        *plan.notes,
    )
    return load_engine(
        config, plan, tqdm, voice_for(config.model, config.tokenizer).lexicon(plan.spec.vocabulary)
    )
