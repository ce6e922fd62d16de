"""RoPE's frequencies, from transformers' own definition of each variant."""

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.core.spec import ModelSpec


def rope_frequencies(spec: ModelSpec, max_model_len: int) -> tuple[Tensor, float]:
    """Radians per position for each pair of a head, and the factor on cosines and sines."""
    kind = spec.rope["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, spec.head_size, 2, dtype=torch.float32) / spec.head_size
        return 1.0 / spec.rope["rope_theta"] ** exponents, 1.0
    config = LlamaConfig(
        head_dim=spec.head_size, max_position_embeddings=spec.max_positions, rope_parameters=dict(spec.rope)
    )
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, seq_len=max_model_len)
    return frequencies, float(factor)
