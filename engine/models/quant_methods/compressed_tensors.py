"""The method `compressed-tensors`, which llm-compressor writes."""

from dataclasses import replace
from typing import Any

from engine.core.quant_config import QuantRule, StoredFormat
from engine.models.quant_methods.keys import (
    ALL_BUT_THE_HEAD,
    Unsupported,
    block_size,
    name_pattern,
    refuse_other_keys,
    refuse_other_method_keys,
    rule_for_any,
)

_KEYS = """
    config_groups format global_compression_ratio kv_cache_scheme provider quantization_status
    sparsity_config version
"""
_SCHEME_KEYS = "format input_activations output_activations targets weights"
_WEIGHT_KEYS = """
    block_structure group_size num_bits observer observer_kwargs scale_dtype strategy type zp_dtype
"""
_STRATEGIES = (None, "tensor", "channel", "group", "block")
_FORMATS = {
    # The keys are the format, the type and the number of bits.
    ("float-quantized", "float", 8): StoredFormat("floats", "fp8", group=0),
    ("naive-quantized", "float", 8): StoredFormat("floats", "fp8", group=0),
    ("mxfp8-quantized", "float", 8): StoredFormat("floats", "mxfp8", group=32),
    ("mxfp4-pack-quantized", "float", 4): StoredFormat("floats", "mxfp4", group=32),
    ("nvfp4-pack-quantized", "float", 4): StoredFormat("floats", "nvfp4", group=16),
    ("pack-quantized", "int", 4): StoredFormat("pack-quantized", "int4", group=0),
    ("pack-quantized", "int", 8): StoredFormat("pack-quantized", "int8", group=0),
    ("int-quantized", "int", 8): StoredFormat("int-quantized", "int8", group=0),
}


def read_compressed_tensors(fields: dict[str, Any]) -> list[QuantRule]:
    """A name matches only that very module, and beats a regular expression, which beats a class."""
    sparsity = (fields.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise Unsupported(f"with a sparsity_config in the format {sparsity}")
    refuse_other_method_keys(fields, _KEYS)

    by_name = []
    by_regex = []
    by_class = []
    for scheme in fields["config_groups"].values():
        stored = _read_format(scheme, fields.get("format"))
        targets = scheme.get("targets") or ["Linear"]
        by_name += rule_for_any([_pattern(each) for each in targets if not each.startswith("re:")], stored)
        by_regex += rule_for_any([_pattern(each) for each in targets if each.startswith("re:")], stored)
        if "Linear" in targets:
            by_class.append(QuantRule(ALL_BUT_THE_HEAD, stored))
    ignored = rule_for_any(map(_pattern, fields.get("ignore") or ()), None)
    return [*ignored, *by_name, *by_regex, *by_class]


def _pattern(target: str) -> str:
    return target.removeprefix("re:") if target.startswith("re:") else f"{name_pattern(target)}$"


def _read_format(scheme: dict[str, Any], default_layout: str | None) -> StoredFormat | None:
    """Returns None if the scheme quantises only activations."""
    refuse_other_keys(scheme, _SCHEME_KEYS)
    weights = scheme["weights"]
    if weights is None:
        return None
    layout = scheme.get("format") or default_layout or "float-quantized"
    stored = _FORMATS.get((layout, weights["type"], weights["num_bits"]))
    if stored is None:
        raise Unsupported(f"in the format {layout}, with the type {weights['type']}{weights['num_bits']}")
    strategy = weights.get("strategy")
    if strategy not in _STRATEGIES and (strategy, stored.kind) != ("tensor_group", "nvfp4"):
        raise Unsupported(f"with the strategy {strategy}")

    rows = 1
    columns = max(int(weights.get("group_size") or stored.group), 0)
    if weights.get("block_structure"):
        rows, columns = block_size(weights["block_structure"])
    if stored.group and (rows, columns) != (1, stored.group):
        raise Unsupported(f"in the format {layout}, with groups of {columns}")
    stored = replace(stored, group=columns, block_rows=rows)
    if stored.packing != "pack-quantized":
        refuse_other_keys(weights, _WEIGHT_KEYS)
        return stored

    refuse_other_keys(weights, f"{_WEIGHT_KEYS} actorder symmetric")
    return replace(
        stored,
        zeros="symmetric" if weights.get("symmetric", True) else "stored",
        has_scattered_groups=weights.get("actorder") in (True, "group", "dynamic"),
    )
