"""Settles what a config leaves to the hardware."""

from dataclasses import replace

from deployments.serve.config import ServeConfig
from engine.core.errors import PlanError
from engine.core.plan import BLOCK_TOKENS, Plan


def replicas_that_fit(config: ServeConfig, gpus: int) -> int:
    return gpus * int(1 / config.gpu_fraction + 1e-9)


def settle(config: ServeConfig, gpus: int) -> ServeConfig:
    """The config with a device of cpu or cuda, and a number of replicas."""
    on_cpu = config.device == "cpu" or (config.device == "auto" and gpus == 0)
    if on_cpu and config.gpu_fraction != 1:
        raise PlanError(
            "--gpu-fraction needs a GPU. On the CPU, --replicas alone sets how many processes run."
        )
    room = replicas_that_fit(config, gpus) - config.prefill_replicas
    default = 1 if on_cpu or config.max_replicas else max(room, 1)
    return config.model_copy(
        update={"device": "cpu" if on_cpu else "cuda", "replicas": config.replicas or default}
    )


def refuse_numbered_device(config: ServeConfig) -> None:
    """On a cluster that someone else started."""
    if ":" in config.device:
        raise PlanError(f"The device is {config.device}, but on a cluster Ray assigns the GPUs. Use cuda.")


def min_replicas(config: ServeConfig) -> int:
    """Of a settled config, in both pools."""
    return (config.replicas or 1) + config.prefill_replicas


def max_replicas(config: ServeConfig) -> int:
    return (config.max_replicas or config.replicas or 1) + config.prefill_replicas


def for_pools(config: ServeConfig, plan: Plan) -> Plan:
    """Prompts are handed over through the host tier. Refuses a plan that has none, and notes a small one."""
    if config.prefill_replicas and plan.num_state_blocks:
        raise PlanError(
            "--prefill-replicas hand over only KV, and a hybrid model needs its recurrent state too."
        )
    tokens = plan.num_host_blocks * BLOCK_TOKENS
    if not config.prefill_replicas or tokens >= plan.max_model_len:
        return plan
    if not tokens:
        raise PlanError(
            "--prefill-replicas hand their KV over through host RAM, and none is left. Set --host-kv."
        )
    note = f"Host KV takes {tokens:,} tokens of a hand-over, and the rest is computed again. Raise --host-kv."
    return replace(plan, notes=(*plan.notes, note))
