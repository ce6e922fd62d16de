"""`headrace plan`: shows how a model would fit on a GPU, without loading it."""

import json
from dataclasses import replace
from typing import Annotated, Any

from typer import BadParameter, Option

from deployments.cli import options
from deployments.cli.settings_flags import add_settings_flags, parse_settings
from deployments.cli.tables import print_plan
from engine.core.errors import PlanError
from engine.core.plan import Plan
from engine.core.settings import EngineSettings
from engine.core.sizes import parse_size
from engine.planning.free_ram import usable_host_memory
from engine.planning.host_memory import check_host_memory
from engine.planning.presets import GPUS, preset
from engine.planning.summary import summarise


@add_settings_flags(EngineSettings, omit={"synthetic"})
def plan(
    model: options.Model,
    gpu: Annotated[
        str | None,
        Option(help=f"Plan for a card that is not here: {', '.join(GPUS)}."),
    ] = None,
    replicas: Annotated[
        int | None,
        Option(min=1, help="Engines that share this machine's RAM. Default: one on every GPU."),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        Option(min=1, help="Predict for prompts of this length. Default: 128."),
    ] = None,
    link_speed: Annotated[
        str | None,
        Option(metavar="RATE", help="Host-to-GPU speed, such as 14.7GB/s. A bare number is GB/s."),
    ] = None,
    kernel_efficiency: Annotated[
        float | None,
        Option(help="The share of VRAM bandwidth that decoding reaches, up to 1."),
    ] = None,
    no_overlap: Annotated[
        bool,
        Option("--no-overlap", help="Predict as if compute waited for each copy."),
    ] = False,
    prefill_only: Annotated[
        bool,
        Option("--prefill-only", help="Plan for a replica of the prefill pool."),
    ] = False,
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Show how a model would fit and how fast it would run. Needs only its config.json."""
    settings = parse_settings(EngineSettings, model=model, **flags)
    if gpu is not None and settings.device != "auto":
        raise BadParameter("give either --gpu or --device", param_hint="--gpu")
    if gpu is not None and replicas is not None:
        raise BadParameter("divides this machine's RAM, which --gpu leaves out", param_hint="--replicas")
    if kernel_efficiency is not None and not 0 < kernel_efficiency <= 1:
        raise BadParameter("must be above 0 and at most 1", param_hint="--kernel-efficiency")

    from engine.device.discovery import gpus_named
    from engine.startup import hardware_here, plan_for

    if gpu is None:
        num_replicas = replicas or max(gpus_named(settings.device), 1)
        hardware = hardware_here(settings.device, replicas=num_replicas)
    else:
        num_replicas = 1
        hardware = preset(gpu)
        if settings.vram:
            # A preset's free memory is only a guess, so --vram may exceed it.
            hardware = replace(hardware, vram_bytes=settings.vram)

    if link_speed is not None:
        hardware = replace(hardware, link_bytes_per_s=_parse_link_speed(link_speed))
    if kernel_efficiency is not None:
        hardware = replace(hardware, kernel_efficiency=kernel_efficiency)
    if no_overlap:
        hardware = replace(hardware, overlap=False)

    replica_plan = plan_for(settings, hardware, prefill_only=prefill_only)
    if prefill_only and replica_plan.num_state_blocks:
        raise BadParameter("a hybrid model cannot have a prefill pool", param_hint="--prefill-only")
    if prompt_tokens and prompt_tokens >= replica_plan.max_model_len:
        problem = f"leaves no room for a reply in the plan's context of {replica_plan.max_model_len:,}"
        raise BadParameter(problem, param_hint="--prompt-tokens")

    summary = summarise(replica_plan, prompt_tokens)
    if gpu is None:
        summary["notes"] += _notes_on_host_ram(replica_plan, num_replicas)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_plan(summary)


def _notes_on_host_ram(replica_plan: Plan, num_replicas: int) -> list[str]:
    notes = []
    if num_replicas > 1:
        notes.append(f"This is the plan of each of {num_replicas} replicas, which share the RAM.")
    try:
        check_host_memory(replica_plan, *usable_host_memory(), replicas=num_replicas)
    except PlanError as error:
        notes.append(f"`headrace serve` would refuse this plan here. {error}")
    return notes


def _parse_link_speed(text: str) -> float:
    """Returns the bytes per second that a value of --link-speed stands for."""
    error = BadParameter(f"{text!r} is not a speed; write it like 14.7GB/s", param_hint="--link-speed")

    size = text.strip().removesuffix("/s")
    if size.endswith(("Gb", "Mb")):
        # These units mean bits, but `parse_size` ignores case and would read them as bytes.
        raise error
    if size[-1:].isdigit():
        size += "GB"

    try:
        bytes_per_s = parse_size(size)
    except ValueError:
        raise error from None
    if bytes_per_s == 0:
        raise error
    return bytes_per_s
