"""Connections to Ray: a private instance that stays on loopback and leaves no process behind, or a cluster.

Left alone, Ray binds the machine's own address and asks cloud metadata services who hosts it. Preventing
that takes its private code. Every such use is here, and tests/deployments/ guards them.
Ray is imported only inside functions, because it reads its environment on import.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from ipaddress import ip_address
from typing import Any
from unittest.mock import patch

import psutil

from deployments.ray_folder import make_ray_folder
from deployments.signals import sigterm_blocked
from engine.core.errors import HeadraceError
from engine.core.sizes import GiB, MiB

# Settings of Serve for its replicas. They are not for a driver, whose calls the last one breaks.
TRANSPORT = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # a third of the CPU time per streamed token
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(GiB),  # a whole reply with logprobs can pass 4 MiB
    # Nothing of ours blocks an event loop, so messages need not hop between threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
_START_TIMEOUT_S = 300
PROXY_CALLBACK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
# Settings of Serve for its controller, whose HTTP proxies inherit them.
PROXY = {
    PROXY_CALLBACK: "deployments.serve.proxy.configure",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(_START_TIMEOUT_S),  # at Serve's 5, a busy host kills it
}
# Ray's other deadlines for a process to start, which are as short as 30 s.
_START_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": str(_START_TIMEOUT_S),
    "RAY_raylet_start_wait_time_s": str(_START_TIMEOUT_S),
    "RAY_worker_register_timeout_seconds": str(_START_TIMEOUT_S),
    "RAY_agent_register_timeout_ms": str(1000 * _START_TIMEOUT_S),
}
# Or Ray holds back a replica's line when another has printed a similar one.
_EVERY_LINE = {"RAY_DEDUP_LOGS": "0"}
_ENVIRONMENT = _EVERY_LINE | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen one has nothing to drain, and holds a GPU
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "3600",  # loading takes minutes, and shows its own progress
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program would starve the engines
    "no_grpc_proxy": "127.0.0.1,localhost",  # an http_proxy is for the hub alone
}
# Ray's default is 30% of RAM, which pinned weights need more.
_OBJECT_STORE_BYTES = 128 * MiB
_EXIT_TIMEOUT_S = 5


@contextmanager
def local_ray(gpus: int) -> Iterator[Callable[[], None]]:
    """Yields a function that raises if Ray has died."""
    assert "ray" not in sys.modules, "Ray has already read its environment"
    os.environ.update(_ENVIRONMENT)
    # Serve warns about its own calls.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")
    for name, value in _START_TIMEOUTS.items():
        os.environ.setdefault(name, value)
    folder = make_ray_folder()
    os.environ["RAY_TMPDIR"] = folder
    import ray
    from ray._private.node import Node

    try:
        with (
            # The dashboard's head process is what queries the metadata services, even when it is turned off.
            patch.object(Node, "start_api_server"),
            _explaining_failure(folder),
            _without_working_directory(),
            _inherited(TRANSPORT),
            # A shell, `timeout` or systemd signals Ray's processes too, and they must outlast the replies.
            sigterm_blocked(),
        ):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=1,
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
        yield _check_alive
    finally:
        descendants = psutil.Process().children(recursive=True)
        try:
            with patch.object(Node, "kill_all_processes"):  # it would give each a second to obey SIGTERM
                ray.shutdown()
        finally:
            _end(descendants + psutil.Process().children(recursive=True))


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """A connection to a cluster that someone else started, and whose network settings are theirs."""
    if address == "local" or "://" in address:
        raise HeadraceError(f"--address is {address}. Give the head's HOST:PORT, or auto.")
    os.environ.update(_EVERY_LINE)
    import ray

    try:
        with _without_working_directory():
            ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise HeadraceError(f"Cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def start_serve(host: str, port: int, logging_config: dict[str, Any]) -> None:
    """With one HTTP proxy, on the head."""
    from ray import serve
    from ray.exceptions import RayError

    try:
        with patch("ray.serve._private.api.HTTP_PROXY_TIMEOUT", _START_TIMEOUT_S):
            serve.start(
                "HeadOnly",
                http_options={"host": host, "port": port},
                logging_config=logging_config,
                controller_options={"runtime_env": {"env_vars": PROXY}},
            )
    except (RayError, TimeoutError) as error:
        raise HeadraceError(f"Ray Serve did not start: {_last_line(error)}") from error


def serve_address() -> tuple[str, int] | None:
    """Where Serve listens, if it already runs on the cluster."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return None if client is None else (str(client.http_config.host), client.http_config.port)


@contextmanager
def _explaining_failure(folder: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises the base class too
        raise HeadraceError(
            f"Ray did not start, and its logs are in {folder}: {_last_line(error)}"
        ) from error


def _last_line(error: Exception) -> str:
    """Ray's errors hold the traceback of another process."""
    return str(error).strip().rpartition("\n")[2]


@contextmanager
def _inherited(variables: dict[str, str]) -> Iterator[None]:
    """Set only for the processes that the block starts."""
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def _without_working_directory() -> AbstractContextManager[object]:
    """Or workers would import from it, where a user's engine.py would hide ours."""
    from ray.job_config import JobConfig

    return patch.object(JobConfig, "_runtime_env_has_working_dir", return_value=True)


def _check_alive() -> None:
    missing = {"gcs_server", "raylet"}
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_ZOMBIE:
                missing.discard(child.name())
    if missing:
        raise HeadraceError(f"Ray's {min(missing)} process has died, so the server has stopped.")


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _EXIT_TIMEOUT_S)


def keep_replica_on_loopback() -> None:
    """Call from a replica's constructor. Serve then opens a gRPC port, by default on every interface."""
    import ray
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = ray.util.get_node_ip_address()

    def add_loopback_port(server: Any, _everywhere: str) -> Any:
        return add_port_to_grpc_server(server, f"[{address}]:0" if ":" in address else f"{address}:0")

    if ip_address(address).is_loopback:
        patch.object(replica, "add_port_to_grpc_server", add_loopback_port).start()
