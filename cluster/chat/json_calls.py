"""The tool call formats that have JSON arguments: Hermes (Qwen2.5, Qwen3), Mistral and Llama 3."""

from collections.abc import Sequence

from cluster.chat.call_format import CallStatus, Functions, NullSink, PartSink, ToolCallFormat
from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.schemas import json_rule, quote, relocate_schema
from cluster.validation import Json, parse_json

_ARGUMENT_KEYS = ("arguments", "parameters")
_ENVELOPE_KEYS = ("name", "type", "id")


class HermesFormat(ToolCallFormat):
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

    start_marker = "<tool_call>"
    untagged_start = '{"name":'
    markers = ("<tool_call>", "</tool_call>")
    detection_pattern = r'<tool_call>\s*\{"name": "trial"'
    body_starts = ("{", "[")

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        status = yield from _read_objects(cursor, sink, functions)
        if status is not CallStatus.NOT_A_CALL:
            # Models sometimes write one closing brace too many.
            yield from cursor.accept("}")
            yield from cursor.accept("</tool_call>")
        return status

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        """Requires the closing tag, because nothing else tells such a call from JSON in an answer."""
        start = cursor.position
        status = yield from _read_object(cursor, NullSink(), functions, only_known_functions=True)
        if status is CallStatus.NOT_A_CALL or not (yield from cursor.peek("</tool_call>")):
            return CallStatus.NOT_A_CALL
        cursor.rewind(start)
        return (yield from self.read(cursor, sink, functions))

    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        more_calls = r' ("\n<tool_call>\n" call)*' if allows_many_calls else ""
        return [
            f"calls: call{more_calls}",
            r'call: object "\n</tool_call>"',
            _object_rule(functions, "arguments"),
        ]


class MistralListFormat(ToolCallFormat):
    """[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]"""

    start_marker = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]",)
    detection_pattern = r'\[TOOL_CALLS\] ?\[\{"name": "trial"'

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        return _read_objects(cursor, sink, functions)

    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        more_calls = ' (", " object)*' if allows_many_calls else ""
        id_property = {"id": {"type": "string", "pattern": "^[a-zA-Z0-9]{9}$"}}
        return [
            rf'calls: / ?\[/ object{more_calls} "]"',
            _object_rule(functions, "arguments", trailing_properties=id_property),
        ]


class MistralArgsFormat(ToolCallFormat):
    """[TOOL_CALLS]name[ARGS]{...}, in one version with [CALL_ID]id after the name."""

    start_marker = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    detection_pattern = r"\[TOOL_CALLS\]trial\["

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        head, marker = yield from cursor.read_through("[ARGS]", "{", "\n", self.start_marker)
        name = head.partition("[CALL_ID]")[0].strip()
        if marker == "{" and name in functions:  # The model left out [ARGS].
            cursor.rewind(cursor.position - len(marker))
        elif marker != "[ARGS]" or len(name.split()) != 1:
            return CallStatus.NOT_A_CALL
        if not (yield from cursor.peek("{")):
            # A call without arguments must be followed by another call, or by nothing.
            is_last = yield from cursor.is_at_end()
            next_marker = yield from cursor.peek(self.start_marker)
            if not is_last and not next_marker:
                return CallStatus.NOT_A_CALL
            sink.start_call(name)
            if is_last and cursor.is_truncated:
                return CallStatus.UNCLOSED
            sink.add_arguments("{}")
            return CallStatus.COMPLETE
        sink.start_call(name)
        is_closed = yield from cursor.stream_json_value(sink.add_arguments)
        return CallStatus.COMPLETE if is_closed else CallStatus.UNCLOSED

    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        more_calls = ' ("[TOOL_CALLS]" call)*' if allows_many_calls else ""
        rules = [
            f"calls: call{more_calls}",
            "call: " + " | ".join(f"HEAD{index} arguments{index}" for index in range(len(functions))),
        ]
        for index, function in enumerate(functions):
            rules.append(f'HEAD{index}: {quote(function.name)} ("[CALL_ID]" /[a-zA-Z0-9]{{9}}/)? "[ARGS]"')
            rules.append(f"arguments{index}: {json_rule(function.parameters)}")
        return rules


class LlamaJsonFormat(ToolCallFormat):
    """{"name": ..., "parameters": {...}} at the start of the response.

    Only a known function name tells such a call from a JSON answer.
    """

    start_marker = ""
    ignored_prefix = "<|python_tag|>"
    untagged_start = ignored_prefix
    markers = (ignored_prefix,)
    detection_pattern = r'\{"name": "trial", "parameters": \{"key"'

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        status = yield from _read_object(cursor, sink, functions, only_known_functions=True)
        if status is not CallStatus.NOT_A_CALL:
            yield from cursor.accept(";")
        return status

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        cursor.take(len(self.ignored_prefix))
        return self.read(cursor, sink, functions)

    def grammar_rules(
        self, functions: Sequence[Function], allows_many_calls: bool, answer_schemas: Sequence[Json] = ()
    ) -> list[str]:
        """Allows one call, as the template does. JSON answers start like calls, so they share the rule."""
        return [
            "calls: object",
            _object_rule(
                functions,
                "parameters",
                leading_properties={"type": {"const": "function"}},
                answer_schemas=answer_schemas,
            ),
        ]


HERMES = HermesFormat()
MISTRAL_LIST = MistralListFormat()
MISTRAL_ARGS = MistralArgsFormat()
LLAMA_JSON = LlamaJsonFormat()


def _read_objects(cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
    """Parses one call object, or an array of them."""
    is_array = yield from cursor.accept("[")
    status = yield from _read_object(cursor, sink, functions)
    if status is CallStatus.NOT_A_CALL or not is_array:
        return status
    while (yield from cursor.accept(",")):
        start = cursor.position
        next_status = yield from _read_object(cursor, sink, functions)
        if next_status is CallStatus.NOT_A_CALL:
            cursor.rewind(start)
            return CallStatus.UNCLOSED
        status = next_status
    yield from cursor.accept("]")
    return status


def _read_object(
    cursor: Cursor, sink: PartSink, functions: Functions, only_known_functions: bool = False
) -> Reading[CallStatus]:
    """Parses one call object. The arguments are streamed if the name comes before them.

    With `only_known_functions`, an object with an unknown name or key is not a call.
    """
    name = ""
    arguments = None
    other_members: dict[str, str] = {}
    # This is set once the arguments have been streamed to the sink.
    streamed_status: CallStatus | None = None
    has_more = yield from cursor.accept("{")
    while has_more and (yield from cursor.peek('"')):
        key_json = yield from cursor.read_json_value()
        key = _parse_string(key_json)
        is_unexpected = only_known_functions and key not in (*_ENVELOPE_KEYS, *_ARGUMENT_KEYS)
        if is_unexpected and streamed_status is None:
            break
        has_colon = yield from cursor.accept(":")
        if not has_colon:
            break

        if streamed_status is not None:
            # The call has already been sent, so any further member is skipped.
            yield from cursor.read_json_value()
        elif key in _ARGUMENT_KEYS and name and (yield from cursor.peek("{")):
            sink.start_call(name)
            is_closed = yield from cursor.stream_json_value(sink.add_arguments)
            streamed_status = CallStatus.COMPLETE if is_closed else CallStatus.UNCLOSED
        else:
            value = yield from cursor.read_json_value()
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key == "name":
                name = _parse_string(value)
                if only_known_functions and name not in functions:
                    return CallStatus.NOT_A_CALL
            else:
                other_members[key] = value
        has_more = yield from cursor.accept(",")

    is_closed = yield from cursor.accept("}")
    if streamed_status is not None:
        return streamed_status
    if not (name and is_closed):
        return CallStatus.NOT_A_CALL
    sink.start_call(name)
    if arguments is None or arguments.strip() in ("null", '""', "[]"):
        sink.add_arguments(_arguments_from_members(other_members, functions.get(name)))
    else:
        # Some models write the arguments as a string that contains JSON.
        sink.add_arguments(_parse_string(arguments) or arguments)
    return CallStatus.COMPLETE


def _arguments_from_members(members: dict[str, str], function: Function | None) -> str:
    """Returns the arguments of a call in which the model wrote them beside the name."""
    properties = function.parameters.get("properties") if function else None
    if not isinstance(properties, dict):
        properties = {}
    arguments = []
    for key, value_json in members.items():
        if key in properties or key not in _ENVELOPE_KEYS:
            arguments.append(f"{quote(key)}: {value_json}")
    return "{" + ", ".join(arguments) + "}"


def _parse_string(text: str) -> str:
    """Returns the value of a JSON string, or "" if the text is not one."""
    try:
        value = parse_json(text)
    except ValueError:
        return ""
    return value if isinstance(value, str) else ""


def _object_rule(
    functions: Sequence[Function],
    arguments_key: str,
    leading_properties: Json | None = None,
    trailing_properties: Json | None = None,
    answer_schemas: Sequence[Json] = (),
) -> str:
    """Returns the rule `object`, which matches one call or one of the answer schemas.

    The leading and trailing properties are optional members around the name and arguments.
    """
    definitions: Json = {}

    def add_definition(schema: Json) -> Json:
        name = str(len(definitions))
        pointer = f"#/$defs/{name}"
        definitions[name] = relocate_schema(schema, pointer)
        return {"$ref": pointer}

    alternatives = []
    for function in functions:
        properties = {
            **(leading_properties or {}),
            "name": {"const": function.name},
            arguments_key: add_definition(function.parameters),
            **(trailing_properties or {}),
        }
        call_schema = {
            "type": "object",
            "properties": properties,
            "required": ["name", arguments_key],
            "additionalProperties": False,
        }
        alternatives.append(call_schema)
    for schema in answer_schemas:
        alternatives.append(add_definition(schema))
    return f"object: {json_rule({'anyOf': alternatives, '$defs': definitions})}"
