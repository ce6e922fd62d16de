"""Binds the deployments to their settings and their share of the cluster."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import uuid4

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from deployments.local_ray import TRANSPORT
from deployments.serve.autoscaling import follow_pressure
from deployments.serve.config import ServeConfig
from deployments.serve.engine_replica import EngineReplica
from deployments.serve.ingress import Ingress
from deployments.serve.named_router import NamedRouter
from deployments.serve.sizing import refuse_numbered_device, settle
from engine.device.discovery import count_gpus

# Next to nothing, yet enough to stay off a head node that offers no CPUs.
_CPUS = 0.01
_HEALTH_PERIOD_S, _HEALTH_TIMEOUT_S = 2, 10
_PRESSURE_WINDOW_S = 10


def build_app(config: ServeConfig) -> serve.Application:
    """The application for a Serve config file, whose `args` are the flags of `headrace serve`."""
    config = ServeConfig.model_validate(config).with_key_from_environment()  # from Python, a dict will do
    refuse_numbered_device(config)
    gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else count_gpus()
    return bind_application(settle(config, gpus), TRANSPORT)


def bind_application(
    config: ServeConfig, environment: Mapping[str, str], host_bytes: int | None = None
) -> serve.Application:
    """`config` has been settled. `environment` is what the replicas need and would not inherit.

    `host_bytes` is each replica's share of RAM. Without it, each looks at its node as it starts.
    """
    actor: dict[str, Any] = {"num_cpus": _CPUS}
    if environment:
        actor["runtime_env"] = {"env_vars": dict(environment)}
    common: dict[str, Any] = {
        # Admission is ours, so Serve's limit of 5 must not queue anything.
        "max_ongoing_requests": 10_000,
        # A model that failed to load will fail again, after as long a wait.
        "max_constructor_retry_count": 1,
        "graceful_shutdown_timeout_s": config.drain_timeout,
        "graceful_shutdown_wait_loop_s": 0.5,
    }
    pool = partial(
        serve.deployment,
        EngineReplica,
        ray_actor_options=actor | {"num_gpus": config.gpu_fraction if config.device == "cuda" else 0},
        request_router_config={"request_router_class": NamedRouter},
        health_check_period_s=_HEALTH_PERIOD_S,
        health_check_timeout_s=_HEALTH_TIMEOUT_S,
        **common,
    )
    ingress = serve.deployment(
        Ingress, name="ingress", num_replicas=config.ingress_replicas, ray_actor_options=actor, **common
    )
    application_id = uuid4().hex
    pools = [pool(name="engine", **_scaling(config)).bind(config, False, host_bytes, application_id)]
    if config.prefill_replicas:
        prefill = pool(name="prefill", num_replicas=config.prefill_replicas)
        pools.append(prefill.bind(config, True, host_bytes, application_id))
    return ingress.bind(config, *pools)


def _scaling(config: ServeConfig) -> dict[str, Any]:
    assert config.replicas is not None
    if config.max_replicas is None:
        return {"num_replicas": config.replicas}
    autoscaling = AutoscalingConfig(
        min_replicas=config.replicas,
        max_replicas=config.max_replicas,
        upscale_delay_s=config.scale_up_delay,
        downscale_delay_s=config.scale_down_delay,
        look_back_period_s=_PRESSURE_WINDOW_S,
        metrics_interval_s=2,
        policy=AutoscalingPolicy(policy_function=follow_pressure),
    )
    return {"autoscaling_config": autoscaling}
