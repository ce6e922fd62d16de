"""Reads a call, and converts its arguments to JSON."""

from collections.abc import Sequence

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.json_calls import TAGGED
from cluster.chat.schemas import escaped, literal
from cluster.chat.syntax import CallSyntax, Found, Functions, PartSink
from cluster.chat.xml_calls.grammar import call_rules
from cluster.chat.xml_calls.parameters import ANNOTATIONS, Parameters
from cluster.chat.xml_calls.value_ends import Keys, read_value
from cluster.validation import Json

_ENFORCED_ON_ARGUMENTS = {"type", "properties", "required", "additionalProperties"}


class Xml(CallSyntax):
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>"""

    opener = "<tool_call>"
    untagged_opener = "<function="
    markers = ("<tool_call>", "</tool_call>")
    signature = r"<tool_call>\s*<function=trial>\s*<parameter=key>"
    first_tokens = ("<function=", "{")

    @property
    def openers_in_thought(self) -> tuple[str, ...]:
        return self.openers

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        if (yield from cursor.peek("{")):  # These models sometimes fall back on their forerunners' form.
            return (yield from TAGGED.read(cursor, sink, functions))
        name = yield from _read_name(cursor)
        if not name:
            return Found.NOTHING
        has_body = yield from cursor.peek("<parameter=", "</function>", "</tool_call>", "{")
        if not (has_body or (yield from cursor.is_at_end())):
            return Found.NOTHING
        return (yield from _read_body(cursor, sink, name, functions.get(name)))

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        name = yield from _read_name(cursor)
        if name not in functions or not (yield from cursor.peek("<parameter=", "</function>")):
            return Found.NOTHING
        return (yield from _read_body(cursor, sink, name, functions[name]))

    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        return call_rules(functions, many)

    def check_strict(self, schema: Json) -> str | None:
        others = schema.keys() - ANNOTATIONS - _ENFORCED_ON_ARGUMENTS
        if others:
            return f"this model's calls cannot follow {min(others)} on the arguments as a whole"
        return None


XML = Xml()


def _read_name(cursor: Cursor) -> Reading[str]:
    if not (yield from cursor.accept("<function=")):
        return ""
    name, marker = yield from cursor.word(">", "<", "\n")
    return _unquoted(name) if marker == ">" else ""


def _read_body(cursor: Cursor, sink: PartSink, name: str, function: Function | None) -> Reading[Found]:
    sink.call(name)
    is_json = yield from cursor.peek("{")
    if is_json:
        yield from cursor.json_value(sink.arguments)
    else:
        sink.arguments("{")
        yield from _read_parameters(cursor, sink, Parameters(function))
    closes_function = yield from cursor.accept("</function>")
    closes_call = yield from cursor.accept("</tool_call>")
    is_whole = closes_function or closes_call
    is_cut = not is_whole and (yield from _is_cut_here(cursor))
    # The arguments of a call that a limit cut short stay unclosed, so that nobody takes them for whole.
    if not (is_json or is_cut):
        sink.arguments("}")
    return Found.WHOLE if is_whole else Found.UNCLOSED


def _is_cut_here(cursor: Cursor) -> Reading[bool]:
    """Whether a limit ended the response here, or in the middle of the next tag."""
    if not ((yield from cursor.is_at_end()) or (yield from cursor.peek("<"))):
        return False
    text = yield from cursor.whole_text()
    return cursor.is_cut and text.find(">", cursor.position) < 0


def _read_parameters(cursor: Cursor, sink: PartSink, parameters: Parameters) -> Reading[None]:
    seen: set[str] = set()
    # If the arguments have several forms, a value's type may depend on the others, so all of them wait.
    held: dict[str, str] = {}
    keys = Keys(parameters, seen)
    while (yield from cursor.accept("<parameter=")):
        word, marker = yield from cursor.word(">", "\n")
        if not marker:
            break
        key = _unquoted(word)
        label = f", {literal(key)}: " if seen else f"{literal(key)}: "
        seen.add(key)
        value = parameters.value(key)
        if value.is_plain_string and not parameters.has_variants:
            sink.arguments(f'{label}"')
            if (yield from read_value(cursor, lambda text: sink.arguments(escaped(text)), keys)):
                sink.arguments('"')
            continue
        pieces: list[str] = []
        yield from read_value(cursor, pieces.append, keys)
        if parameters.has_variants:
            held[key] = "".join(pieces)
        else:
            sink.arguments(label + value.to_json("".join(pieces)))
    if held:
        members = parameters.to_json(held)
        sink.arguments(", ".join(f"{literal(key)}: {value}" for key, value in members.items()))


def _unquoted(name: str) -> str:
    """Models sometimes write a name as XML would have it, in quotes."""
    return name.strip().strip('"')
