"""Headrace serves language models larger than their GPU, with the checkpoint's exact weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace import _shadowing

if TYPE_CHECKING:
    from deployments.offline import LLM, BatchError, Completion
    from deployments.serve.application import build_app
    from engine.core.errors import HeadraceError
    from engine.core.request import SamplingParams

__all__ = ["LLM", "BatchError", "Completion", "HeadraceError", "SamplingParams", "build_app"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "LLM": "deployments.offline",
    "BatchError": "deployments.offline",
    "Completion": "deployments.offline",
    "HeadraceError": "engine.core.errors",
    "SamplingParams": "engine.core.request",
    "build_app": "deployments.serve.application",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    _shadowing.check()
    return getattr(import_module(_HOMES[name]), name)
