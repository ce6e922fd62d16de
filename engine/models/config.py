"""Finds and reads a model's config: a folder's, the hub's, or one of the built-in reference shapes."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from engine.core.errors import ModelError
from engine.core.spec import ModelSpec
from engine.models.config_keys import unsupported_architecture, unsupported_key
from engine.models.families import FAMILIES
from engine.models.published import as_published
from engine.models.rope_config import read_ropes, rope_conflict
from engine.models.specs import build_spec
from engine.weights.files import read_json, require


def _shape(family: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    vocabulary, positions, theta = {
        "qwen2": (152064, 32768, 1e6),
        "llama": (128256, 131072, 5e5),
        "qwen3_moe": (151936, 40960, 1e6),
        "qwen3_5_text": (248320, 262144, 1e7),
    }[family]
    return {
        "model_type": family,
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "rope_theta": theta,
    }


SHAPES = {
    "qwen2.5-7b": _shape("qwen2", 3584, 18944, 28, 28, 4),
    "llama-3.1-8b": _shape("llama", 4096, 14336, 32, 32, 8),
    "qwen2.5-14b": _shape("qwen2", 5120, 13824, 48, 40, 8),
    "qwen2.5-32b": _shape("qwen2", 5120, 27648, 64, 40, 8),
    "qwen3-30b-a3b": _shape("qwen3_moe", 2048, 6144, 48, 32, 4)
    | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    "qwen3.5-27b": _shape("qwen3_5_text", 5120, 17408, 64, 24, 4)
    | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 48},
}
"""Configs without weights, for planning and for benchmarks on synthetic ones."""


def is_shape(model: str) -> bool:
    return model.lower() in SHAPES and not Path(model).is_dir()


def read_config(model: str) -> PreTrainedConfig:
    fields = dict(SHAPES[model.lower()]) if is_shape(model) else read_json(require(model, "config.json"))
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(
            f"Cannot run {model}: its model_type {family!r} is not one of {', '.join(FAMILIES)}."
        )
    if "quantization" in fields and "quant_method" not in (fields.get("quantization_config") or ()):
        fields["quantization_config"] = {"quant_method": "mlx"}  # which names no method
    if family == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**deepcopy(fields))  # it edits nested fields
    except Exception as error:  # transformers raises many kinds for a field that it rejects
        raise ModelError(f"The config.json of {model} is not valid: {error}") from error
    if problem := _dropped_setting(fields, config):
        raise ModelError(f"Cannot run {model}: {problem}.")
    return config


def _dropped_setting(fields: dict[str, Any], config: PreTrainedConfig) -> str | None:
    """Names what config.json's `fields` ask for that a spec made from `config` would leave out."""
    family = FAMILIES[config.model_type]
    rope = read_ropes(config.get_text_config())[0]
    for section in (fields, fields.get("text_config") or {}):
        if problem := unsupported_key(section, family) or rope_conflict(section, rope):
            return problem
    return unsupported_architecture(fields)


def read_spec(model: str) -> ModelSpec:
    config = read_config(model)
    spec = build_spec(model, config)
    for each in (config, config.get_text_config()):
        if fields := getattr(each, "quantization_config", None):
            return as_published(spec, fields)
    return spec
