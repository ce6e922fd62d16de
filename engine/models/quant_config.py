"""Applies a checkpoint's `quantization_config` to its spec."""

import re
from dataclasses import replace
from typing import Any

from engine.core.errors import ModelError
from engine.core.formats.quantised import QuantScheme
from engine.core.quant_config import QuantConfig
from engine.core.spec import ModelSpec, Weight
from engine.models.quant_methods.compressed_tensors import read_compressed_tensors
from engine.models.quant_methods.floats import read_fp8, read_mxfp4
from engine.models.quant_methods.integers import read_awq, read_gptq, with_quantize_config
from engine.models.quant_methods.keys import Unsupported
from engine.models.quant_methods.modelopt import read_modelopt
from engine.weights.codes.schemes import parts_by_matrix, stored_scheme

_READERS = {
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}
_ALTERNATIVES = (
    "Use an FP8, AWQ or GPTQ safetensors checkpoint, one in NVFP4, MXFP4, W4A16 or W8A16, or the unquantised "
    "one with --quantization int8, fp8 or int4."
)


def with_quant_config(spec: ModelSpec, fields: Any) -> ModelSpec:
    """Applies the config's `fields` to the spec. Loading corrects it if other matrices are quantised."""
    config = _read_quant_config(spec.name, fields)

    def scheme_of(weight: Weight) -> QuantScheme | None:
        # The first expert stands for all of its layer.
        parts = parts_by_matrix(spec, weight)[0]
        return stored_scheme(spec, weight, map(config.format_of, {part.name for part in parts}))

    return replace(spec.with_schemes(scheme_of), quant_config=config)


def _read_quant_config(model: str, fields: Any) -> QuantConfig:
    method = "unnamed method"
    if isinstance(fields, dict):
        # Older versions of ModelOpt write only the second key.
        method = fields.get("quant_method") or fields.get("quant_library", method)
    if not isinstance(method, str) or method not in _READERS:
        raise ModelError(f"Cannot run {model}: it is quantised ({method}). {_ALTERNATIVES}")
    if method == "gptq":
        fields = with_quantize_config(model, fields)
    try:
        rules = _READERS[method](fields)
        for rule in rules:
            re.compile(rule.pattern)
    except Unsupported as variant:
        raise ModelError(
            f"Cannot run {model}: it is quantised ({method} {variant}). {_ALTERNATIVES}"
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise ModelError(f"The quantization_config of {model} is not valid: {error!r}") from error
    return QuantConfig(method, tuple(rules))
