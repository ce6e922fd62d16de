"""Tool calls whose arguments are JSON: those of Qwen2.5 and Qwen3, Llama 3, and Mistral."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.schemas import json_rule, literal, moved
from cluster.chat.syntax import CallSyntax
from cluster.text.parts import Parts
from cluster.validation import Json, parse_json

_ARGUMENT_KEYS = ("arguments", "parameters")


class Tagged(CallSyntax):
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

    opener = "<tool_call>"
    markers = ("<tool_call>", "</tool_call>")
    signature = r'<tool_call>\s*\{"name": "trial"'

    def read(self, cursor: Cursor, parts: Parts, functions: Mapping[str, Function]) -> Reading[bool]:
        if found := (yield from _read_objects(cursor, parts)):
            yield from cursor.accept("</tool_call>")
        return found

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        more = r' ("\n<tool_call>" call)*' if many else ""
        return [
            f"calls: call{more}",
            r'call: "\n" object "\n</tool_call>"',
            _object_rule(functions, "arguments"),
        ]


class Listed(CallSyntax):
    """[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]"""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]",)
    signature = r'\[TOOL_CALLS\] ?\[\{"name": "trial"'

    def read(self, cursor: Cursor, parts: Parts, functions: Mapping[str, Function]) -> Reading[bool]:
        return _read_objects(cursor, parts)

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        more = ' (", " object)*' if many else ""
        identified = {"id": {"type": "string", "pattern": "^[a-zA-Z0-9]{9}$"}}
        return [rf'calls: / ?\[/ object{more} "]"', _object_rule(functions, "arguments", after=identified)]


class Named(CallSyntax):
    """[TOOL_CALLS]name[ARGS]{...}, in one version with [CALL_ID]id after the name."""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    signature = r"\[TOOL_CALLS\]trial\["

    def read(self, cursor: Cursor, parts: Parts, functions: Mapping[str, Function]) -> Reading[bool]:
        head, marker = yield from cursor.word("[ARGS]", "\n")
        name = head.partition("[CALL_ID]")[0].strip()
        if marker != "[ARGS]" or not name:
            return False
        parts.call(name)
        yield from cursor.json_value(parts.arguments)
        return True

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        more = ' ("[TOOL_CALLS]" call)*' if many else ""
        rules = [
            f"calls: call{more}",
            "call: " + " | ".join(f"HEAD{n} arguments{n}" for n in range(len(functions))),
        ]
        for n, function in enumerate(functions):
            rules.append(f'HEAD{n}: {literal(function.name)} ("[CALL_ID]" /[a-zA-Z0-9]{{9}}/)? "[ARGS]"')
            rules.append(f"arguments{n}: {json_rule(function.parameters)}")
        return rules


class Bare(CallSyntax):
    """{"name": ..., "parameters": {...}} as the whole reply. Only its name tells it from a JSON answer."""

    opener = ""
    preamble = "<|python_tag|>"
    markers = (preamble,)
    signature = r'\{"name": "trial", "parameters": \{"key"'

    def read(self, cursor: Cursor, parts: Parts, functions: Mapping[str, Function]) -> Reading[bool]:
        if found := (yield from _read_object(cursor, parts, functions)):
            yield from cursor.accept(";")
        return found

    def rules(self, functions: Sequence[Function], many: bool, answers: Sequence[Json] = ()) -> list[str]:
        """One call, as the template allows. `answers` begin as a call does, so they share its rule."""
        return [
            "calls: object",
            _object_rule(functions, "parameters", {"type": {"const": "function"}}, answers=answers),
        ]


TAGGED, LISTED, NAMED, BARE = Tagged(), Listed(), Named(), Bare()


def _read_objects(cursor: Cursor, parts: Parts) -> Reading[bool]:
    """One call, or an array of them."""
    listed = yield from cursor.accept("[")
    if not (yield from _read_object(cursor, parts)):
        return False
    while listed and (yield from cursor.accept(",")) and (yield from _read_object(cursor, parts)):
        pass
    if listed:
        yield from cursor.accept("]")
    return True


def _read_object(cursor: Cursor, parts: Parts, names: Container[str] | None = None) -> Reading[bool]:
    """Its arguments stream if the name has come first. With `names`, anything unexpected is not a call."""
    name, arguments, streamed = "", "{}", False
    more = yield from cursor.accept("{")
    while more:
        key = _string((yield from cursor.json_text()))
        expected = names is None or streamed or key in ("name", "type", *_ARGUMENT_KEYS)
        if not (expected and (yield from cursor.accept(":"))):
            break
        yield from cursor.skip_space()
        if key in _ARGUMENT_KEYS and name and not streamed and cursor.text.startswith("{"):
            parts.call(name)
            streamed = True
            yield from cursor.json_value(parts.arguments)
        elif key in _ARGUMENT_KEYS:
            value = yield from cursor.json_text()
            arguments = _string(value) or value
        elif key == "name" and not streamed:
            name = _string((yield from cursor.json_text()))
            if names is not None and name not in names:
                return False
        else:
            yield from cursor.json_text()
        more = yield from cursor.accept(",")
    closed = yield from cursor.accept("}")
    if name and closed and not streamed:
        parts.call(name)
        parts.arguments(arguments if arguments.lstrip().startswith("{") else "{}")
    return streamed or bool(name and closed)


def _string(text: str) -> str:
    """What a JSON string says, or nothing if the text is not one."""
    with suppress(ValueError):
        if isinstance(value := parse_json(text), str):
            return value
    return ""


def _object_rule(
    functions: Sequence[Function],
    key: str,
    before: Json | None = None,
    after: Json | None = None,
    answers: Sequence[Json] = (),
) -> str:
    """`before` and `after` are members that a call may have besides."""
    inner = [*(each.parameters for each in functions), *answers]
    options: list[Json] = [{"$ref": f"#/$defs/{n}"} for n in range(len(inner))]
    for n, function in enumerate(functions):
        properties = {**(before or {}), "name": {"const": function.name}, key: options[n], **(after or {})}
        options[n] = {"type": "object", "properties": properties, "required": ["name", key]}
        options[n]["additionalProperties"] = False
    definitions = {str(n): moved(schema, f"#/$defs/{n}") for n, schema in enumerate(inner)}
    return f"object: {json_rule({'anyOf': options, '$defs': definitions})}"
