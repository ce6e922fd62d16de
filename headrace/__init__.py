"""Headrace serves language models larger than their GPU, with the checkpoint's exact weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace._shadowing import check_packages_are_not_shadowed

if TYPE_CHECKING:
    from deployments.offline import LLM, BatchError, Completion
    from deployments.serve.application import build_app
    from engine.core.errors import HeadraceError
    from engine.core.request import SamplingParams

__all__ = ["LLM", "BatchError", "Completion", "HeadraceError", "SamplingParams", "build_app"]

# The module that defines each export. It is imported on first use, so that the command
# line starts without torch.
_EXPORT_MODULES = {
    "LLM": "deployments.offline",
    "BatchError": "deployments.offline",
    "Completion": "deployments.offline",
    "HeadraceError": "engine.core.errors",
    "SamplingParams": "engine.core.request",
    "build_app": "deployments.serve.application",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    check_packages_are_not_shadowed()
    module = import_module(_EXPORT_MODULES[name])
    return getattr(module, name)
