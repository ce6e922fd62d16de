"""Builds the Lark rules that make a Gemma 4 call follow its function's schema.

llguidance compiles a schema only for JSON, so objects, arrays and strings are translated
here. A value whose schema has any further constraint is written as JSON.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from cluster.chat.conversation import Function
from cluster.chat.gemma_calls.markers import CALL_END, CALL_START, NAME_PREFIX, STRING_MARK
from cluster.chat.schemas import bounded_rules, embedded_json_rule, json_rule, quote, resolve_ref
from cluster.validation import Json

_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "number": _NUMBER_KEYWORDS,
}
# Each of these is translated only if `type` is the only constraint beside it.
_CHOICE_KEYWORDS = {"$ref", "anyOf", "oneOf", "enum", "const"}
_JSON_ONLY_KEYWORDS = {
    "allOf",
    "format",
    "maxProperties",
    "minProperties",
    "pattern",
    "patternProperties",
    "prefixItems",
}
_CONSTRAINT_KEYWORDS = _CHOICE_KEYWORDS.union(_JSON_ONLY_KEYWORDS, *_KEYWORDS_BY_TYPE.values())
_ALL_TYPES = [*_KEYWORDS_BY_TYPE, "boolean", "null"]
# A string between marks exhausts llguidance's lexer if it has a larger minimum length, or both limits.
_MAX_MIN_LENGTH = 16

_BARE_KEY = r"[\w$@.\-]+"
_MARK = quote(STRING_MARK)
_SHARED_RULES = [
    f"WITHOUT_MARK: ANY & ~(ANY {_MARK} ANY)",
    f"STRING: {_MARK} WITHOUT_MARK {_MARK}",
    r'KEY: (/[a-zA-Z0-9_$@.\-]{1,256}/ | STRING) ":"',
]


def call_rules(functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
    more_calls = f" ({quote(CALL_START)} call)*" if allows_many_calls else ""
    choices = " | ".join(
        f"{quote(NAME_PREFIX + function.name)} function{index}_0" for index, function in enumerate(functions)
    )
    function_rules = (
        rule
        for index, function in enumerate(functions)
        for rule in _SchemaTranslator(f"function{index}", function.parameters).rules()
    )
    return [
        f"calls: call{more_calls}",
        f"call: ({choices}) {quote(CALL_END)}",
        *_SHARED_RULES,
        *bounded_rules(function_rules),
    ]


class _SchemaTranslator:
    """Gives each distinct subschema one rule. The root's rule is `<prefix>_0`."""

    def __init__(self, prefix: str, root: Json) -> None:
        self._prefix = prefix
        self._root = root
        self._name_by_schema: dict[str, str] = {}
        self._pending: deque[tuple[str, Json]] = deque()
        self._rule_name(root)

    def rules(self) -> Iterator[str]:
        while self._pending:
            yield from self._schema_rules(*self._pending.popleft())

    def _rule_name(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            schema = {}
        key = json.dumps(schema)
        if key not in self._name_by_schema:
            name = f"{self._prefix}_{len(self._name_by_schema)}"
            self._name_by_schema[key] = name
            self._pending.append((name, schema))
        return self._name_by_schema[key]

    def _schema_rules(self, name: str, schema: Json) -> Iterator[str]:
        constraints = schema.keys() & _CONSTRAINT_KEYWORDS
        alternatives = []
        if constraints in ({"const"}, {"enum"}):
            constants = schema.get("enum", [schema.get("const")])
            # The parser has a limit on a rule's alternatives, but not on a terminal's.
            yield f"{name.upper()}: {' | '.join(quote(_literal(constant)) for constant in constants)}"
            alternatives = [name.upper()]
        elif constraints in ({"$ref"}, {"anyOf"}, {"oneOf"}):
            alternatives = self._member_rule_names(schema)
        elif not _needs_json(schema):
            for type_name in _types_of(schema):
                alternatives.append(f"{name}_{type_name}")
                yield from self._type_rules(f"{name}_{type_name}", type_name, schema)
        yield f"{name}: {' | '.join(alternatives) or embedded_json_rule(schema, self._root)}"

    def _member_rule_names(self, schema: Json) -> list[str]:
        """Returns the rules of a reference's target or of a union's members, or [] if they need JSON."""
        if "$ref" in schema:
            pointer = schema["$ref"].removeprefix(self._root.get("$id", ""))
            if pointer != "#" and not pointer.startswith("#/"):
                return []
            members = [resolve_ref(schema["$ref"], self._root)]
        else:
            members = schema.get("anyOf") or schema.get("oneOf") or []
        if not all(isinstance(member, dict) for member in members):
            return []
        own_type = {"type": schema["type"]} if "type" in schema else {}
        return [self._rule_name(own_type | member) for member in members]

    def _type_rules(self, name: str, type_name: str, schema: Json) -> Iterator[str]:
        if type_name == "object":
            yield from self._object_rules(name, schema)
        elif type_name == "array":
            yield f'{name}: "[" {self._items(schema)} "]"'
        elif type_name == "string" and schema.keys() & _KEYWORDS_BY_TYPE["string"]:
            length = _repetition(schema.get("minLength", 0), schema.get("maxLength"))
            yield f"{name.upper()}: {_MARK} (/(?s:.{length})/ & WITHOUT_MARK) {_MARK}"
            yield f"{name}: {name.upper()}"
        elif type_name == "string":
            yield f"{name}: STRING"
        else:
            # Numbers, booleans and null are written as in JSON.
            bounds = {keyword: value for keyword, value in schema.items() if keyword in _NUMBER_KEYWORDS}
            yield f"{name}: {json_rule({'type': type_name} | bounds)}"

    def _items(self, schema: Json) -> str:
        min_items = schema.get("minItems", 0)
        max_items = schema.get("maxItems")
        if max_items == 0:
            return ""
        item = self._rule_name(schema.get("items"))
        if max_items == 1:
            items = item
        else:
            max_later_items = None if max_items is None else max_items - 1
            items = f'{item} ("," {item}){_repetition(max(min_items - 1, 0), max_later_items)}'
        return items if min_items else f"({items})?"

    def _object_rules(self, name: str, schema: Json) -> Iterator[str]:
        properties = schema.get("properties", {})
        required = set(schema.get("required", ()))
        other_schema = schema.get("additionalProperties", not properties)
        # The template sorts keys, so the model has learnt to write them in that order.
        listed_keys = sorted(properties.keys() | required, key=lambda key: (key.lower(), key))

        members = []
        for key in listed_keys:
            value_schema = properties.get(key, other_schema)
            if value_schema is not False or key in required:
                members.append((f"{quote(_key(key))} {self._rule_name(value_schema)}", key in required))
        if other_schema is not False:
            exclusions = "".join(f" & ~{quote(_key(key))}" for key in listed_keys)
            yield f"{name.upper()}_KEY: KEY{exclusions}"
            other = f"{name.upper()}_KEY {self._rule_name(other_schema)}"
            members.append((f'{other} ("," {other})*', False))

        # A member's rule matches one or more of the members from that one on.
        later_members = ""
        optional_mark = "?"
        for index, (member, is_required) in reversed(list(enumerate(members))):
            rule = f"{name}_{index}: {member}"
            if later_members:
                rule += f' ("," {later_members}){optional_mark}'
                if not is_required:
                    rule += f" | {later_members}"
            yield rule
            later_members = f"{name}_{index}"
            if is_required:
                optional_mark = ""
        body = later_members + optional_mark if members else ""
        yield f'{name}: "{{" {body} "}}"'


def _types_of(schema: Json) -> list[str]:
    """Returns the types that the schema names, or else those that its keywords describe."""
    implied = [name for name, keywords in _KEYWORDS_BY_TYPE.items() if keywords & schema.keys()]
    declared = schema.get("type", implied or _ALL_TYPES)
    names = declared if isinstance(declared, list) else [declared]
    if schema.get("nullable") is True:
        names = [*names, "null"]
    return list(dict.fromkeys(names))


def _needs_json(schema: Json) -> bool:
    if schema.keys() & (_CHOICE_KEYWORDS | _JSON_ONLY_KEYWORDS):
        return True
    has_uniform_items = isinstance(schema.get("items", {}), dict)
    max_min_length = 0 if "maxLength" in schema else _MAX_MIN_LENGTH
    return not has_uniform_items or int(schema.get("minLength", 0)) > max_min_length


def _repetition(min_count: float, max_count: float | None) -> str:
    return f"{{{int(min_count)},{'' if max_count is None else int(max_count)}}}"


def _key(key: str) -> str:
    return f"{key}:" if re.fullmatch(_BARE_KEY, key) else f"{_literal(key)}:"


def _literal(value: Any) -> str:
    if isinstance(value, str) and STRING_MARK not in value:
        return STRING_MARK + value + STRING_MARK
    return json.dumps(value, ensure_ascii=False)
