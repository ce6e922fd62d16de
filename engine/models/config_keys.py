"""Keys of config.json that change a model's arithmetic in ways that the decoder does not follow.

transformers keeps any key that it does not know, and never reads it. vLLM, or the code that a
model's makers ship with it, reads these.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from engine.models.families import FAMILIES, Family

_OFF_BY_DEFAULT = (
    "ada_rms_norm_t_cond",
    "alibi",
    "attn_logit_softcapping",
    "attention_chunk_size",
    "clip_qkv",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "interleaved_sliding_window",
    "layer_scale",
    "llama_4_scaling",
    "no_rope_layer_interval",
    "no_rope_layers",
    "parallel_attn",
    "per_layer_config",
    "rope_interleave",
    "rope_interleaved",
    "rope_traditional",
    "swiglu_limit",
    "use_alibi",
    "use_bidirectional_attention",
    "use_dynamic_ntk",
    "use_logn_attn",
    "use_parallel_residual",
)
_ONE_BY_DEFAULT = (
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "residual_multiplier",
    "rope_ratio",
    "routed_scaling_factor",
    "scale_emb",
)
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_BY_DEFAULT, (False, [], {})),
    **dict.fromkeys(_ONE_BY_DEFAULT, (1,)),
    # Either of these changes the arithmetic at any value.
    "attention_multiplier": (),
    "scale_depth": (),
    "is_causal": (True,),
    "output_gate_type": ("silu", "swish"),
    "position_embedding_type": ("rope", "rotary"),
    "scoring_func": ("softmax",),
}

_ARCHITECTURES = {
    names[model_type].casefold()
    for names in (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    for model_type in FAMILIES
    if model_type in names
}


def unsupported_key(fields: Mapping[str, Any], family: Family) -> str | None:
    """Describes the first of these fields that the decoder would ignore, if there is one."""
    neutral_values = _NEUTRAL_VALUES | {"attn_output_gate": (family.gated,)}
    if not family.modules_of("head_norms"):
        neutral_values |= {"qk_norm": (False,), "use_qk_norm": (False,)}
    for key, neutral in neutral_values.items():
        if fields.get(key) is not None and fields[key] not in neutral:
            return f"it sets {key} to {fields[key]!r:.80}, which Headrace does not apply"
    if not family.has_sliding_window and _has_window(fields):
        return f"it sets sliding_window to {fields['sliding_window']}, which its family does not have"
    activations = [fields[key] for key in ("hidden_act", "hidden_activation") if fields.get(key)]
    if len(activations) == 2 and activations[0] != activations[1]:
        return "its hidden_act and hidden_activation disagree"
    return None


def _has_window(fields: Mapping[str, Any]) -> bool:
    """Returns whether the config switches on a window that some sequence could outgrow."""
    window = fields.get("sliding_window")
    if not isinstance(window, int) or fields.get("use_sliding_window") is False:
        return False
    return bool(window < fields.get("max_position_embeddings", inf))


def unsupported_architecture(fields: Mapping[str, Any]) -> str | None:
    """Describes an unknown class in `architectures`, which may compute anything whatever its `model_type`."""
    names = fields.get("architectures") or []
    if names and not any(str(name).casefold() in _ARCHITECTURES for name in names):
        return f"its architecture {names[0]} is not a language model of the type {fields['model_type']}"
    return None
