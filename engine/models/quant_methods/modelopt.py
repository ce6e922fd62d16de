"""The method `modelopt`, which NVIDIA's Model Optimizer writes."""

from typing import Any

from engine.core.formats.quantised import BLOCK_SCALED_GROUPS, CodeType
from engine.core.quant_config import QuantRule, StoredFormat
from engine.models.quant_methods.keys import (
    ALL_BUT_THE_HEAD,
    Unsupported,
    name_pattern,
    refuse_other_keys,
    refuse_other_method_keys,
    rule_for_any,
)
from engine.weights.files import fetch, read_json

# `config_groups` repeats `quant_algo` and `quantized_layers` in the words of compressed-tensors.
_KEYS = """
    config_groups exclude_modules group_size kv_cache_deployment_supported kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_scheme producer quant_algo quant_library
    quantized_layers
"""
# Algorithms that differ only in their activations have the same weights.
_KINDS: dict[str, CodeType] = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",
    "MXFP8": "mxfp8",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
_DEFAULT_BLOCK_SIZE = 128


def read_hf_quant_config(model: str) -> dict[str, Any] | None:
    """Returns the config of a checkpoint that describes its quantisation in a file of ModelOpt's own."""
    path = fetch(model, "hf_quant_config.json")
    fields = read_json(path).get("quantization") if path else None
    # Without an algorithm, it quantises only the KV cache.
    if not isinstance(fields, dict) or not fields.get("quant_algo"):
        return None
    return {**fields, "quant_method": "modelopt"}


def read_modelopt(fields: dict[str, Any]) -> list[QuantRule]:
    ignored: list[str] = []
    for key in ("ignore", "exclude_modules"):
        ignored += fields.get(key) or ()
    rules = rule_for_any(map(_with_children, ignored), None)
    if fields["quant_algo"] == "MIXED_PRECISION":
        names_by_format: dict[StoredFormat, list[str]] = {}
        for name, layer in fields["quantized_layers"].items():
            names_by_format.setdefault(_read_format(layer), []).append(name)
            refuse_other_keys(layer, "group_size quant_algo")
        for stored, names in names_by_format.items():
            rules += rule_for_any(map(_with_children, names), stored)
    else:
        rules.append(QuantRule(ALL_BUT_THE_HEAD, _read_format(fields)))
    refuse_other_method_keys(fields, _KEYS)
    return rules


def _with_children(name: str) -> str:
    return rf"{name_pattern(name)}(\.|$)"


def _read_format(fields: dict[str, Any]) -> StoredFormat:
    algorithm = str(fields["quant_algo"]).upper()
    kind = _KINDS.get(algorithm)
    if kind is None:
        raise Unsupported(f"with the algorithm {algorithm}")
    if algorithm == "FP8_PB_WO":
        size = int(fields.get("group_size") or _DEFAULT_BLOCK_SIZE)
        return StoredFormat("floats", kind, group=size, block_rows=size)
    group = BLOCK_SCALED_GROUPS.get(kind, 0)
    if group and fields.get("group_size") not in (None, group):
        raise Unsupported(f"as {algorithm} with groups of {fields['group_size']}")
    return StoredFormat("floats", kind, group)
