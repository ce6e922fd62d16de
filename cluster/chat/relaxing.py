"""Takes out of a schema just the keywords that llguidance cannot compile, so that the rest still holds."""

import json
from collections.abc import Callable
from typing import Any

from cluster.chat.checker import fault_of_schema, faults_of
from cluster.chat.schemas import resolved
from cluster.validation import Json

# These may be valid JSON Schema and still beyond llguidance, as a pattern that looks ahead is.
VALID_KEYWORDS = frozenset({"pattern", "patternProperties", "multipleOf"})
# These fail only when they are malformed.
ALL_KEYWORDS = VALID_KEYWORDS | {
    "$ref",
    "enum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "required",
    "type",
}

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def relaxed(schema: Json, field: str, keywords: frozenset[str]) -> Json:
    """Each use of one of the keywords is compiled alone, and stays only if that works."""
    if not fault_of_schema(schema, field):
        return schema
    trials: list[str] = []

    def note(keyword: str, value: Any) -> bool:
        if keyword in keywords and keyword != "$ref":
            trials.append(_trial(keyword, value))
        return True

    _filtered(schema, note)
    distinct = sorted(set(trials))
    failing = {trial for trial, fault in zip(distinct, faults_of(distinct, field), strict=True) if fault}

    def compiles(keyword: str, value: Any) -> bool:
        if keyword not in keywords:
            return True
        if keyword == "$ref":
            return str(value).startswith("#") and resolved(value, schema) is not None
        return _trial(keyword, value) not in failing

    result: Json = _filtered(schema, compiles)
    return result


def _trial(keyword: str, value: Any) -> str:
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {} for pattern in value}
    return f"start: %json {json.dumps({keyword: value, 'x-guidance': {'lenient': True}})}"


def _filtered(schema: Any, keeps: Callable[[str, Any], bool]) -> Any:
    if isinstance(schema, list):
        return [_filtered(member, keeps) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: value for keyword, value in schema.items() if keeps(keyword, value)}
    if "patternProperties" in schema and "patternProperties" not in kept:
        # It would now forbid the keys that the patterns allowed.
        kept.pop("additionalProperties", None)
    for keyword, value in kept.items():
        if keyword in _HOLD_SCHEMAS:
            kept[keyword] = _filtered(value, keeps)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _filtered(member, keeps) for name, member in value.items()}
    return kept
