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

from engine.models.families import MODEL_TYPES, Family

_OFF_BY_DEFAULT = (
    "ada_rms_norm_t_cond",
    "alibi",
    "attn_logit_softcapping",
    "attention_chunk_size",
    "attention_k_eq_v",
    "clip_qkv",
    "dual_chunk_attention_config",
    "enable_moe_block",
    "final_logit_softcapping",
    "global_head_dim",
    "hidden_size_per_layer_input",
    "interleaved_sliding_window",
    "layer_scale",
    "llama_4_scaling",
    "no_rope_layer_interval",
    "no_rope_layers",
    "num_kv_shared_layers",
    "parallel_attn",
    "per_layer_config",
    "rope_interleave",
    "rope_interleaved",
    "rope_traditional",
    "swiglu_alpha",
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
_SYNONYMS = (("hidden_act", "hidden_activation"), ("num_experts_per_tok", "experts_per_token"))
_KEYS_THAT_DIFFER_BY_LAYER = {"head_dim", "num_key_value_heads"}

_ARCHITECTURES = {
    names[model_type].casefold()
    for names in (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    for model_type in MODEL_TYPES
    if model_type in names
}


def unsupported_key(fields: Mapping[str, Any], family: Family) -> str | None:
    """Describes the first of these fields that the decoder would ignore, if there is one."""
    neutral_values = _NEUTRAL_VALUES | {"attn_output_gate": (family.gated,)}
    if not family.modules_of("head_norms"):
        neutral_values |= {"qk_norm": (False,), "use_qk_norm": (False,)}
    for key in family.applied_keys:
        del neutral_values[key]
    if problem := _other_value(fields, neutral_values):
        return problem
    if not family.has_sliding_window and _has_window(fields):
        return f"it sets sliding_window to {fields['sliding_window']}, which its family does not have"
    for key, synonym in _SYNONYMS:
        if fields.get(key) and fields.get(synonym) and fields[key] != fields[synonym]:
            return f"its {key} and {synonym} disagree"
    for key in family.applied_keys:
        if key in (*_ONE_BY_DEFAULT, "attention_multiplier") and not fields.get(key, 1):
            return f"its {key} is {fields[key]!r}, which cannot be a multiplier"
    return None


def unsupported_variant(config: Any, family: Family) -> str | None:
    """Describes a setting of this text config, or a default, that the decoder cannot follow."""
    if other_keys := set(config.per_layer_attributes or ()) - _KEYS_THAT_DIFFER_BY_LAYER:
        return f"its per_layer_config sets {min(other_keys)}, which Headrace does not apply layer by layer"
    values = {key: getattr(config, key, None) for key in family.supported_values}
    return _other_value(values, family.supported_values)


def _other_value(fields: Mapping[str, Any], allowed_values: Mapping[str, tuple[Any, ...]]) -> str | None:
    for key, allowed in allowed_values.items():
        if fields.get(key) is not None and fields[key] not in allowed:
            return f"it sets {key} to {fields[key]!r:.80}, which Headrace does not apply"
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
