"""The methods `fp8` and `mxfp4`, in which models' makers publish their own checkpoints."""

from typing import Any

from engine.core.quant_config import QuantRule, StoredFormat
from engine.models.quant_methods.keys import (
    ALL_BUT_THE_HEAD,
    Unsupported,
    block_size,
    refuse_other_method_keys,
    unconverted_rule,
)

_FP8_KEYS = """
    act_per_tensor activation_scheme dequantize fmt kv_cache_scheme scale_fmt weight_block_size
    weight_per_tensor
"""


def read_fp8(fields: dict[str, Any]) -> list[QuantRule]:
    if fields.get("fmt", "e4m3") != "e4m3":
        raise Unsupported(f"as {fields['fmt']}")
    refuse_other_method_keys(fields, _FP8_KEYS)
    stored = StoredFormat("floats", "fp8", group=0)
    if fields.get("weight_block_size"):
        rows, columns = block_size(fields["weight_block_size"])
        stored = StoredFormat("floats", "fp8", group=columns, block_rows=rows)
    return [*unconverted_rule(fields), QuantRule(ALL_BUT_THE_HEAD, stored)]


def read_mxfp4(fields: dict[str, Any]) -> list[QuantRule]:
    """This method quantises only experts."""
    refuse_other_method_keys(fields, "dequantize")
    return [*unconverted_rule(fields), QuantRule(r".*\.experts\.", StoredFormat("floats", "mxfp4", group=32))]
