"""`headrace serve`"""

import time
from contextlib import suppress
from typing import Annotated

from typer import BadParameter, Option

from deployments.cli import options
from deployments.cli.tables import console, print_plan
from deployments.config import ServeConfig
from engine.planning.summary import summarise


def serve(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    device: options.Device = "auto",
    dtype: options.DType = "auto",
    vram: options.Vram = None,
    max_model_len: options.MaxModelLen = None,
    kv_tokens: options.KvTokens = None,
    resident_layers: options.ResidentLayers = None,
    served_model_name: Annotated[
        str | None, Option(help="The name that clients ask for. Default: MODEL.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="Take the tokenizer from this model or folder instead.")
    ] = None,
    synthetic: options.Synthetic = False,
) -> None:
    """Serve a model to OpenAI clients."""
    config = options.checked(ServeConfig, locals())

    from deployments.local_server import check_address, interrupt_on_stop_signals, serving
    from engine.models.config import is_shape
    from engine.startup import plan_here

    port = check_address(host, port)
    plan = plan_here(config)
    if is_shape(model) and tokenizer is None:
        raise BadParameter(f"{model} is a built-in shape, which needs one", param_hint="--tokenizer")
    print_plan(summarise(plan))
    interrupt_on_stop_signals()
    with suppress(KeyboardInterrupt), serving(config, plan, host, port) as check_alive:
        address = f"[{host}]" if ":" in host else host
        weights = " with synthetic weights" if synthetic else ""
        name = served_model_name or model
        console.print(
            f"\nServing {name}{weights} at http://{address}:{port}/v1", style="bold", soft_wrap=True
        )
        while True:
            time.sleep(1)
            check_alive()
