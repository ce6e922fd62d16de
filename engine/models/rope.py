"""RoPE's frequencies, from transformers' own definition of each variant."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.core.spec import ModelSpec


def rope_frequencies(spec: ModelSpec, rope: Mapping[str, Any], max_model_len: int) -> tuple[Tensor, float]:
    """Radians per position for each pair that turns, and the factor on cosines and sines."""
    kind = rope["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, spec.rotary_size, 2, dtype=torch.float32) / spec.rotary_size
        return 1.0 / rope["rope_theta"] ** exponents, 1.0
    # Text has one position, so the sections that images would use make no difference.
    parameters = {key: value for key, value in rope.items() if not key.startswith("mrope")}
    config = LlamaConfig(
        head_dim=spec.head_size, max_position_embeddings=spec.max_positions, rope_parameters=parameters
    )
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, seq_len=max_model_len)
    return frequencies, float(factor)
