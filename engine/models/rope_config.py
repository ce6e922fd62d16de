"""Reads a config's RoPE parameters. Every key is either applied or refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from engine.core.spec import QueryScaling

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_QUERY_SCALING_BETA = "llama_4_scaling_beta"
# Ministral 3's default parameters repeat the config's `max_position_embeddings`.
QUERY_SCALING_KEYS = (_QUERY_SCALING_BETA, "max_position_embeddings")
# Text has one position, so the sections that images would use make no difference.
_COMMON_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    _ORIGINAL_LENGTH,
}
_KEYS_BY_TYPE: dict[str, set[str]] = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "yarn": {
        "factor",
        "attention_factor",
        "attn_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",  # only dynamic YaRN reads it
    },
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", "short_mscale", "long_mscale"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "proportional": {"factor"},
}
# At these values, a key that its type does not apply changes nothing.
_NEUTRAL_VALUES = {"factor": 1, "attn_factor": 1, "attention_factor": 1, "extrapolation_factor": 1}
_MULTIPLIERS = ("attn_factor", "attention_factor", "short_mscale", "long_mscale", _QUERY_SCALING_BETA)
ATTENTION_TYPES = ("full_attention", "sliding_attention")
# Early Phi-3 configs have these names for LongRoPE, and transformers renames them.
_LONGROPE_ALIASES = ("su", "yarn")


def read_rope(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    """Returns the parameters for layers of this type. A type that has none takes the other's."""
    rope = config.rope_parameters
    candidates = [rope[kind] for kind in (layer_type, *ATTENTION_TYPES) if kind in rope] or [rope]
    return dict(sorted(candidates[0].items()))


def read_query_scaling(rope: Mapping[str, Any]) -> QueryScaling | None:
    if not rope.get(_QUERY_SCALING_BETA):
        return None
    return QueryScaling(beta=float(rope[_QUERY_SCALING_BETA]), period_tokens=rope[_ORIGINAL_LENGTH])


def rope_problem(rope: Mapping[str, Any], scales_queries: bool) -> str | None:
    """Returns why these parameters cannot be applied, or None if they can."""
    kind = rope.get("rope_type")
    if kind not in _KEYS_BY_TYPE:
        return f"its RoPE type {kind!r} is not one of {', '.join(_KEYS_BY_TYPE)}"
    applied_keys = _COMMON_KEYS | _KEYS_BY_TYPE[kind]
    if scales_queries:
        applied_keys.update(QUERY_SCALING_KEYS)
    for key, value in rope.items():
        if key not in applied_keys and value not in (None, _NEUTRAL_VALUES.get(key)):
            return f"its RoPE of type {kind} sets {key}, which Headrace does not apply"
        if key in _MULTIPLIERS and not (value is None or isinstance(value, int | float)):
            return f"its RoPE's {key} is {value!r}, which is not a number"
    if rope.get(_QUERY_SCALING_BETA) and not rope.get(_ORIGINAL_LENGTH):
        return f"its RoPE sets {_QUERY_SCALING_BETA} without {_ORIGINAL_LENGTH}"
    if rope.get("attention_factor") is not None and rope.get("attn_factor") not in (None, 1):
        return "its RoPE sets both attention_factor and attn_factor"
    # transformers drops either of these without the other, and DeepSeek's own code does not.
    mscale = rope.get("mscale")
    mscale_all_dim = rope.get("mscale_all_dim")
    if not (mscale and mscale_all_dim) and (mscale not in (None, 1) or mscale_all_dim):
        return "its RoPE sets only one of mscale and mscale_all_dim"
    return None


def rope_conflict(fields: Mapping[str, Any], rope: Mapping[str, Any]) -> str | None:
    """Describes a value in config.json's `fields` that transformers dropped when it chose `rope`."""
    for path, key, value in _stated_values(fields):
        if key in ("type", "rope_type"):
            effective = rope["rope_type"]
            if effective == "longrope" and value in _LONGROPE_ALIASES:
                continue
        elif key == _ORIGINAL_LENGTH:
            effective = rope.get(key, value)
        else:
            effective = rope.get(key)
        if value is not None and value != effective:
            return (
                f"its config.json sets {path} to {value!r}, but its other RoPE settings make that "
                f"{effective!r}. Keep all of them in rope_parameters"
            )
    return None


def _stated_values(fields: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields the path, key and value of each RoPE setting for full attention."""
    for key in ("rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH):
        if key in fields:
            yield key, key, fields[key]
    for section in ("rope_parameters", "rope_scaling"):
        parameters = fields.get(section) or {}
        for key, value in parameters.get("full_attention", parameters).items():
            yield f"{section}.{key}", key, value
