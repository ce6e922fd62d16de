"""`headrace serve`"""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from cluster.replica.worker import describe_missed_itl
from cluster.settings import KEY_VARIABLE
from deployments.cli import options
from deployments.cli.config_file import ConfigFile
from deployments.cli.engine_flags import takes_engine_flags
from deployments.cli.tables import console, print_plan
from deployments.serve.config import ServeConfig
from deployments.signals import Terminated, ignore_stop_signals, interrupt_on_stop_signals
from engine.planning.cost import pass_time_s
from engine.planning.summary import summarise

if TYPE_CHECKING:
    from deployments.server import Server

# A wrapper such as make forwards a SIGTERM that reached its whole group, so one signal can arrive twice.
_ECHO_S = 1


def _cluster(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel="Replicas", **more)


def _access(help: str) -> Any:
    return Option(help=help, rich_help_panel="Access")


def _time(help: str, panel: str = "Admission") -> Any:
    return Option(help=help, rich_help_panel=panel, metavar="TIME")


@takes_engine_flags
def serve(
    model: options.Model,
    config: ConfigFile = None,
    host: Annotated[str | None, Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="0 picks a free one. Default: 8000.")] = None,
    api_key: Annotated[
        list[str] | None,
        _access(f"Required on every route but /health. Repeat it for several. Or set {KEY_VARIABLE}."),
    ] = None,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Serve other machines with no key.", rich_help_panel="Access")
    ] = False,
    allowed_host: Annotated[
        list[str] | None, _access("A name besides loopback's that clients may use. Repeat it for several.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, _access("Let pages from this origin call the API, or * for all.")
    ] = None,
    heartbeat: Annotated[
        str | None, _time("The longest silence in a stream. Default: 10s.", "Access")
    ] = None,
    served_model_name: Annotated[
        str | None, Option(help="The name that clients ask for. Default: MODEL.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="Take the tokenizer from this model or folder instead.")
    ] = None,
    synthetic: options.Synthetic = False,
    replicas: Annotated[int | None, _cluster("Engines to run. Default: one on every GPU.")] = None,
    prefill_replicas: Annotated[
        int | None, _cluster("Further engines that only compute long prompts. Default: 0.")
    ] = None,
    gpu_fraction: Annotated[float | None, _cluster("Each replica's share of a card. Default: 1.")] = None,
    address: Annotated[str | None, _cluster("Join the Ray cluster at HOST:PORT, or at auto.")] = None,
    ingress_replicas: Annotated[
        int | None, _cluster("Processes that tokenize and route. Default: 1.")
    ] = None,
    max_replicas: Annotated[int | None, _cluster("Autoscale between --replicas and this.")] = None,
    scale_up_delay: Annotated[
        str | None, _time("How long pressure lasts before a replica is added. Default: 15s.", "Replicas")
    ] = None,
    scale_down_delay: Annotated[
        str | None, _time("How long a lull lasts before one is removed. Default: 10m.", "Replicas")
    ] = None,
    drain_timeout: Annotated[
        str | None, _time("How long a stopping replica may finish its replies. Default: 5m.", "Replicas")
    ] = None,
    hang_timeout: Annotated[
        str | None, _time("A pass this long counts as a hang. Default: by the plan, 30s or more.", "Replicas")
    ] = None,
    max_itl: Annotated[
        str | None, _time("The target gap between tokens, such as 100ms. Prefill chunks shrink to keep it.")
    ] = None,
    max_queue: Annotated[
        int | None,
        Option(help="Requests that may wait at an ingress. Default: 256.", rich_help_panel="Admission"),
    ] = None,
    queue_timeout: Annotated[str | None, _time("How long one may wait before a 429. Default: 60s.")] = None,
    **engine: Any,
) -> None:
    """Serve a model to OpenAI and Anthropic clients."""
    settings = options.checked(ServeConfig, locals() | engine)
    _serve(settings.with_key_from_environment(), address, host, port)


def _serve(config: ServeConfig, address: str | None, host: str | None, port: int | None) -> None:
    from cluster.telemetry.tracing import exporter_classes
    from deployments.server import free_address, plan_replica_here, serving_here, serving_on
    from engine.models.config import is_shape

    exporter_classes()  # refuses bad OTEL_* variables before the long load
    if host:
        config.refuse_open_server(host)
    if address is None:
        host, port = free_address(host, port)
        plan = plan_replica_here(config)
        summary = summarise(plan)
        if config.max_itl and config.max_itl < pass_time_s(plan):
            summary["notes"].append(describe_missed_itl(config.max_itl, pass_time_s(plan)))
        print_plan(summary)
        serving = serving_here(config, plan, host, port)
    else:
        serving = serving_on(address, config, host, port)
    if is_shape(config.model) and config.tokenizer is None:
        raise BadParameter(f"{config.model} is a built-in shape, which needs one", param_hint="--tokenizer")
    interrupt_on_stop_signals()
    with suppress(KeyboardInterrupt), serving as server:
        _serve_until_stopped(server, config)


def _serve_until_stopped(server: "Server", config: ServeConfig) -> None:
    host = f"[{server.host}]" if ":" in server.host else server.host
    weights = " with synthetic weights" if config.synthetic else ""
    replicas = f" on {server.replicas} replicas" if server.replicas > 1 else ""
    url = f"http://{host}:{server.port}/v1"
    try:
        console.print(
            f"\nServing {config.model_name}{weights}{replicas} at {url}", style="bold", soft_wrap=True
        )
        while True:
            time.sleep(1)
            server.check_alive()
    except Terminated:
        if server.drain(_ECHO_S):
            return
        interrupt_on_stop_signals()
        console.print("Finishing the replies under way. Another signal ends the wait.", soft_wrap=True)
        server.drain()
        ignore_stop_signals()
