"""A transformers model that holds the same synthetic weights as Headrace's engine."""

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


def fill(model: Any, where: torch.device, place: Callable[[str], torch.device]) -> None:
    """Generate each parameter on `where`, and keep it where `place` says for its name."""
    source, state = SyntheticWeights(where), {}
    for name, parameter in model.named_parameters():
        state[name] = torch.empty_like(parameter, device=place(name))
        source.read(Part(name, tuple(parameter.shape)), 0, state[name])
    model.load_state_dict(state, assign=True, strict=False)
    model.tie_weights()
