"""The methods `awq` and `gptq`."""

import re
from collections.abc import Callable
from typing import Any

from engine.core.errors import ModelError
from engine.core.quant_config import QuantRule, StoredFormat, ZeroPoints
from engine.models.quant_methods.keys import (
    ALL_BUT_THE_HEAD,
    Unsupported,
    one_value,
    refuse_other_method_keys,
    unconverted_rule,
)
from engine.weights.files import fetch, read_json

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
_LAST_GPTQMODEL_TO_SUBTRACT_BY_WORD = (7, 7)
# What GPTQ's own tools take from quantize_config.json, in preference to config.json.
_GPTQ_FILE_KEYS = """
    adapter bits checkpoint_format desc_act format group_size is_marlin_format pack_dtype rotation
    static_groups sym
"""


def read_awq(fields: dict[str, Any]) -> list[QuantRule]:
    return _rules(fields, _awq_format)


def read_gptq(fields: dict[str, Any]) -> list[QuantRule]:
    return _rules(fields, _gptq_format)


def with_quantize_config(model: str, fields: dict[str, Any]) -> dict[str, Any]:
    path = fetch(model, "quantize_config.json")
    if path is None:
        return fields
    merged = dict(fields)
    for key, value in read_json(path).items():
        if key in _GPTQ_FILE_KEYS.split() and merged.setdefault(key, value) != value:
            raise ModelError(f"{path} sets {key} to {value!r}, but config.json sets it to {merged[key]!r}.")
    return merged


def _rules(fields: dict[str, Any], read_format: Callable[[dict[str, Any]], StoredFormat]) -> list[QuantRule]:
    rules = unconverted_rule(fields)
    # Each of GPTQModel's dynamic rules excludes some modules, or overrides settings for them.
    for regex, overrides in (fields.get("dynamic") or {}).items():
        if regex.startswith("-:"):
            rules.append(QuantRule(regex.removeprefix("-:"), None))
        elif overrides:
            rules.append(QuantRule(regex.removeprefix("+:"), read_format(fields | overrides)))
    others = "" if fields.get("lm_head") else ALL_BUT_THE_HEAD
    return [*rules, QuantRule(others, read_format(fields))]


def _awq_format(fields: dict[str, Any]) -> StoredFormat:
    version = str(one_value(fields, ("version", "format"), "gemm")).lower()
    bits = one_value(fields, ("bits", "w_bit"), 4)
    if version != "gemm" or bits != 4 or not fields.get("zero_point", True):
        raise Unsupported(f"with {bits} bits, version {version} and zero_point {fields.get('zero_point')}")
    if fields.get("backend") == "llm-awq":
        raise Unsupported("packed for the backend llm-awq")
    refuse_other_method_keys(fields, f"{_INTEGER_KEYS} {_CALIBRATION_AND_KERNEL_KEYS} zero_point")
    return StoredFormat("awq", "int4", _group_size(fields))


def _gptq_format(fields: dict[str, Any]) -> StoredFormat:
    layout = str(one_value(fields, ("checkpoint_format", "format"), "gptq")).lower()
    bits = one_value(fields, ("bits", "w_bit"), None)
    group = _group_size(fields)
    if layout not in ("gptq", "gptq_v2") or bits not in (4, 8):
        raise Unsupported(f"with {bits} bits in the format {layout}")
    refuse_other_method_keys(fields, f"{_INTEGER_KEYS} {_CALIBRATION_AND_KERNEL_KEYS}")
    return StoredFormat(
        packing="gptq",
        kind="int4" if bits == 4 else "int8",
        group=group,
        zeros=_gptq_zeros(fields, layout),
        has_scattered_groups=bool(fields.get("desc_act") and group and not fields.get("static_groups")),
    )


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
    return max(int(one_value(fields, ("group_size", "q_group_size"), 128)), 0)
