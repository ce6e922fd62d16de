"""`headrace serve`: runs a server until a signal stops it."""

import time
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cluster.replica.worker import describe_missed_itl
from deployments.cli import options
from deployments.cli.config_file import ConfigFile
from deployments.cli.settings_flags import add_settings_flags, parse_settings
from deployments.cli.tables import console, print_plan
from deployments.logs import configure_logging
from deployments.serve.config import ServeConfig
from deployments.signals import Terminated, ignore_stop_signals, interrupt_on_stop_signals, stop_on_signals
from deployments.terminal import erase_bar
from engine.core.plan import Plan
from engine.planning.cost import pass_time_s
from engine.planning.summary import summarise

if TYPE_CHECKING:
    from deployments.server import Server

# A wrapper such as make forwards a SIGTERM that has already reached its whole process
# group. A second signal within this time is therefore taken for a copy of the first.
_DUPLICATE_SIGNAL_WINDOW_S = 1


@add_settings_flags(ServeConfig)
def serve(
    model: options.Model,
    config: ConfigFile = None,
    host: Annotated[
        str | None,
        Option(help="The address to listen on. Default: 127.0.0.1."),
    ] = None,
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="The port to listen on. 0 picks a free one. Default: 8000."),
    ] = None,
    address: Annotated[
        str | None,
        Option(help="Join the Ray cluster at HOST:PORT, or at auto.", rich_help_panel="Replicas"),
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model to OpenAI and Anthropic clients."""
    settings = parse_settings(ServeConfig, model=model, **flags)
    _serve(settings.with_key_from_environment(), address, host, port)


def _serve(config: ServeConfig, address: str | None, host: str | None, port: int | None) -> None:
    from cluster.telemetry.tracing import exporter_classes
    from deployments.server import serve_locally, serve_on_cluster

    configure_logging(config.log_level)
    # This call refuses bad OTEL_* variables now, and not after the model has loaded.
    exporter_classes()
    if host:
        config.refuse_open_server(host)

    if address is None:
        server_context = serve_locally(config, host, port, on_plan=partial(_print_plan, config.max_itl))
    else:
        server_context = serve_on_cluster(address, config, host, port)

    with stop_on_signals(), server_context as server:
        try:
            erase_bar()
            console.print(f"\n{_describe_server(server, config)}", style="bold", soft_wrap=True)
            while True:
                time.sleep(1)
                server.check_alive()
        except Terminated:
            ignore_stop_signals()
        _drain(server)


def _print_plan(max_itl_s: float | None, plan: Plan) -> None:
    summary = summarise(plan)
    pass_s = pass_time_s(plan.base_level)
    if max_itl_s is not None and max_itl_s < pass_s:
        summary["notes"].append(describe_missed_itl(max_itl_s, pass_s))
    print_plan(summary)


def _describe_server(server: "Server", config: ServeConfig) -> str:
    description = f"Serving {config.model_name}"
    if config.synthetic:
        description += " with synthetic weights"
    if server.num_replicas > 1:
        description += f" on {server.num_replicas} replicas"
    return f"{description} at {server.url}/v1"


def _drain(server: "Server") -> None:
    """Waits for the responses under way. Another stop signal ends the wait."""
    is_drained = server.drain(timeout_s=_DUPLICATE_SIGNAL_WINDOW_S)
    if is_drained:
        return
    interrupt_on_stop_signals()
    console.print("Finishing the replies under way. Another signal ends the wait.", soft_wrap=True)
    server.drain()
    ignore_stop_signals()
