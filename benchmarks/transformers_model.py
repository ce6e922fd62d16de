"""Builds a transformers model that holds the same synthetic weights as Headrace's engine."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from engine.core.spec import Part
from engine.models.config import read_config
from engine.weights.synthetic import SyntheticWeights


def empty_model(name: str, dtype: torch.dtype) -> Any:
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(read_config(name), dtype=dtype).eval()


def load_synthetic_weights(
    model: Any, generator_device: torch.device, choose_device: Callable[[str], torch.device]
) -> None:
    """Generates each parameter, and keeps it on the device that `choose_device` gives for its name."""
    source = SyntheticWeights(generator_device)
    state = {}
    for name, parameter in model.named_parameters():
        tensor = torch.empty_like(parameter, device=choose_device(name))
        source.read(Part(name, tuple(parameter.shape)), first_row=0, out=tensor)
        state[name] = tensor
    model.load_state_dict(state, assign=True, strict=False)
    model.tie_weights()
