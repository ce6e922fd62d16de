"""Parses an XML tool call, and converts its arguments to JSON."""

from collections.abc import Sequence

from cluster.chat.call_format import CallStatus, Functions, PartSink, ToolCallFormat
from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.json_calls import HERMES
from cluster.chat.parameters import ANNOTATION_KEYWORDS, FunctionParameters
from cluster.chat.schemas import escape, quote
from cluster.chat.xml_calls.grammar import call_rules
from cluster.chat.xml_calls.value_ends import KeyContext, read_value
from cluster.validation import Json

_ENFORCED_ON_ARGUMENTS = {"type", "properties", "required", "additionalProperties"}


class QwenXmlFormat(ToolCallFormat):
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>"""

    start_marker = "<tool_call>"
    untagged_start = "<function="
    markers = ("<tool_call>", "</tool_call>")
    detection_pattern = r"<tool_call>\s*<function=trial>\s*<parameter=key>"
    body_starts = ("<function=", "{")

    @property
    def start_markers_in_reasoning(self) -> tuple[str, ...]:
        return self.start_markers

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        if (yield from cursor.peek("{")):
            # These models sometimes use the JSON format of earlier Qwen models.
            return (yield from HERMES.read(cursor, sink, functions))
        name = yield from _read_name(cursor)
        if not name:
            return CallStatus.NOT_A_CALL
        has_body = yield from cursor.peek("<parameter=", "</function>", "</tool_call>", "{")
        if not (has_body or (yield from cursor.is_at_end())):
            return CallStatus.NOT_A_CALL
        return (yield from _read_body(cursor, sink, name, functions.get(name)))

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        name = yield from _read_name(cursor)
        if name not in functions or not (yield from cursor.peek("<parameter=", "</function>")):
            return CallStatus.NOT_A_CALL
        return (yield from _read_body(cursor, sink, name, functions[name]))

    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        return call_rules(functions, allows_many_calls)

    def find_unenforceable(self, schema: Json) -> str | None:
        unsupported_keywords = schema.keys() - ANNOTATION_KEYWORDS - _ENFORCED_ON_ARGUMENTS
        if unsupported_keywords:
            return f"this model's calls cannot follow {min(unsupported_keywords)} on the arguments as a whole"
        return None


QWEN_XML = QwenXmlFormat()


def _read_name(cursor: Cursor) -> Reading[str]:
    if not (yield from cursor.accept("<function=")):
        return ""
    name, marker = yield from cursor.read_through(">", "<", "\n")
    return _unquoted(name) if marker == ">" else ""


def _read_body(cursor: Cursor, sink: PartSink, name: str, function: Function | None) -> Reading[CallStatus]:
    sink.start_call(name)
    is_json = yield from cursor.peek("{")
    if is_json:
        yield from cursor.stream_json_value(sink.add_arguments)
    else:
        sink.add_arguments("{")
        yield from _read_parameters(cursor, sink, FunctionParameters(function))
    closes_function = yield from cursor.accept("</function>")
    closes_call = yield from cursor.accept("</tool_call>")
    is_complete = closes_function or closes_call
    is_truncated = False
    if not is_complete:
        is_truncated = yield from _is_truncated_here(cursor)
    # The JSON of a truncated call stays unclosed, so that no client takes it for complete.
    if not (is_json or is_truncated):
        sink.add_arguments("}")
    return CallStatus.COMPLETE if is_complete else CallStatus.UNCLOSED


def _is_truncated_here(cursor: Cursor) -> Reading[bool]:
    """Returns whether a token limit ended the response here, or inside the next tag."""
    if not ((yield from cursor.is_at_end()) or (yield from cursor.peek("<"))):
        return False
    text = yield from cursor.wait_for_end()
    return cursor.is_truncated and text.find(">", cursor.position) < 0


def _read_parameters(cursor: Cursor, sink: PartSink, parameters: FunctionParameters) -> Reading[None]:
    """Sends the parameters to the sink as the members of a JSON object. Plain strings are streamed."""
    seen_keys: set[str] = set()
    # If the schema has variants, one value's type may depend on the others, so all are held back.
    held_texts: dict[str, str] = {}
    keys = KeyContext(parameters, seen_keys)
    while (yield from cursor.accept("<parameter=")):
        word, marker = yield from cursor.read_through(">", "\n")
        if not marker:
            break
        key = _unquoted(word)
        key_json = f", {quote(key)}: " if seen_keys else f"{quote(key)}: "
        seen_keys.add(key)
        parameter = parameters.parameter_type(key)
        if parameter.is_plain_string and not parameters.has_variants:
            sink.add_arguments(f'{key_json}"')
            is_complete = yield from read_value(cursor, lambda text: sink.add_arguments(escape(text)), keys)
            if is_complete:
                sink.add_arguments('"')
            continue
        pieces: list[str] = []
        yield from read_value(cursor, pieces.append, keys)
        if parameters.has_variants:
            held_texts[key] = "".join(pieces)
        else:
            sink.add_arguments(key_json + parameter.to_json("".join(pieces)))
    if held_texts:
        members = parameters.to_json(held_texts)
        sink.add_arguments(", ".join(f"{quote(key)}: {value}" for key, value in members.items()))


def _unquoted(name: str) -> str:
    """Removes the quotes that models sometimes put around a name, as in real XML."""
    return name.strip().strip('"')
