"""Finds and reads a model's config: a folder's, the hub's, or one of the built-in reference shapes."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from engine.core.errors import ModelError
from engine.core.spec import ModelSpec
from engine.models.config_keys import unsupported_architecture, unsupported_key, unsupported_variant
from engine.models.drafter_specs import ASSISTANT_TYPES, as_assistant, assistant_text_fields, build_mtp_spec
from engine.models.families import FAMILIES, MODEL_TYPES, family_of
from engine.models.quant_config import with_quant_config
from engine.models.quant_methods.modelopt import read_hf_quant_config
from engine.models.rope_config import read_rope, rope_conflict
from engine.models.specs import build_spec
from engine.weights.files import commit_of, read_model_config

_QWEN2_5 = {
    "model_type": "qwen2",
    "dtype": "bfloat16",
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
}

SHAPES: dict[str, dict[str, Any]] = {
    "qwen2.5-7b": {
        **_QWEN2_5,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen2.5-14b": {
        **_QWEN2_5,
        "hidden_size": 5120,
        "intermediate_size": 13824,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
    },
    "qwen2.5-32b": {
        **_QWEN2_5,
        "hidden_size": 5120,
        "intermediate_size": 27648,
        "num_hidden_layers": 64,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.5-27b": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    },
}
"""Configs without weights, for planning and for benchmarks on synthetic ones."""


def is_shape(model: str) -> bool:
    return model.lower() in SHAPES and not Path(model).is_dir()


def read_config(model: str) -> PreTrainedConfig:
    return _parse_config(model, _read_fields(model))


def _read_fields(model: str) -> dict[str, Any]:
    return dict(SHAPES[model.lower()]) if is_shape(model) else read_model_config(model)


def _parse_config(model: str, fields: dict[str, Any]) -> PreTrainedConfig:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in MODEL_TYPES:
        raise ModelError(
            f"Cannot run {model}: its model_type {family!r} is not one of {', '.join(MODEL_TYPES)}."
        )
    # MLX has a key of its own, and names no method.
    if "quantization" in fields and "quant_method" not in (fields.get("quantization_config") or ()):
        fields["quantization_config"] = {"quant_method": "mlx"}
    if family == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"
    # Some copies of Ministral 3 give the whole model the type of its text model.
    if family == "ministral3" and "text_config" in fields:
        fields["model_type"] = "mistral3"
    try:
        # transformers edits nested fields in place.
        config: PreTrainedConfig = AutoConfig.for_model(**deepcopy(fields))
    # It raises many kinds of error for a field that it rejects.
    except Exception as error:
        raise ModelError(f"The config.json of {model} is not valid: {error}") from error
    if problem := _dropped_setting(fields, config):
        raise ModelError(f"Cannot run {model}: {problem}.")
    return config


def _dropped_setting(fields: dict[str, Any], config: PreTrainedConfig) -> str | None:
    """Describes a setting in config.json's `fields` that the spec would ignore, if there is one."""
    text_config = config.get_text_config()
    if text_config.model_type not in FAMILIES:
        return f"its text model's type {text_config.model_type!r} is not one of {', '.join(FAMILIES)}"
    family = family_of(text_config)
    if problem := unsupported_variant(text_config, family):
        return problem
    rope = read_rope(text_config)
    for section in (fields, fields.get("text_config") or {}):
        if problem := unsupported_key(section, family) or rope_conflict(section, rope):
            return problem
    return unsupported_architecture(fields)


def read_spec(model: str) -> ModelSpec:
    fields = _read_fields(model)
    is_assistant = fields.get("model_type") in ASSISTANT_TYPES
    config = _parse_config(model, assistant_text_fields(model, fields) if is_assistant else fields)
    spec = replace(build_spec(model, config), commit=None if is_shape(model) else commit_of(model))
    if is_assistant:
        spec = as_assistant(spec, fields["backbone_hidden_size"])
    if quantization := _read_quantization_fields(model, config):
        spec = with_quant_config(spec, quantization)
    return replace(spec, mtp=build_mtp_spec(spec, config))


def _read_quantization_fields(model: str, config: PreTrainedConfig) -> Any:
    for each in (config, config.get_text_config()):
        if fields := getattr(each, "quantization_config", None):
            return fields
    return None if is_shape(model) else read_hf_quant_config(model)
