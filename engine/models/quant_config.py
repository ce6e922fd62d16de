"""Reads a checkpoint's `quantization_config`. Every key is either understood or refused."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.core.errors import ModelError
from engine.core.formats.quantised import QuantScheme, scheme_for
from engine.core.quant_config import QuantConfig, ZeroPoints
from engine.core.spec import ModelSpec, Weight
from engine.weights.files import fetch, read_json

_ALTERNATIVES = (
    "Use an FP8, AWQ or GPTQ safetensors checkpoint, or the unquantised one with --quantization int8, fp8 "
    "or int4."
)

# The tensors show which matrices are quantised, so these keys only help the plan.
_MODULE_KEYS = """
    block_name_to_quantize ignore ignored_layers lm_head modules_in_block_to_quantize modules_to_convert
    modules_to_not_convert quant_block_list to_quant_block_names
"""
# These record how the codes were found, or choose among another runtime's kernels.
_CALIBRATION_AND_KERNEL_KEYS = """
    act_group_aware amp autoround_version backend batch_size cache_block_outputs damp_auto_increment
    damp_percent dataset disable_exllama do_fuse enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input exllama_config fuse_max_seq_len gradient_accumulate_steps hyb_act iters
    low_gpu_mem_usage lr max_input_length meta minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_to_fuse mse nsamples pad_token_id provider scale_dtype seqlen
    tokenizer train_bs true_sequential use_cuda_fp16 use_exllama
"""
_INTEGER_KEYS = """
    bits checkpoint_format desc_act dynamic format group_size method q_group_size static_groups sym version
    w_bit
"""
_KEYS_BY_METHOD = {
    "fp8": """
        act_per_tensor activation_scheme dequantize fmt kv_cache_scheme scale_fmt weight_block_size
        weight_per_tensor
    """,
    "compressed-tensors": """
        config_groups format global_compression_ratio kv_cache_scheme provider quantization_status
        sparsity_config version
    """,
    "awq": f"{_INTEGER_KEYS} {_CALIBRATION_AND_KERNEL_KEYS} zero_point",
    "gptq": f"{_INTEGER_KEYS} {_CALIBRATION_AND_KERNEL_KEYS}",
}
_SCHEME_KEYS = "format input_activations output_activations targets weights"
_WEIGHT_KEYS = """
    block_structure group_size num_bits observer observer_kwargs scale_dtype strategy type zp_dtype
"""
# Any other key must be empty, or have one of these values.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "actorder": (False, "weight", "static"),
    "data_type": ("int",),
    "dynamic": (False,),
    "expert_dtype": ("fp8",),
    "is_marlin_format": (False,),
    "pack_dtype": ("int32",),
    "symmetric": (True,),
}
_FP8_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized")
_LAST_GPTQMODEL_TO_SUBTRACT_BY_WORD = (7, 7)
# What GPTQ's own tools take from quantize_config.json, in preference to config.json.
_GPTQ_FILE_KEYS = """
    adapter bits checkpoint_format desc_act format group_size is_marlin_format pack_dtype rotation
    static_groups sym
"""


class _Unsupported(Exception):
    """Its message describes the variant of the format that is not supported."""


def with_quant_config(spec: ModelSpec, fields: Any) -> ModelSpec:
    """Applies the config's `fields` to the spec. Loading corrects it if more matrices are unquantised."""
    method = "unnamed method"
    if isinstance(fields, dict):
        method = fields.get("quant_method", method)
    if not isinstance(method, str) or method not in _READERS:
        raise ModelError(f"Cannot run {spec.name}: it is quantised ({method}). {_ALTERNATIVES}")
    if method == "gptq":
        fields = _with_quantize_config(spec.name, fields)
    try:
        quant_config = _READERS[method](fields)
        _refuse_other_keys(fields, f"quant_method {_MODULE_KEYS} {_KEYS_BY_METHOD[method]}")
        unquantised = _unquantised_pattern(fields)
    except _Unsupported as variant:
        raise ModelError(
            f"Cannot run {spec.name}: it is quantised ({method} {variant}). {_ALTERNATIVES}"
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise ModelError(f"The quantization_config of {spec.name} is not valid: {error!r}") from error

    def scheme_of(weight: Weight) -> QuantScheme | None:
        if weight.sensitive or (unquantised and unquantised.search(weight.parts[0].name)):
            return None
        return scheme_for(quant_config.kind, quant_config.group, weight.columns)

    return replace(spec.with_schemes(scheme_of), quant_config=quant_config)


def _refuse_other_keys(fields: Mapping[str, Any], known_keys: str) -> None:
    for key, value in fields.items():
        if key not in known_keys.split() and value not in (None, [], {}, *_NEUTRAL_VALUES.get(key, ())):
            raise _Unsupported(f"with {key} set to {value!r:.80}")


def _with_quantize_config(model: str, fields: dict[str, Any]) -> dict[str, Any]:
    path = fetch(model, "quantize_config.json")
    if path is None:
        return fields
    merged = dict(fields)
    for key, value in read_json(path).items():
        if key in _GPTQ_FILE_KEYS.split() and merged.setdefault(key, value) != value:
            raise ModelError(f"{path} sets {key} to {value!r}, but config.json sets it to {merged[key]!r}.")
    return merged


def _unquantised_pattern(fields: dict[str, Any]) -> re.Pattern[str] | None:
    """Returns a pattern that matches the names of the tensors that were not quantised."""
    keys = ("modules_to_not_convert", "ignored_layers", "ignore")
    names = [name for key in keys for name in fields.get(key) or ()]
    modules = [name.replace("language_model.", "") for name in names if not name.startswith("re:")]
    patterns = [rf"(^|\.){re.escape(module.strip('.'))}\." for module in modules]
    for name in names:
        if name.startswith("re:"):
            patterns.append(name.removeprefix("re:").removesuffix("$") + r"\.weight")
    # GPTQModel's dynamic rules exclude a module with this prefix.
    for rule in fields.get("dynamic") or ():
        if rule.startswith("-:"):
            patterns.append(rule.removeprefix("-:"))
    return re.compile("|".join(patterns)) if patterns else None


def _one_value(fields: Mapping[str, Any], synonyms: tuple[str, ...], default: Any) -> Any:
    """Returns the value of a setting that has several names."""
    values = [fields[key] for key in synonyms if fields.get(key) is not None]
    if len({str(value).lower() for value in values}) > 1:
        raise ValueError(f"{' and '.join(key for key in synonyms if key in fields)} disagree")
    return values[0] if values else default


def _block_size(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block cannot have the size {sizes}")
    return rows, columns


def _fp8(fields: dict[str, Any]) -> QuantConfig:
    if fields.get("fmt", "e4m3") != "e4m3":
        raise _Unsupported(f"as {fields['fmt']}")
    if not fields.get("weight_block_size"):
        return QuantConfig("fp8", "fp8", group=0)
    rows, columns = _block_size(fields["weight_block_size"])
    return QuantConfig("fp8", "fp8", group=columns, block_rows=rows)


def _compressed_tensors(fields: dict[str, Any]) -> QuantConfig:
    schemes = list(fields["config_groups"].values())
    if len(schemes) != 1:
        raise _Unsupported(f"with {len(schemes)} config_groups, in the format {fields.get('format')}")
    weights = schemes[0]["weights"]
    layout = schemes[0].get("format") or fields.get("format") or "float-quantized"
    if layout not in _FP8_FORMATS or (weights["type"], weights["num_bits"]) != ("float", 8):
        raise _Unsupported(f"in the format {layout}")
    if weights.get("strategy") not in (None, "tensor", "channel", "group", "block"):
        raise _Unsupported(f"with the strategy {weights['strategy']}")
    sparsity = (fields.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _Unsupported(f"with a sparsity_config in the format {sparsity}")
    _refuse_other_keys(schemes[0], _SCHEME_KEYS)
    _refuse_other_keys(weights, _WEIGHT_KEYS)
    if weights.get("block_structure"):
        rows, columns = _block_size(weights["block_structure"])
    else:
        rows = 1
        columns = max(int(weights.get("group_size") or 0), 0)
    exponent_scales = layout == "mxfp8-quantized"
    return QuantConfig("fp8", "fp8", group=columns, block_rows=rows, exponent_scales=exponent_scales)


def _awq(fields: dict[str, Any]) -> QuantConfig:
    version = str(_one_value(fields, ("version", "format"), "gemm")).lower()
    bits = _one_value(fields, ("bits", "w_bit"), 4)
    if version != "gemm" or bits != 4 or not fields.get("zero_point", True):
        raise _Unsupported(f"with {bits} bits, version {version} and zero_point {fields.get('zero_point')}")
    if fields.get("backend") == "llm-awq":
        raise _Unsupported("packed for the backend llm-awq")
    _refuse_dynamic_formats(fields)
    return QuantConfig("awq", "int4", _group_size(fields))


def _gptq(fields: dict[str, Any]) -> QuantConfig:
    layout = str(_one_value(fields, ("checkpoint_format", "format"), "gptq")).lower()
    bits = _one_value(fields, ("bits", "w_bit"), None)
    group = _group_size(fields)
    if layout not in ("gptq", "gptq_v2") or bits not in (4, 8):
        raise _Unsupported(f"with {bits} bits in the format {layout}")
    _refuse_dynamic_formats(fields)
    if fields.get("desc_act") and group and not fields.get("static_groups"):
        raise _Unsupported("with desc_act, which scatters each group's columns")
    return QuantConfig("gptq", "int4" if bits == 4 else "int8", group, zeros=_gptq_zeros(fields, layout))


def _gptq_zeros(fields: dict[str, Any], layout: str) -> ZeroPoints:
    if fields.get("sym"):
        return "symmetric"
    if layout == "gptq_v2":
        return "stored"
    version = re.search(r"gptqmodel:(\d+)\.(\d+)", str((fields.get("meta") or {}).get("quantizer")))
    if version and (int(version[1]), int(version[2])) <= _LAST_GPTQMODEL_TO_SUBTRACT_BY_WORD:
        return "word_minus_ones"
    return "field_minus_one"


def _group_size(fields: dict[str, Any]) -> int:
    """Returns 0 for a whole row, which a config writes as -1."""
    return max(int(_one_value(fields, ("group_size", "q_group_size"), 128)), 0)


def _refuse_dynamic_formats(fields: dict[str, Any]) -> None:
    rules = fields.get("dynamic") or {}
    if any(change and not rule.startswith("-:") for rule, change in rules.items()):
        raise _Unsupported("with dynamic rules that give some matrices another format")


_READERS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
