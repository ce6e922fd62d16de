"""Patches a replica with synthetic weights to accept drafts as one with real weights does.

Python imports this file at startup when its folder is on PYTHONPATH. The patch changes the model's output.
"""

from typing import Any

from wrapt import register_post_import_hook


def replay_draft_acceptance(levels_module: Any) -> None:
    """Accepts drafts as a real model did, because synthetic weights accept almost none."""
    from benchmarks.speculation.replay import ReplayingSpeculator

    levels_module.Speculator = ReplayingSpeculator.as_recorded


register_post_import_hook(replay_draft_acceptance, "engine.runner.levels")
