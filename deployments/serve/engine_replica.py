"""The deployment that holds one engine. Each replica plans for the GPU that Ray gave it."""

import logging
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import ray
from ray import serve

from cluster.protocol import Command, Report
from cluster.replica.replica import Replica
from deployments.imports import import_engine
from deployments.local_ray import keep_replica_on_loopback
from deployments.logs import configure_logging
from deployments.progress import LoggedProgress, logged_phase
from deployments.serve.application_store import ApplicationStore
from deployments.serve.config import ServeConfig
from deployments.serve.sizing import check_kv_handover, max_total_replicas, replicas_that_fit
from engine.core.plan import Plan
from engine.core.sizes import format_size
from engine.device.numa import stay_near
from engine.engine import Engine
from engine.scheduling.pinned_blocks import KVPayload

logger = logging.getLogger(__name__)


class EngineReplica:
    """Exposes a `Replica` through Serve. Only `NamedRouter` reads the `replica` argument of a call."""

    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, store: ApplicationStore, prefill_only: bool, host_bytes: int | None
    ) -> None:
        keep_replica_on_loopback()
        name = serve.get_replica_context().replica_id.unique_id
        configure_logging(config.log_level, source=f"{'prefill ' if prefill_only else ''}replica {name}")
        load = partial(_plan_and_load_engine, config, prefill_only=prefill_only, host_bytes=host_bytes)
        self._replica = Replica(load, config)
        with store.recording_startup_error():
            await self._replica.thread.start()
            store.check_same_model(config.model, self._replica.thread.info.model_digest)

    async def reports(self, stream_id: str, *, replica: str) -> AsyncGenerator[Report, None]:
        async with aclosing(self._replica.reports(stream_id)) as reports:
            async for report in reports:
                yield report

    async def send(self, stream_id: str, commands: list[Command], *, replica: str) -> None:
        await self._replica.send(stream_id, commands)

    async def read(self, pin_id: str, hashes: Sequence[bytes], *, replica: str) -> KVPayload:
        return await self._replica.read(pin_id, hashes)

    async def write(self, pin_id: str, payload: KVPayload, *, replica: str) -> None:
        await self._replica.write(pin_id, payload)

    # Serve calls the next two methods periodically.

    async def check_health(self) -> None:
        self._replica.thread.check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"demand": self._replica.demand()}


def _plan_and_load_engine(config: ServeConfig, prefill_only: bool, host_bytes: int | None) -> Engine:
    with logged_phase("Importing torch"):
        import_engine()
    from deployments.text_processor import text_processor_for
    from engine.device.discovery import find_device, pci_address
    from engine.startup import hardware_here, load_engine, plan_here

    torch_device = find_device(config.device)
    nearby_cpus = None
    if torch_device.type == "cuda":
        nearby_cpus = stay_near(pci_address(torch_device))

    hardware = hardware_here(config.device, config.gpu_fraction, replicas=_max_replicas_on_node(config))
    if host_bytes:
        hardware = replace(hardware, host_bytes=host_bytes)
    plan = plan_here(config, hardware, prefill_only=prefill_only)
    plan = check_kv_handover(config, plan)
    logger.info(_describe_replica(plan, nearby_cpus))
    for note in plan.notes:
        logger.info(note)

    grammar_tokenizer = text_processor_for(config).grammar_tokenizer(plan.spec.vocabulary)
    return load_engine(config, plan, LoggedProgress, grammar_tokenizer)


def _max_replicas_on_node(config: ServeConfig) -> int:
    """Returns the most replicas that may come to share this node's RAM."""
    if config.device == "cpu":
        return max_total_replicas(config)

    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    num_gpus = int(node["Resources"].get("GPU", 0))
    return min(max_total_replicas(config), replicas_that_fit(config, num_gpus))


def _describe_replica(plan: Plan, nearby_cpus: str | None) -> str:
    model = plan.spec.name
    if plan.spec.commit:
        model += f" at commit {plan.spec.commit}"
    place = plan.hardware.name
    if nearby_cpus:
        place += f", near CPUs {nearby_cpus}"

    kv_size = f"{plan.kv_tokens:,} tokens of KV"
    if len(plan.levels) > 1:
        kv_size += f", up to {plan.top_level.kv_tokens:,},"
    return (
        f"Process {os.getpid()} loads {model} on {place}: "
        f"{format_size(plan.streamed_bytes)} streamed a pass, "
        f"{kv_size} and {plan.host_kv_tokens:,} in host RAM."
    )
