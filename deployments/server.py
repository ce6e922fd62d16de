"""Keeps the application deployed while a block runs, on a private Ray or on a cluster that it joins."""

import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from deployments.local_ray import TRANSPORT, joined_ray, local_ray, serve_address, start_serve
from deployments.ray_folder import check_temp_folder
from deployments.serve.config import ServeConfig
from deployments.serve.sizing import (
    for_pools,
    max_replicas,
    min_replicas,
    refuse_numbered_device,
    replicas_that_fit,
    settle,
)
from deployments.signals import interrupt_on_stop_signals
from deployments.text_processor import text_processor_for
from engine.core.errors import HeadraceError, PlanError
from engine.core.plan import Plan
from engine.device.discovery import find_device, gpus_named
from engine.planning.host_memory import check_host_memory, usable_host_memory
from engine.startup import hardware_here, plan_here
from engine.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from ray.serve import Application

logger = logging.getLogger(__name__)

_NAME = "headrace"
_HOST, _PORT = "127.0.0.1", 8000
_LEAVING_S = 30  # a replica that is still starting takes over 10 s to stop
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


@dataclass(frozen=True, slots=True)
class Server:
    host: str
    port: int
    replicas: int
    check_alive: Callable[[], None]
    """Raises once the server can no longer answer."""

    def drain(self, timeout_s: float = inf) -> bool:
        """Take no more requests, and wait for the last reply to end. Returns whether it has."""
        from ray import serve

        serve.delete(_NAME, _blocking=False)
        deadline_s = time.monotonic() + timeout_s
        while (deployed := _NAME in serve.status().applications) and time.monotonic() < deadline_s:
            time.sleep(0.1)
        return not deployed


def free_address(host: str | None, port: int | None) -> tuple[str, int]:
    """Where to serve, once it is known to be free. Port 0 picks one."""
    host, port = host or _HOST, _PORT if port is None else port
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host, port), family=family) as probe:
            return host, int(probe.getsockname()[1])
    except (OSError, UnicodeError) as error:
        raise HeadraceError(
            f"Cannot listen on {host} port {port}: {error}. Change --host or --port."
        ) from error


def plan_replica_here(config: ServeConfig) -> Plan:
    """For the first card, with its share of the RAM. Each replica makes its own."""
    most = max_replicas(settle(config, gpus_named(config.device)))
    return for_pools(config, plan_here(config, hardware_here(config.device, config.gpu_fraction, most)))


@contextmanager
def serving_here(config: ServeConfig, plan: Plan, host: str, port: int) -> Iterator[Server]:
    """`plan` is from `plan_replica_here`."""
    where, gpus = find_device(config.device), gpus_named(config.device)
    if ":" in config.device:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[where.index] if visible else str(where.index)
    config = settle(config, gpus)
    most = max_replicas(config)
    if gpus and most > replicas_that_fit(config, gpus):
        raise PlanError(
            f"{most} replicas do not fit on {gpus} GPU{'s' * (gpus > 1)}. "
            "Ask for fewer, or let them share a card with --gpu-fraction."
        )
    check_host_memory(plan, *usable_host_memory(), replicas=most)
    check_temp_folder()
    # Download and check everything here, where progress bars and errors reach the user directly.
    text_processor_for(config.model, config.tokenizer)
    if not config.synthetic:
        Checkpoint(config.model, plan.spec)
        if config.draft_model and plan.base_level.draft:
            Checkpoint(config.draft_model, plan.base_level.draft.spec)
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Ray would give each worker one thread.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // most, 1)))

    with local_ray(gpus) as check_alive:
        interrupt_on_stop_signals()  # Ray has replaced a handler
        from deployments.serve.application import bind_application

        _start_serve(host, port)
        _run(bind_application(config, {}, plan.hardware.host_bytes))
        yield Server(host, port, min_replicas(config), check_alive)


@contextmanager
def serving_on(address: str, config: ServeConfig, host: str | None, port: int | None) -> Iterator[Server]:
    """HTTP is on the cluster's head, unless Serve already runs there. The cluster is left as it was found."""
    refuse_numbered_device(config)
    folders = {"model": config.model, "tokenizer": config.tokenizer, "draft_model": config.draft_model}
    absolute = {
        key: str(Path(name).resolve()) for key, name in folders.items() if name and Path(name).is_dir()
    }
    config = config.model_copy(update=absolute | {"served_model_name": config.model_name})
    with joined_ray(address):
        interrupt_on_stop_signals()
        import ray
        from ray import serve

        from deployments.serve.application import bind_application

        gpus = int(ray.cluster_resources().get("GPU", 0))
        config = settle(config, gpus)
        if config.device == "cuda" and min_replicas(config) > replicas_that_fit(config, gpus):
            logger.warning("The cluster has %d GPUs, which is too few. Waiting for more to join.", gpus)
        running = serve_address()
        if running is None:
            host, port = free_address(host, 0) if port == 0 else (host or _HOST, port or _PORT)
            _start_serve(host, port)
        elif host not in (None, running[0]) or port not in (None, 0, running[1]):
            raise HeadraceError(
                f"Serve already listens on {running[0]} port {running[1]} there. Leave out --host and --port."
            )
        elif _NAME in serve.status().applications:
            raise HeadraceError(
                f"The cluster already runs an application named {_NAME}. Stop that one first."
            )
        else:
            host, port = running
            config.refuse_open_server(host)
        tracing = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
        server = Server(host, port, min_replicas(config), _check_deployed)
        try:
            _run(bind_application(config, TRANSPORT | tracing))
            yield server
        finally:
            if not server.drain(_LEAVING_S):
                logger.warning("The cluster will remove the application when its replies have ended.")
            elif running is None and not serve.status().applications:
                serve.shutdown()


def _check_deployed() -> None:
    from ray import serve

    if _NAME not in serve.status().applications:
        raise HeadraceError("The application is no longer on the cluster, so the server has stopped.")


def _start_serve(host: str, port: int) -> None:
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    start_serve(host, port, _LOGGING)


def _run(application: "Application") -> None:
    from ray import serve
    from ray.serve.exceptions import RayServeException

    try:
        serve.run(application, name=_NAME, logging_config=_LOGGING)
    except RayServeException as error:  # such as another application on the same route
        raise HeadraceError(f"Serve refused the application: {str(error).splitlines()[-1]}") from error
    except RuntimeError as error:
        # Serve reports a constructor's failure only as the text of its traceback.
        deployments = serve.status().applications[_NAME].deployments.values()
        messages = "\n".join(each.message for each in deployments)
        if known := re.findall(r"^engine\.core\.errors\.\w+: (.*)$", messages, re.MULTILINE):
            raise HeadraceError(known[-1]) from error
        raise
