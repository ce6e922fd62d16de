"""What a checkpoint's `quantization_config` says, and which formats are refused."""

import re
from dataclasses import replace
from typing import Any

from engine.core.errors import ModelError
from engine.core.quantisation import Scheme, scheme_for
from engine.core.spec import ModelSpec, Published, Weight

INSTEAD = (
    "Use an FP8, AWQ or GPTQ safetensors checkpoint, or the unquantised one with --quantization int8, fp8 "
    "or int4."
)


class _Unsupported(Exception):
    """Its message names the variant."""


def as_published(spec: ModelSpec, fields: Any) -> ModelSpec:
    """Goes by the config alone. Loading corrects it if more matrices turn out to be unquantised."""
    method = fields.get("quant_method", "unnamed method") if isinstance(fields, dict) else "unnamed method"
    try:
        published, spared = _READERS[method](fields), _spared(fields)
    except _Unsupported as variant:
        raise ModelError(f"Cannot run {spec.name}: it is quantised ({method} {variant}). {INSTEAD}") from None
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        if isinstance(method, str) and method in _READERS:
            raise ModelError(f"The quantization_config of {spec.name} is not valid: {error!r}") from error
        raise ModelError(f"Cannot run {spec.name}: it is quantised ({method}). {INSTEAD}") from None

    def scheme_of(weight: Weight) -> Scheme | None:
        if spared and spared.search(weight.parts[0].name):
            return None
        return scheme_for(published.kind, published.group, weight.columns)

    return replace(spec.with_schemes(scheme_of), published=published)


def _spared(fields: dict[str, Any]) -> re.Pattern[str] | None:
    """Matches the tensors that were left as they were."""
    names = [*(fields.get("modules_to_not_convert") or ()), *(fields.get("ignore") or ())]
    modules = [name.replace("language_model.", "") for name in names if not name.startswith("re:")]
    patterns = [rf"(^|\.){re.escape(module.strip('.'))}\." for module in modules]
    patterns += [name[3:].removesuffix("$") + r"\.weight" for name in names if name.startswith("re:")]
    patterns += [rule[2:] for rule in fields.get("dynamic") or () if rule.startswith("-:")]
    return re.compile("|".join(patterns)) if patterns else None


def _fp8(fields: dict[str, Any]) -> Published:
    if fields.get("fmt", "e4m3") != "e4m3":
        raise _Unsupported(f"as {fields['fmt']}")
    rows, columns = fields.get("weight_block_size") or (1, 0)
    return Published("fp8", "fp8", int(columns), int(rows))


def _compressed_tensors(fields: dict[str, Any]) -> Published:
    groups = [group["weights"] for group in fields["config_groups"].values()]
    if len(groups) != 1 or (groups[0]["type"], groups[0]["num_bits"]) != ("float", 8):
        raise _Unsupported(f"in the format {fields.get('format')}")
    rows, columns = groups[0].get("block_structure") or (1, groups[0].get("group_size") or 0)
    return Published("fp8", "fp8", max(int(columns), 0), int(rows))


def _awq(fields: dict[str, Any]) -> Published:
    version, bits = (
        str(fields.get("version") or fields.get("format") or "gemm").lower(),
        fields.get("bits", 4),
    )
    if version != "gemm" or bits != 4 or not fields.get("zero_point", True):
        raise _Unsupported(f"with {bits} bits, version {version} and zero_point {fields.get('zero_point')}")
    return Published("awq", "int4", max(int(fields.get("group_size", 128)), 0))


def _gptq(fields: dict[str, Any]) -> Published:
    layout = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    bits, group = fields["bits"], max(int(fields.get("group_size", 128)), 0)
    if layout not in ("gptq", "gptq_v2") or bits not in (4, 8):
        raise _Unsupported(f"with {bits} bits in the format {layout}")
    rules = (fields.get("dynamic") or {}).items()
    if any(not rule.startswith("-:") and change for rule, change in rules):
        raise _Unsupported("with dynamic rules that give some matrices another format")
    if fields.get("desc_act") and group and not fields.get("static_groups"):
        raise _Unsupported("with desc_act, which scatters each group's columns")
    return Published("gptq", "int4" if bits == 4 else "int8", group, zero_offset=int(layout == "gptq"))


_READERS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
