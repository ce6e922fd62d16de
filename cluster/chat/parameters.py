"""Finds the type of each parameter in a function's schema, for calls that are not written as JSON.

Strings have no quotes in XML calls, so only the schema says whether 7 is a number. One
kind of string is quoted: that of a strict function, if it has constraints. The grammar
can enforce those only on JSON.
"""

import json
from ast import literal_eval
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from cluster.chat.conversation import Function
from cluster.chat.schemas import quote, resolve_ref
from cluster.validation import Json, parse_json

ANNOTATION_KEYWORDS = {
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$id",
    "$defs",
    "definitions",
}

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PLAIN_KEYWORDS = {"type", "enum", "const"} | ANNOTATION_KEYWORDS
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format"}
# The templates write these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# References and unions are expanded only up to these limits, so that parsing stays fast.
_MAX_SCHEMAS = 64
_MAX_VARIANTS = 32


class ParameterType:
    """Knows how one parameter's value is written, and converts it to JSON."""

    def __init__(self, schema: Any, root: Json, strict: bool) -> None:
        self.schema: Json = schema if isinstance(schema, dict) else {}
        alternatives = _flatten_schema(schema, root)
        self.item_schema = {"anyOf": [alternative.get("items") for alternative in alternatives]}
        """The schema of the value's items, if it is an array."""
        self._types: set[str] = set()
        for alternative in alternatives:
            self._types.update(_types_of(alternative))

        # The value is limited to constants only if every alternative lists some.
        constant_lists = [_constants_of(alternative) for alternative in alternatives]
        self._constants: list[Any] = []
        if all(constant_lists):
            self._constants = list(chain.from_iterable(constant_lists))
        self.allowed_strings = _allowed_strings(self._constants)
        """The only texts that the value may be, if the schema is an enum of strings."""

        has_constants = any(constants not in ([], [None]) for constants in constant_lists)
        has_constraints = any(alternative.keys() - _PLAIN_KEYWORDS for alternative in alternatives)
        if has_constants and not self.allowed_strings:
            has_constraints = True
        may_be_string = "string" in self._types or not self._types
        is_free_text = not has_constraints and self._types <= {"string", "null"}
        self.is_json = not may_be_string or (strict and not is_free_text)
        """True if the value is written as JSON, and False if it is written as bare text."""

    @property
    def is_plain_string(self) -> bool:
        return self._types == {"string"} and not self.is_json

    def to_json(self, text: str) -> str:
        """Converts the text between a parameter's tags to JSON."""
        stripped = text.strip()
        json_text = _PYTHON_WORDS.get(stripped, stripped)
        try:
            value = parse_json(json_text)
        except ValueError:
            if self.is_json and json_text.startswith(("[", "{")):
                return _from_python(json_text)
            return quote(text)

        if isinstance(value, str):
            return json_text if self.is_json else quote(text)
        if self._has_type(value) or "string" not in self._types:
            return json_text
        return quote(text)

    def string_to_json(self, text: str) -> str:
        """Converts a string to JSON. It changes type only if the schema demands the type that it spells."""
        if self.is_json and self.accepts_text(text):
            return self.to_json(text)
        return quote(text)

    def accepts_text(self, text: str) -> bool:
        """Returns whether the text converts to a value that the type and any enum allow."""
        value = parse_json(self.to_json(text))
        return self._has_type(value) and (not self._constants or value in self._constants)

    def _has_type(self, value: Any) -> bool:
        kind = _TYPES.get(type(value), "null")
        return not self._types or kind in self._types or (kind == "integer" and "number" in self._types)


@dataclass(frozen=True, slots=True)
class ArgumentsVariant:
    """One shape that a function's arguments may have. A union in the schema gives several."""

    properties: Json = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    additional_properties: Any = None
    """The schema of the keys that are not listed. It is False if there may be none."""

    def merged_with(self, other: "ArgumentsVariant") -> "ArgumentsVariant":
        properties = dict(self.properties)
        for key, schema in other.properties.items():
            earlier = properties.get(key)
            if isinstance(earlier, dict) and isinstance(schema, dict):
                properties[key] = earlier | schema
            else:
                properties[key] = schema
        additional_properties = other.additional_properties
        if additional_properties is None:
            additional_properties = self.additional_properties
        return ArgumentsVariant(
            properties=properties,
            required=self.required | other.required,
            additional_properties=additional_properties,
        )

    def accepts_key(self, key: str) -> bool:
        if key in self.properties or key in self.required:
            return True
        if self.additional_properties is None:
            return not self.properties
        return self.additional_properties is not False


class FunctionParameters:
    def __init__(self, function: Function | None) -> None:
        self.root = function.parameters if function else {}
        self._strict = function.strict if function else False
        self._num_expanded_schemas = 0
        self.variants = self.variants_of(self.root)

    @property
    def has_variants(self) -> bool:
        return len(self.variants) > 1

    def variants_of(self, schema: Any) -> list[ArgumentsVariant]:
        """Returns the shapes of the arguments, or of an object within them."""
        self._num_expanded_schemas = 0
        return self._variants_of(schema)

    def accepts_key(self, key: str) -> bool:
        return any(variant.accepts_key(key) for variant in self.variants)

    def parameter_type(self, key: str, variant: ArgumentsVariant | None = None) -> ParameterType:
        """Returns the key's type in the variant, which defaults to the first that lists the key."""
        if variant is None:
            variants_with_key = [candidate for candidate in self.variants if key in candidate.properties]
            variant = (variants_with_key or self.variants)[0]
        schema = variant.properties.get(key, variant.additional_properties)
        return ParameterType(schema, self.root, self._strict)

    def to_json(self, texts: dict[str, str]) -> dict[str, str]:
        """Converts each text to JSON, using the first variant that accepts them all."""
        matching_variants = (variant for variant in self.variants if self._variant_accepts(texts, variant))
        variant = next(matching_variants, None)
        return {key: self.parameter_type(key, variant).to_json(text) for key, text in texts.items()}

    def _variant_accepts(self, texts: dict[str, str], variant: ArgumentsVariant) -> bool:
        if not variant.required <= texts.keys():
            return False
        for key, text in texts.items():
            if not variant.accepts_key(key) or not self.parameter_type(key, variant).accepts_text(text):
                return False
        return True

    def _variants_of(self, schema: Any) -> list[ArgumentsVariant]:
        """Expands references, `allOf`, unions and conditions into a flat list of variants."""
        self._num_expanded_schemas += 1
        if not isinstance(schema, dict) or self._num_expanded_schemas > _MAX_SCHEMAS:
            return [ArgumentsVariant()]

        # The arguments must match one variant from each of these lists.
        factors = [self._variants_of(member) for member in _subschemas(schema, "allOf")]
        if "$ref" in schema:
            factors.append(self._variants_of(resolve_ref(schema["$ref"], self.root)))
        for keyword in ("anyOf", "oneOf"):
            members = _subschemas(schema, keyword)
            if members:
                factors.append([variant for member in members for variant in self._variants_of(member)])
        if "then" in schema or "else" in schema:
            when_true = self._variants_of({"allOf": [schema.get("if"), schema.get("then")]})
            factors.append(when_true + self._variants_of(schema.get("else")))
        variants = [_own_variant(schema)]
        for factor in factors:
            pairs = [(first, second) for first in variants for second in factor]
            variants = [first.merged_with(second) for first, second in pairs[:_MAX_VARIANTS]]
        return variants


def _allowed_strings(constants: list[Any]) -> list[str]:
    """Returns how the constants may be written, or [] unless they are strings and perhaps null."""
    strings = [constant for constant in constants if constant is not None]
    if not strings or not all(isinstance(string, str) for string in strings):
        return []
    if None in constants:
        return [*strings, "null", "None"]
    return strings


def _from_python(text: str) -> str:
    """Converts a Python list or dict literal to JSON. Any other text becomes a string."""
    try:
        converted = json.dumps(literal_eval(text), ensure_ascii=False)
        parse_json(converted)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return quote(text)
    return converted


def _own_variant(schema: Json) -> ArgumentsVariant:
    properties = schema.get("properties")
    required = schema.get("required")
    additional_properties = schema.get("additionalProperties")
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and patterns:
        additional_properties = {"anyOf": [*patterns.values(), additional_properties]}
    return ArgumentsVariant(
        properties=properties if isinstance(properties, dict) else {},
        required=frozenset(map(str, required)) if isinstance(required, list) else frozenset(),
        additional_properties=additional_properties,
    )


def _subschemas(schema: Json, keyword: str) -> list[Any]:
    members = schema.get(keyword)
    return members[: _MAX_SCHEMAS + 1] if isinstance(members, list) else []


def _flatten_schema(schema: Any, root: Json) -> list[Json]:
    """Expands references and unions into a list of schemas. Too large a union allows any value."""
    pending = [schema]
    seen: set[int] = set()
    alternatives = []
    while pending:
        current = pending.pop()
        if not isinstance(current, dict) or id(current) in seen:
            continue
        if len(seen) + len(pending) > _MAX_SCHEMAS:
            return [{"anyOf": []}]
        seen.add(id(current))
        members = [
            *_subschemas(current, "anyOf"),
            *_subschemas(current, "oneOf"),
            *_subschemas(current, "allOf"),
        ]
        if "$ref" in current:
            members.append(resolve_ref(current["$ref"], root))
        if members and "type" not in current:
            pending += members
        else:
            alternatives.append(current)
    return alternatives


def _types_of(schema: Json) -> list[str]:
    """Returns the JSON types that the schema names or implies."""
    constants = _constants_of(schema)
    if constants:
        return [_TYPES.get(type(constant), "null") for constant in constants]

    implied_type = "string" if schema.keys() & _STRING_KEYWORDS else None
    declared = schema.get("type", implied_type)
    names = declared if isinstance(declared, list) else [declared]
    names = ["string" if name == "str" else name for name in names]
    if declared and schema.get("nullable") is True:
        # This is how OpenAPI allows null.
        names.append("null")
    return [name for name in names if name in (*_TYPES.values(), "null")]


def _constants_of(schema: Json) -> list[Any]:
    if schema.get("type") == "null":
        return [None]
    constants = [schema["const"]] if "const" in schema else schema.get("enum")
    return constants if isinstance(constants, list) else []
