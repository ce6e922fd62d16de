"""Patches a replica with synthetic weights to do the same work as one with real weights.

Python imports this file at startup when its folder is on PYTHONPATH. The variable
REPLICA_PATCH selects the patch. Both patches change the model's output.
"""

import os
from typing import Any

from wrapt import register_post_import_hook


def replay_draft_acceptance(levels_module: Any) -> None:
    """Accepts drafts as a real model did, because synthetic weights accept almost none."""
    from benchmarks.speculation.replay import ReplayingSpeculator

    levels_module.Speculator = ReplayingSpeculator.as_recorded


def randomize_expert_routing(startup_module: Any) -> None:
    """Replaces router scores with noise.

    A synthetic router picks nearly the same experts for every token.
    """
    open_device = startup_module.open_device

    def open_device_with_random_routing(*args: Any, **kwargs: Any) -> Any:
        device = open_device(*args, **kwargs)
        route = device.ops.route

        def route_randomly(scores: Any, *args: Any, **kwargs: Any) -> Any:
            return route(scores.normal_(), *args, **kwargs)

        device.ops.route = route_randomly
        return device

    startup_module.open_device = open_device_with_random_routing


patch_name = os.environ.get("REPLICA_PATCH")
if patch_name == "replayed_drafts":
    register_post_import_hook(replay_draft_acceptance, "engine.runner.levels")
elif patch_name == "random_routing":
    register_post_import_hook(randomize_expert_routing, "engine.startup")
