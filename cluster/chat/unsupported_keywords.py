"""Removes the keywords that llguidance cannot compile from a schema, so that it enforces the rest."""

import json
from collections.abc import Callable
from typing import Any

from cluster.chat.checker import find_grammar_errors, find_schema_error
from cluster.chat.schemas import resolve_ref
from cluster.validation import Json

# llguidance cannot compile some valid uses of these, such as a pattern with a lookahead.
DROPPABLE_IN_RESPONSE_FORMAT = frozenset({"pattern", "patternProperties", "multipleOf"})
# The further keywords here fail only if they are malformed, which is common in tools.
DROPPABLE_IN_TOOLS = DROPPABLE_IN_RESPONSE_FORMAT | {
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

_SUBSCHEMA_KEYWORDS = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
_NAMED_SUBSCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def drop_unsupported_keywords(schema: Json, field: str, droppable: frozenset[str]) -> Json:
    """Compiles each use of a droppable keyword by itself, and removes those that fail."""
    if not find_schema_error(schema, field):
        return schema
    trial_grammars: set[str] = set()

    def collect_trial(keyword: str, value: Any) -> bool:
        if keyword in droppable and keyword != "$ref":
            trial_grammars.add(_single_keyword_grammar(keyword, value))
        return True

    # This pass keeps every keyword, and only collects the grammars to try.
    _filter_keywords(schema, collect_trial)
    grammars = sorted(trial_grammars)
    errors = find_grammar_errors(grammars, field)
    failed_grammars = {grammar for grammar, error in zip(grammars, errors, strict=True) if error}

    def is_supported(keyword: str, value: Any) -> bool:
        if keyword not in droppable:
            return True
        if keyword == "$ref":
            return str(value).startswith("#") and resolve_ref(value, schema) is not None
        return _single_keyword_grammar(keyword, value) not in failed_grammars

    supported_schema: Json = _filter_keywords(schema, is_supported)
    return supported_schema


def _single_keyword_grammar(keyword: str, value: Any) -> str:
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {} for pattern in value}
    return f"start: %json {json.dumps({keyword: value, 'x-guidance': {'lenient': True}})}"


def _filter_keywords(schema: Any, should_keep: Callable[[str, Any], bool]) -> Any:
    if isinstance(schema, list):
        return [_filter_keywords(member, should_keep) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: value for keyword, value in schema.items() if should_keep(keyword, value)}
    if "patternProperties" in schema and "patternProperties" not in kept:
        # Otherwise this keyword would forbid the keys that the patterns allowed.
        kept.pop("additionalProperties", None)
    for keyword, value in kept.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            kept[keyword] = _filter_keywords(value, should_keep)
        elif keyword in _NAMED_SUBSCHEMA_KEYWORDS and isinstance(value, dict):
            kept[keyword] = {name: _filter_keywords(member, should_keep) for name, member in value.items()}
    return kept
