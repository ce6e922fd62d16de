"""RoPE's frequencies, from transformers' own definition of each variant."""

import torch
from torch import Tensor

from engine.core.spec import ModelSpec, RopeSpec
from engine.models.rope_config import QUERY_SCALING_KEYS

# transformers does not read these, and would warn of them.
_OTHER_KEYS = (
    "attn_factor",
    "short_mscale",
    "long_mscale",
    "mrope_section",
    "mrope_interleaved",
    *QUERY_SCALING_KEYS,
)


def rope_frequencies(spec: ModelSpec, rope_spec: RopeSpec, max_model_len: int) -> tuple[Tensor, float]:
    """Returns RoPE's inverse frequencies, and the factor that scales its cosines and sines."""
    rope = rope_spec.parameters
    kind = rope["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, rope_spec.rotary_size, 2, dtype=torch.float32) / rope_spec.rotary_size
        return 1.0 / rope["rope_theta"] ** exponents, 1.0

    # These imports take seconds, and most models do not need them.
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = {key: value for key, value in rope.items() if key not in _OTHER_KEYS}
    config = LlamaConfig(
        head_dim=rope_spec.head_size, max_position_embeddings=spec.max_positions, rope_parameters=parameters
    )
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, seq_len=max_model_len)
    if kind == "yarn" and rope.get("attn_factor") is not None:
        factor *= rope["attn_factor"]
    if kind == "longrope":
        is_long = max_model_len > rope["original_max_position_embeddings"]
        factor = rope.get("long_mscale" if is_long else "short_mscale") or factor
    return frequencies, float(factor)
