"""The tool calls of Qwen3-Coder and Qwen3.5, which write each argument between tags.

Strings have no quotes there, so only a parameter's schema says whether 7 is a number. The exception is a
strict function's string that has constraints, which the grammar can enforce only as JSON.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cluster import limits
from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.schemas import json_rule, literal, moved
from cluster.chat.syntax import CallSyntax
from cluster.text.parts import Parts
from cluster.validation import Json, parse_json
from engine.core.errors import unfit_grammar

_ENDS = ("\n</parameter>", "</parameter>")
_NOTES = {"title", "description", "default", "examples", "$schema", "$id", "$defs", "definitions"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_MOST_OPTIONS = 64
_UNKNOWN = Function(name="unknown")


class Xml(CallSyntax):
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>"""

    opener = "<tool_call>"
    markers = ("<tool_call>", "</tool_call>")
    signature = r"<tool_call>\s*<function=trial>\s*<parameter=key>"

    def read(self, cursor: Cursor, parts: Parts, functions: Mapping[str, Function]) -> Reading[bool]:
        if not (yield from cursor.accept("<function=")):
            return False
        name, marker = yield from cursor.word(">", "\n")
        if marker != ">" or not name:
            return False
        function, separator = functions.get(name, _UNKNOWN), ""
        properties = _whole(function).get("properties")
        parts.call(name)
        parts.arguments("{")
        while (yield from cursor.accept("<parameter=")):
            key, _ = yield from cursor.word(">")
            yield from cursor.accept("\n", spaced=False)
            parts.arguments(f"{separator}{literal(key)}: ")
            schema = properties.get(key) if isinstance(properties, dict) else None
            yield from _read_value(cursor, parts, _Value(schema, function))
            separator = ", "
        # The arguments of a call that was cut short stay unclosed, so that nobody takes them for whole.
        if (yield from cursor.accept("</function>")):
            parts.arguments("}")
            yield from cursor.accept("</tool_call>")
        return True

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        rules = [
            "calls: call" + (r' ("\n<tool_call>" call)*' if many else ""),
            f"call: ({' | '.join(f'function{n}' for n in range(len(functions)))}) "
            + r'"\n</function>\n</tool_call>"',
            r'raw[lazy]: /(?s:.*)/ "</parameter>"',
            r"any: /\n<parameter=[^>\n]{1,256}>\n/ raw",
        ]
        size = 0
        for n, function in enumerate(functions):
            schema, sequence = _whole(function), [literal(f"\n<function={function.name}>")]
            properties = given if isinstance(given := schema.get("properties"), dict) else {}
            required = set(map(str, given)) if isinstance(given := schema.get("required"), list) else set()
            for m, key in enumerate(key for key in properties if properties[key] is not False):
                sequence.append(f"value{n}_{m}" + "?" * (key not in required))
                opening = literal(f"\n<parameter={key}>\n")
                rules.append(f"value{n}_{m}: {opening} {_Value(properties[key], function).rule()}")
                if (size := size + len(rules[-1])) > limits.GRAMMAR_BYTES:
                    raise unfit_grammar("too many parameters refer to definitions", "tools")
            is_open = not properties and schema.get("additionalProperties") is not False
            rules.append(f"function{n}: {' '.join(sequence)}{' any*' * is_open}")
        return rules

    def check_strict(self, schema: Json) -> str | None:
        others = schema.keys() - _NOTES - {"type", "properties", "required", "additionalProperties"}
        return (
            f"this model's calls cannot follow {min(others)} on the arguments as a whole" if others else None
        )


XML = Xml()


class _Value:
    """How one parameter is written."""

    def __init__(self, schema: Any, function: Function) -> None:
        self._schema, self._root = schema if isinstance(schema, dict) else {}, function.parameters
        options = _options(schema, self._root)
        self.types = {kind for option in options for kind in _types_of(option)}
        is_plain = all(option.keys() <= {"type", "enum", "const", *_NOTES} for option in options)
        self._words = [word for option in options for word in _words_of(option) or [None]]
        if not all(isinstance(word, str) for word in self._words):
            self._words, is_plain = [], is_plain and not any(map(_words_of, options))
        may_be_string = "string" in self.types or not self.types
        self.is_json = not may_be_string or (
            function.strict and not (is_plain and self.types <= {"string", "null"})
        )

    def rule(self) -> str:
        if not self.is_json:
            words = " | ".join(literal(f"{word}\n</parameter>") for word in self._words)
            return f"({words})" if words else "raw"
        inner = moved(self._schema | {"$id": self._root.get("$id", "")}, "#/$defs/root")
        if "$ref" in json.dumps(inner):
            inner["$defs"] = {"root": moved(self._root, "#/$defs/root")}
        return json_rule(inner) + r' "\n</parameter>"'


def _read_value(cursor: Cursor, parts: Parts, value: _Value) -> Reading[None]:
    if value.types == {"string"} and not value.is_json:
        parts.arguments('"')
        marker = yield from cursor.until(_ENDS, lambda text: parts.arguments(literal(text)[1:-1]))
        parts.arguments('"' if cursor.take(len(marker)) else "")
        return
    text, _ = yield from cursor.word(*_ENDS)
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES.get(type(parse_json(written)), "null")
    except ValueError:
        parts.arguments(literal(text))
        return
    fits = not value.types or kind in value.types or (kind == "integer" and "number" in value.types)
    parts.arguments(written if value.is_json or (fits and kind != "string") else literal(text))


def _whole(function: Function) -> Json:
    """The schema of all its arguments, which may lie behind a reference."""
    options = _options(function.parameters, function.parameters)
    return (
        options[0] if len(options) == 1 and "properties" not in function.parameters else function.parameters
    )


def _options(schema: Any, root: Json) -> list[Json]:
    """The schemas that a value may follow, with references and unions opened. Too many count as any."""
    pending, seen, options = [schema], set[int](), []
    while pending:
        each = pending.pop()
        if not isinstance(each, dict) or id(each) in seen:
            continue
        if len(seen) + len(pending) > _MOST_OPTIONS:
            return [{"anyOf": []}]
        seen.add(id(each))
        if isinstance(pointer := each.get("$ref"), str):
            target: Any = root
            for key in pointer.partition("#")[2].split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
        elif isinstance(members := each.get("anyOf", each.get("oneOf")), list):
            pending += members[: _MOST_OPTIONS + 1]
        elif isinstance(members := each.get("allOf"), list) and len(members) == 1:
            pending += members
        else:
            options.append(each)
    return options


def _types_of(option: Json) -> list[str]:
    if words := _words_of(option):
        return [_TYPES.get(type(word), "null") for word in words]
    given = option.get("type")
    return [kind for kind in (given if isinstance(given, list) else [given]) if isinstance(kind, str)]


def _words_of(option: Json) -> list[Any]:
    words = [option["const"]] if "const" in option else option.get("enum")
    return words if isinstance(words, list) else []
