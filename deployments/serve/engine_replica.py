"""The deployment that holds one engine, planned for whichever card Ray gave it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import ray
from ray import serve
from ray.experimental.tqdm_ray import tqdm

from cluster.protocol import Command, Report
from cluster.replica.replica import Replica
from deployments.local_ray import keep_replica_on_loopback
from deployments.serve.config import ServeConfig
from deployments.serve.model_record import check_same_model
from deployments.serve.sizing import for_pools, max_replicas, replicas_that_fit
from deployments.text_processor import text_processor_for
from engine.core.plan import BLOCK_TOKENS
from engine.core.sizes import format_size
from engine.device.discovery import find_device, pci_address
from engine.device.numa import stay_near
from engine.engine import Engine
from engine.scheduling.pinned_blocks import KVPayload
from engine.startup import hardware_here, load_engine, plan_here


class EngineReplica:
    """`replica` in a call is for `NamedRouter`."""

    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, prefill_only: bool, host_bytes: int | None, application_id: str
    ) -> None:
        keep_replica_on_loopback()
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(partial(_load, config, name, prefill_only, host_bytes), config)
        await self._replica.thread.start()
        check_same_model(application_id, config.model, self._replica.thread.info.model_digest)

    async def reports(self, feed_id: str, *, replica: str) -> AsyncGenerator[Report, None]:
        async with aclosing(self._replica.reports(feed_id)) as reports:
            async for report in reports:
                yield report

    async def send(self, feed_id: str, commands: list[Command], *, replica: str) -> None:
        await self._replica.send(feed_id, commands)

    async def read(self, lease_id: str, hashes: Sequence[bytes], *, replica: str) -> KVPayload:
        return await self._replica.read(lease_id, hashes)

    async def write(self, lease_id: str, parcel: KVPayload, *, replica: str) -> None:
        await self._replica.write(lease_id, parcel)

    async def check_health(self) -> None:
        self._replica.thread.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"pressure": self._replica.pressure()}


def _replicas_here(config: ServeConfig) -> int:
    """The most that may share this node's RAM."""
    if config.device == "cpu":
        return max_replicas(config)
    node_id = ray.get_runtime_context().get_node_id()
    gpus = sum(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == node_id)
    return min(max_replicas(config), replicas_that_fit(config, int(gpus)))


def _load(config: ServeConfig, name: str, prefill_only: bool, host_bytes: int | None) -> Engine:
    where = find_device(config.device)
    cpus = stay_near(pci_address(where)) if where.type == "cuda" else None
    hardware = hardware_here(config.device, config.gpu_fraction, _replicas_here(config))
    plan = plan_here(config, replace(hardware, host_bytes=host_bytes or hardware.host_bytes), prefill_only)
    plan = for_pools(config, plan)
    most = f", up to {plan.top_level.kv_tokens:,}," if len(plan.levels) > 1 else ""
    print(
        f"{'Prefill replica' if prefill_only else 'Replica'} {name} on {plan.hardware.name}"
        f"{f', near CPUs {cpus}' if cpus else ''}: {format_size(plan.streamed_bytes)} streamed a pass, "
        f"{plan.kv_tokens:,} tokens of KV{most} and {plan.num_host_blocks * BLOCK_TOKENS:,} in host RAM.",
        *plan.notes,
    )
    return load_engine(
        config,
        plan,
        tqdm,
        text_processor_for(config.model, config.tokenizer).grammar_tokenizer(plan.spec.vocabulary),
    )
