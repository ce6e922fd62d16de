"""Finds and reads a model's config: a folder's, the hub's, or one of the built-in reference shapes."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from engine.core.errors import ModelError
from engine.core.spec import ModelSpec
from engine.models.families import FAMILIES, build_spec
from engine.weights.files import read_json, require


def _shape(family: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    vocabulary, positions, theta = {"qwen2": (152064, 32768, 1e6), "llama": (128256, 131072, 5e5)}[family]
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
    if quantization := fields.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed method")
        raise ModelError(f"Cannot run {model}: it is quantised ({method}). Use the unquantised checkpoint.")
    if family == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**fields)
    except Exception as error:  # transformers raises many kinds for a field that it rejects
        raise ModelError(f"The config.json of {model} is not valid: {error}") from error
    return config


def read_spec(model: str) -> ModelSpec:
    return build_spec(model, read_config(model))
