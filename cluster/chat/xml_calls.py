"""The tool calls of Qwen3-Coder and Qwen3.5, which write each argument between tags.

Strings have no quotes there, so only a parameter's schema says whether 7 is a number.
"""

import json
from collections.abc import Mapping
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
        schema, separator = functions[name].parameters if name in functions else {}, ""
        parts.call(name)
        parts.arguments("{")
        while (yield from cursor.accept("<parameter=")):
            key, _ = yield from cursor.word(">")
            yield from cursor.accept("\n", spaced=False)
            parts.arguments(f"{separator}{literal(key)}: ")
            yield from _read_value(cursor, parts, _options(_properties(schema).get(key), schema))
            separator = ", "
        # The arguments of a call that was cut short stay unclosed, so that nobody takes them for whole.
        if (yield from cursor.accept("</function>")):
            parts.arguments("}")
            yield from cursor.accept("</tool_call>")
        return True

    def rules(self, schemas: Mapping[str, Json], many: bool) -> list[str]:
        rules = [
            "calls: call" + (r' ("\n<tool_call>" call)*' if many else ""),
            f"call: ({' | '.join(f'function{n}' for n in range(len(schemas)))}) "
            + r'"\n</function>\n</tool_call>"',
            r'raw[lazy]: /(?s:.*)/ "</parameter>"',
            r"any: /\n<parameter=[^>\n]{1,256}>\n/ raw",
        ]
        size = 0
        for n, (name, schema) in enumerate(schemas.items()):
            properties, required = _properties(schema), schema.get("required")
            sequence = [literal(f"\n<function={name}>")]
            for m, key in enumerate(properties):
                sequence.append(
                    f"value{n}_{m}" + "?" * (not isinstance(required, list) or key not in required)
                )
                opening = literal(f"\n<parameter={key}>\n")
                rules.append(f"value{n}_{m}: {opening} {_value_rule(properties[key], schema)}")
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


def _read_value(cursor: Cursor, parts: Parts, options: list[Json]) -> Reading[None]:
    types = {kind for option in options for kind in _types_of(option)}
    if types == {"string"} and _is_raw(options):
        parts.arguments('"')
        marker = yield from cursor.until(_ENDS, lambda text: parts.arguments(literal(text)[1:-1]))
        parts.arguments('"' if cursor.take(len(marker)) else "")
        return
    text, _ = yield from cursor.word(*_ENDS)
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES.get(type(parse_json(written)), "null")
    except ValueError:
        kind = None
    if kind == "string":
        is_json = not _is_raw(options)
    else:
        is_json = bool(kind) and (
            kind in types or "string" not in types or (kind == "integer" and "number" in types)
        )
    parts.arguments(written if is_json else literal(text))


def _value_rule(schema: Any, root: Json) -> str:
    options = _options(schema, root)
    if _is_raw(options):
        return "raw"
    words = [word for option in options for word in _words_of(option) or [None]]
    if words and all(isinstance(word, str) for word in words):
        return "(" + " | ".join(literal(f"{word}\n</parameter>") for word in words) + ")"
    inner = moved(schema, "#/$defs/root") if isinstance(schema, dict) else {}
    if "$ref" in json.dumps(inner):
        inner["$defs"] = {"root": moved(root, "#/$defs/root")}
    return json_rule(inner) + r' "\n</parameter>"'


def _is_raw(options: list[Json]) -> bool:
    """Whether it is any string, or else null. Every other string is quoted under a grammar."""
    types = {kind for option in options for kind in _types_of(option)}
    return types - {"null"} == {"string"} and all(option.keys() <= {"type", *_NOTES} for option in options)


def _options(schema: Any, root: Json) -> list[Json]:
    """The schemas that a value may follow, with references and unions opened."""
    pending, seen, options = [schema], set(), []
    while pending:
        each = pending.pop()
        if not isinstance(each, dict) or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(pointer := each.get("$ref"), str):
            target: Any = root
            for key in pointer.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
        elif isinstance(members := each.get("anyOf", each.get("oneOf")), list):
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
    return (
        [option["const"]]
        if "const" in option
        else words
        if isinstance(words := option.get("enum"), list)
        else []
    )


def _properties(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}
