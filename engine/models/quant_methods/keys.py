"""What the readers of all methods share: checks of keys, and patterns for the names of modules."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from engine.core.quant_config import QuantRule, StoredFormat
from engine.weights.names import standard_name

ALL_BUT_THE_HEAD = "(?!.*lm_head)"
"""Tools leave the head alone unless they are told otherwise, and many do not list it."""

# The tensors show which matrices are quantised, so these keys only help the plan.
_MODULE_KEYS = """
    block_name_to_quantize ignore ignored_layers lm_head modules_in_block_to_quantize modules_to_convert
    modules_to_not_convert quant_block_list to_quant_block_names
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


class Unsupported(Exception):
    """Its message describes the variant of the format that is not supported."""


def refuse_other_keys(fields: Mapping[str, Any], known_keys: str) -> None:
    for key, value in fields.items():
        if key not in known_keys.split() and value not in (None, [], {}, *_NEUTRAL_VALUES.get(key, ())):
            raise Unsupported(f"with {key} set to {value!r:.80}")


def refuse_other_method_keys(fields: Mapping[str, Any], known_keys: str) -> None:
    """Like `refuse_other_keys`, for the top level of the config."""
    refuse_other_keys(fields, f"quant_method {_MODULE_KEYS} {known_keys}")


def one_value(fields: Mapping[str, Any], synonyms: tuple[str, ...], default: Any) -> Any:
    """Returns the value of a setting that has several names."""
    values = [fields[key] for key in synonyms if fields.get(key) is not None]
    if len({str(value).lower() for value in values}) > 1:
        raise ValueError(f"{' and '.join(key for key in synonyms if key in fields)} disagree")
    return values[0] if values else default


def block_size(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block cannot have the size {sizes}")
    return rows, columns


def name_pattern(name: str) -> str:
    """Returns a pattern for a module's name, in which `*` stands for anything."""
    return re.escape(standard_name(name).strip(".")).replace(r"\*", ".*")


def rule_for_any(patterns: Iterable[str], stored: StoredFormat | None) -> list[QuantRule]:
    """Returns one rule for all the patterns, or none if there are none."""
    pattern = "|".join(f"(?:{each})" for each in patterns)
    return [QuantRule(pattern, stored)] if pattern else []


def unconverted_rule(fields: Mapping[str, Any]) -> list[QuantRule]:
    """Reads the lists of unquantised modules. A name may be any part of a path, and covers its children."""
    keys = ("modules_to_not_convert", "ignored_layers", "ignore")
    names = [name for key in keys for name in fields.get(key) or ()]
    patterns = [
        name.removeprefix("re:") if name.startswith("re:") else rf"(.*\.)?{name_pattern(name)}(\.|$)"
        for name in names
    ]
    return rule_for_any(patterns, None)
