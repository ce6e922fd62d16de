"""`headrace plan`"""

import json
from dataclasses import replace
from typing import Annotated, Any

from typer import BadParameter, Option

from deployments.cli import options
from deployments.cli.engine_flags import takes_engine_flags
from deployments.cli.tables import print_plan
from engine.core.errors import PlanError
from engine.core.settings import EngineSettings
from engine.core.sizes import parse_size
from engine.planning.host_memory import check_host_memory, usable_host_memory
from engine.planning.presets import GPUS, preset
from engine.planning.summary import summarise


@takes_engine_flags
def plan(
    model: options.Model,
    gpu: Annotated[str | None, Option(help=f"Plan for a card that is not here: {', '.join(GPUS)}.")] = None,
    replicas: Annotated[
        int | None, Option(min=1, help="Engines that share this machine's RAM. Default: one on every GPU.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Predict for prompts of this length. Default: 128.")
    ] = None,
    link_speed: Annotated[
        str | None, Option(metavar="RATE", help="Host-to-GPU speed, such as 14.7GB/s. A bare number is GB/s.")
    ] = None,
    kernel_efficiency: Annotated[
        float | None, Option(help="The share of VRAM bandwidth that decoding reaches, up to 1.")
    ] = None,
    no_overlap: Annotated[
        bool, Option("--no-overlap", help="Predict as if compute waited for each copy.")
    ] = False,
    prefill_only: Annotated[
        bool, Option("--prefill-only", help="Plan for a replica of the prefill pool.")
    ] = False,
    as_json: options.AsJson = False,
    **engine: Any,
) -> None:
    """Show how a model would fit and how fast it would run. Needs only its config.json."""
    settings = options.checked(EngineSettings, locals() | engine)
    if gpu is not None and settings.device != "auto":
        raise BadParameter("give either --gpu or --device", param_hint="--gpu")
    if gpu is not None and replicas is not None:
        raise BadParameter("divides this machine's RAM, which --gpu leaves out", param_hint="--replicas")
    if kernel_efficiency is not None and not 0 < kernel_efficiency <= 1:
        raise BadParameter("must be above 0 and at most 1", param_hint="--kernel-efficiency")

    from engine.device.discovery import gpus_named
    from engine.startup import hardware_here, plan_for

    if gpu is None:
        replicas = replicas or max(gpus_named(settings.device), 1)
        hardware = hardware_here(settings.device, replicas=replicas)
    else:
        replicas, hardware = 1, preset(gpu)
    hardware = replace(
        hardware,
        # A preset's free memory is only a guess, so --vram may exceed it.
        vram_bytes=hardware.vram_bytes if gpu is None else settings.vram or hardware.vram_bytes,
        link_bytes_per_s=hardware.link_bytes_per_s if link_speed is None else _bytes_per_s(link_speed),
        kernel_efficiency=kernel_efficiency or hardware.kernel_efficiency,
        overlap=hardware.overlap and not no_overlap,
    )
    made = plan_for(settings, hardware, prefill_only)
    if prefill_only and made.num_state_blocks:
        raise BadParameter("a hybrid model cannot have a prefill pool", param_hint="--prefill-only")
    if prompt_tokens and prompt_tokens >= made.max_model_len:
        problem = f"leaves no room for a reply in the plan's context of {made.max_model_len:,}"
        raise BadParameter(problem, param_hint="--prompt-tokens")
    summary = summarise(made, prompt_tokens)
    if replicas > 1:
        summary["notes"].append(f"This is the plan of each of {replicas} replicas, which share the RAM.")
    if gpu is None:
        try:
            check_host_memory(made, *usable_host_memory(), replicas=replicas)
        except PlanError as error:
            summary["notes"].append(f"`headrace serve` would refuse this plan here. {error}")
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_plan(summary)


def _bytes_per_s(text: str) -> float:
    size = text.strip().removesuffix("/s")
    try:
        rate = parse_size(size + "GB" if size[-1:].isdigit() else size)
    except ValueError:
        rate = 0
    if rate == 0 or size.endswith(("Gb", "Mb")):  # which would be bits
        raise BadParameter(f"{text!r} is not a speed; write it like 14.7GB/s", param_hint="--link-speed")
    return rate
