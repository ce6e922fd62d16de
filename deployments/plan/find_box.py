"""Builds a box from a preset, or from what this machine has."""

import psutil

from deployments.plan.box import Box, Ram, count_cards_for
from deployments.serve.config import ServeConfig
from deployments.serve.sizing import max_total_replicas, resolve_config
from engine.device.discovery import card_link, find_device, gpus_named
from engine.planning.cores import usable_cores
from engine.planning.free_ram import usable_host_memory
from engine.planning.presets import Card
from engine.startup import hardware_here


def box_of_cards(config: ServeConfig, card: Card, has_display: bool) -> Box:
    """Returns a box with as many of the card as the replicas take. Its RAM is unknown."""
    resolved_config = resolve_config(config, num_gpus=1)
    num_gpus = count_cards_for(max_total_replicas(resolved_config), resolved_config)
    if ":" in config.device:
        # `--device cuda:N` keeps a server to one card.
        num_gpus = 1
    return Box(
        config=resolved_config,
        device=card,
        num_gpus=num_gpus,
        has_display=has_display,
        card_link=card.link,
    )


def box_here(config: ServeConfig) -> Box:
    """Returns this machine. Like `serve`, it takes the first GPU to stand for all of them."""
    num_gpus = gpus_named(config.device)
    resolved_config = resolve_config(config, num_gpus)
    hardware = hardware_here(config.device, config.gpu_fraction)
    free_bytes, limited_by = usable_host_memory()
    return Box(
        config=resolved_config,
        device=hardware,
        num_gpus=num_gpus,
        has_display=hardware.display_bytes > 0,
        card_link=card_link(find_device(config.device)) if num_gpus else None,
        ram=Ram(psutil.virtual_memory().total, free_bytes, limited_by, is_here=True),
        num_cores=usable_cores(),
    )
