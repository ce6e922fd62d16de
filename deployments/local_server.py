"""Serves a model from this machine until told to stop."""

import logging
import os
import re
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cluster.text.codec import Codec
from deployments.config import ServeConfig
from deployments.local_ray import local_ray
from engine.core.errors import HeadraceError
from engine.core.plan import Plan
from engine.device.discovery import find_device
from engine.planning.host_memory import check_host_memory, usable_host_memory
from engine.weights.checkpoint import Checkpoint

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def check_address(host: str, port: int) -> int:
    """The port to serve on, once it is known to be free. 0 picks one."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, UnicodeError) as error:
        raise HeadraceError(
            f"Cannot listen on {host} port {port}: {error}. Change --host or --port."
        ) from error


@contextmanager
def serving(config: ServeConfig, plan: Plan, host: str, port: int) -> Iterator[Callable[[], None]]:
    """The server answers while the block runs. Yields a function that raises once it no longer can."""
    check_host_memory(plan, *usable_host_memory(), with_server=True)
    # Download and check everything here, where progress bars and errors reach the user directly.
    Codec(config.tokenizer or config.model)
    if not config.synthetic:
        Checkpoint(config.model, plan.spec)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # Ray would give a worker one

    where = find_device(config.device)
    if where.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[where.index] if visible else str(where.index)
    with local_ray(gpus=int(where.type == "cuda")) as check_alive:
        interrupt_on_stop_signals()  # Ray has replaced a handler
        _deploy(config.model_copy(update={"device": where.type}), plan, host, port)
        yield check_alive


def interrupt_on_stop_signals() -> None:
    """The first signal raises KeyboardInterrupt. Later ones are ignored, so that the clean-up finishes."""

    def interrupt(*_: object) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in _STOP_SIGNALS:
        if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # respect nohup
            signal.signal(each, interrupt)


def _deploy(config: ServeConfig, plan: Plan, host: str, port: int) -> None:
    from ray import serve

    from deployments.application import bind_application

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    logging_config = {"log_level": "WARNING", "enable_access_log": False}
    serve.start(http_options={"host": host, "port": port}, logging_config=logging_config)
    try:
        serve.run(bind_application(config, plan), name="headrace", logging_config=logging_config)
    except RuntimeError as error:
        # Serve reports a constructor's failure only as the text of its traceback.
        deployments = serve.status().applications["headrace"].deployments.values()
        messages = "\n".join(each.message for each in deployments)
        if known := re.findall(r"^engine\.core\.errors\.\w+: (.*)$", messages, re.MULTILINE):
            raise HeadraceError(known[-1]) from error
        raise
