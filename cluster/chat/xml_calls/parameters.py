"""What a function's schema says about each parameter.

Strings have no quotes in these calls, so only the schema says whether 7 is a number. The exception is a
strict function's string that has constraints, which the grammar can enforce only as JSON.
"""

import json
from ast import literal_eval
from dataclasses import dataclass, field
from typing import Any

from cluster.chat.conversation import Function
from cluster.chat.schemas import literal, resolved
from cluster.validation import Json, parse_json

ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$defs", "definitions"}

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format"}
# The templates write these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# A schema is opened this far and no further, so that reading a call takes little time.
_MAX_SCHEMAS = 64
_MAX_VARIANTS = 32


class Value:
    """How one parameter is written."""

    def __init__(self, schema: Any, root: Json, strict: bool) -> None:
        self.schema: Json = schema if isinstance(schema, dict) else {}
        options = _options(schema, root)
        self._types = {kind for option in options for kind in _types_of(option)}
        listed = [_constants_of(option) for option in options]
        self._constants = [each for constants in listed for each in constants] if all(listed) else []
        self.words: list[str] = []
        """The only texts that it may be, if the schema lists strings."""
        strings = [each for each in self._constants if each is not None]
        if strings and all(isinstance(each, str) for each in strings):
            self.words = [*strings, "null", "None"] if None in self._constants else strings

        has_constraints = any(option.keys() - {"type", "enum", "const"} - ANNOTATIONS for option in options)
        lists_values = any(constants not in ([], [None]) for constants in listed)
        has_constraints |= lists_values and not self.words
        may_be_string = "string" in self._types or not self._types
        is_text = not has_constraints and self._types <= {"string", "null"}
        self.is_json = not may_be_string or (strict and not is_text)

    @property
    def is_plain_string(self) -> bool:
        return self._types == {"string"} and not self.is_json

    def to_json(self, text: str) -> str:
        written = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            value = parse_json(written)
        except ValueError:
            return _from_python(written) if self.is_json and written.startswith(("[", "{")) else literal(text)
        if isinstance(value, str):
            return written if self.is_json else literal(text)
        return written if self._has_type(value) or "string" not in self._types else literal(text)

    def fits(self, text: str) -> bool:
        """Whether its type, and any list of constants, allow what this text converts to."""
        value = parse_json(self.to_json(text))
        return self._has_type(value) and (not self._constants or value in self._constants)

    def _has_type(self, value: Any) -> bool:
        kind = _TYPES.get(type(value), "null")
        return not self._types or kind in self._types or (kind == "integer" and "number" in self._types)


@dataclass(frozen=True, slots=True)
class Variant:
    """One form that a function's arguments may take."""

    properties: Json = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    others: Any = None
    """The schema of the keys that are not listed. It is False if there may be none."""

    def joined(self, other: "Variant") -> "Variant":
        properties = dict(self.properties)
        for key, schema in other.properties.items():
            earlier = properties.get(key)
            if isinstance(earlier, dict) and isinstance(schema, dict):
                properties[key] = earlier | schema
            else:
                properties[key] = schema
        others = self.others if other.others is None else other.others
        return Variant(properties, self.required | other.required, others)

    def takes(self, key: str) -> bool:
        if key in self.properties or key in self.required:
            return True
        return not self.properties if self.others is None else self.others is not False


class Parameters:
    def __init__(self, function: Function | None) -> None:
        self.root = function.parameters if function else {}
        self._strict = function.strict if function else False
        self._opened = 0
        self.variants = self._variants_of(self.root)

    @property
    def has_variants(self) -> bool:
        return len(self.variants) > 1

    def takes(self, key: str) -> bool:
        return any(variant.takes(key) for variant in self.variants)

    def value(self, key: str, variant: Variant | None = None) -> Value:
        """By default, as the first variant that lists the key has it."""
        if variant is None:
            variant = next((each for each in self.variants if key in each.properties), self.variants[0])
        return Value(variant.properties.get(key, variant.others), self.root, self._strict)

    def to_json(self, texts: dict[str, str]) -> dict[str, str]:
        """Each value as JSON, by the first variant that they all fit."""
        variant = next((each for each in self.variants if self._fit(texts, each)), None)
        return {key: self.value(key, variant).to_json(text) for key, text in texts.items()}

    def _fit(self, texts: dict[str, str], variant: Variant) -> bool:
        if not variant.required <= texts.keys():
            return False
        return all(variant.takes(key) and self.value(key, variant).fits(text) for key, text in texts.items())

    def _variants_of(self, schema: Any) -> list[Variant]:
        """With references, `allOf` and unions opened."""
        self._opened += 1
        if not isinstance(schema, dict) or self._opened > _MAX_SCHEMAS:
            return [Variant()]
        factors = [self._variants_of(member) for member in _members(schema, "allOf")]
        if "$ref" in schema:
            factors.append(self._variants_of(resolved(schema["$ref"], self.root)))
        for keyword in ("anyOf", "oneOf"):
            if members := _members(schema, keyword):
                factors.append([variant for member in members for variant in self._variants_of(member)])
        if "then" in schema or "else" in schema:
            when_true = self._variants_of({"allOf": [schema.get("if"), schema.get("then")]})
            factors.append(when_true + self._variants_of(schema.get("else")))
        variants = [_own_variant(schema)]
        for factor in factors:
            pairs = [(first, second) for first in variants for second in factor]
            variants = [first.joined(second) for first, second in pairs[:_MAX_VARIANTS]]
        return variants


def _from_python(text: str) -> str:
    """Models write lists and objects as Python does, too. Anything else stays a string."""
    try:
        converted = json.dumps(literal_eval(text), ensure_ascii=False)
        parse_json(converted)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return literal(text)
    return converted


def _own_variant(schema: Json) -> Variant:
    properties = schema.get("properties")
    required = schema.get("required")
    others = schema.get("additionalProperties")
    if isinstance(patterns := schema.get("patternProperties"), dict) and patterns:
        others = {"anyOf": [*patterns.values(), others]}
    return Variant(
        properties=properties if isinstance(properties, dict) else {},
        required=frozenset(map(str, required)) if isinstance(required, list) else frozenset(),
        others=others,
    )


def _members(schema: Json, keyword: str) -> list[Any]:
    members = schema.get(keyword)
    return members[: _MAX_SCHEMAS + 1] if isinstance(members, list) else []


def _options(schema: Any, root: Json) -> list[Json]:
    """The schemas that a value may follow, with references and unions opened. Too many count as any."""
    pending = [schema]
    seen: set[int] = set()
    options = []
    while pending:
        each = pending.pop()
        if not isinstance(each, dict) or id(each) in seen:
            continue
        if len(seen) + len(pending) > _MAX_SCHEMAS:
            return [{"anyOf": []}]
        seen.add(id(each))
        members = [*_members(each, "anyOf"), *_members(each, "oneOf"), *_members(each, "allOf")]
        if "$ref" in each:
            members.append(resolved(each["$ref"], root))
        if members and "type" not in each:
            pending += members
        else:
            options.append(each)
    return options


def _types_of(option: Json) -> list[str]:
    if constants := _constants_of(option):
        return [_TYPES.get(type(each), "null") for each in constants]
    given = option.get("type", "string" if option.keys() & _STRING_KEYWORDS else None)
    kinds = given if isinstance(given, list) else [given]
    kinds = ["string" if kind == "str" else kind for kind in kinds]
    if given and option.get("nullable") is True:  # as OpenAPI has it
        kinds.append("null")
    return [kind for kind in kinds if kind in (*_TYPES.values(), "null")]


def _constants_of(option: Json) -> list[Any]:
    if option.get("type") == "null":
        return [None]
    constants = [option["const"]] if "const" in option else option.get("enum")
    return constants if isinstance(constants, list) else []
