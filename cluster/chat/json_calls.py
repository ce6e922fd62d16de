"""Tool calls whose arguments are JSON: those of Qwen2.5 and Qwen3, Llama 3, and Mistral."""

from collections.abc import Sequence
from contextlib import suppress

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.schemas import json_rule, literal, moved
from cluster.chat.syntax import CallSyntax, DryRun, Found, Functions, PartSink
from cluster.validation import Json, parse_json

_ARGUMENT_KEYS = ("arguments", "parameters")
_ENVELOPE_KEYS = ("name", "type", "id")


class Tagged(CallSyntax):
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

    opener = "<tool_call>"
    untagged_opener = '{"name":'
    markers = ("<tool_call>", "</tool_call>")
    signature = r'<tool_call>\s*\{"name": "trial"'
    first_tokens = ("{", "[")

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        found = yield from _read_objects(cursor, sink, functions)
        if found is not Found.NOTHING:
            yield from cursor.accept("}")  # one too many
            yield from cursor.accept("</tool_call>")
        return found

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        """Only the closing tag tells such a call from JSON in an answer."""
        start = cursor.position
        found = yield from _read_object(cursor, DryRun(), functions, only_offered=True)
        if found is Found.NOTHING or not (yield from cursor.peek("</tool_call>")):
            return Found.NOTHING
        cursor.rewind(start)
        return (yield from self.read(cursor, sink, functions))

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        more = r' ("\n<tool_call>\n" call)*' if many else ""
        return [
            f"calls: call{more}",
            r'call: object "\n</tool_call>"',
            _object_rule(functions, "arguments"),
        ]


class Listed(CallSyntax):
    """[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]"""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]",)
    signature = r'\[TOOL_CALLS\] ?\[\{"name": "trial"'

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        return _read_objects(cursor, sink, functions)

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        more = ' (", " object)*' if many else ""
        identified = {"id": {"type": "string", "pattern": "^[a-zA-Z0-9]{9}$"}}
        return [rf'calls: / ?\[/ object{more} "]"', _object_rule(functions, "arguments", after=identified)]


class Named(CallSyntax):
    """[TOOL_CALLS]name[ARGS]{...}, in one version with [CALL_ID]id after the name."""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    signature = r"\[TOOL_CALLS\]trial\["

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        head, marker = yield from cursor.word("[ARGS]", "{", "\n", self.opener)
        name = head.partition("[CALL_ID]")[0].strip()
        if marker == "{" and name in functions:  # The model left out [ARGS].
            cursor.rewind(cursor.position - len(marker))
        elif marker != "[ARGS]" or len(name.split()) != 1:
            return Found.NOTHING
        if not (yield from cursor.peek("{")):
            is_last = yield from cursor.is_at_end()
            if not (is_last or (yield from cursor.peek(self.opener))):
                return Found.NOTHING
            sink.call(name)
            if is_last and cursor.is_cut:
                return Found.UNCLOSED
            sink.arguments("{}")
            return Found.WHOLE
        sink.call(name)
        is_closed = yield from cursor.json_value(sink.arguments)
        return Found.WHOLE if is_closed else Found.UNCLOSED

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
    """{"name": ..., "parameters": {...}} opening the response. Only its name tells it from a JSON answer."""

    opener = ""
    preamble = "<|python_tag|>"
    untagged_opener = preamble
    markers = (preamble,)
    signature = r'\{"name": "trial", "parameters": \{"key"'

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        found = yield from _read_object(cursor, sink, functions, only_offered=True)
        if found is not Found.NOTHING:
            yield from cursor.accept(";")
        return found

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        cursor.take(len(self.preamble))
        return self.read(cursor, sink, functions)

    def rules(self, functions: Sequence[Function], many: bool, answers: Sequence[Json] = ()) -> list[str]:
        """One call, as the template allows. `answers` begin as a call does, so they share its rule."""
        return [
            "calls: object",
            _object_rule(functions, "parameters", {"type": {"const": "function"}}, answers=answers),
        ]


TAGGED = Tagged()
LISTED = Listed()
NAMED = Named()
BARE = Bare()


def _read_objects(cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
    """One call, or an array of them."""
    is_listed = yield from cursor.accept("[")
    found = yield from _read_object(cursor, sink, functions)
    if found is Found.NOTHING or not is_listed:
        return found
    while (yield from cursor.accept(",")):
        start = cursor.position
        later = yield from _read_object(cursor, sink, functions)
        if later is Found.NOTHING:
            cursor.rewind(start)
            return Found.UNCLOSED
        found = later
    yield from cursor.accept("]")
    return found


def _read_object(
    cursor: Cursor, sink: PartSink, functions: Functions, only_offered: bool = False
) -> Reading[Found]:
    """Its arguments stream if the name has come first. With `only_offered`, nothing unexpected is a call."""
    name = ""
    arguments = None
    other_members: dict[str, str] = {}
    streamed = Found.NOTHING
    has_more = yield from cursor.accept("{")
    while has_more and (yield from cursor.peek('"')):
        key = _string((yield from cursor.json_text()))
        is_unexpected = only_offered and key not in (*_ENVELOPE_KEYS, *_ARGUMENT_KEYS)
        if (is_unexpected and streamed is Found.NOTHING) or not (yield from cursor.accept(":")):
            break
        if streamed is not Found.NOTHING:
            yield from cursor.json_text()
        elif key in _ARGUMENT_KEYS and name and (yield from cursor.peek("{")):
            sink.call(name)
            is_closed = yield from cursor.json_value(sink.arguments)
            streamed = Found.WHOLE if is_closed else Found.UNCLOSED
        else:
            value = yield from cursor.json_text()
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key == "name":
                name = _string(value)
                if only_offered and name not in functions:
                    return Found.NOTHING
            else:
                other_members[key] = value
        has_more = yield from cursor.accept(",")
    is_closed = yield from cursor.accept("}")
    if streamed is not Found.NOTHING:
        return streamed
    if not (name and is_closed):
        return Found.NOTHING
    sink.call(name)
    if arguments is None or arguments.strip() in ("null", '""', "[]"):
        sink.arguments(_arguments_among(other_members, functions.get(name)))
    else:
        # Others put their JSON in a string.
        sink.arguments(_string(arguments) or arguments)
    return Found.WHOLE


def _arguments_among(members: dict[str, str], function: Function | None) -> str:
    """Some models put the arguments beside the name."""
    properties = function.parameters.get("properties") if function else None
    listed = properties if isinstance(properties, dict) else {}
    keys = [key for key in members if key in listed or key not in _ENVELOPE_KEYS]
    return "{" + ", ".join(f"{literal(key)}: {members[key]}" for key in keys) + "}"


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
