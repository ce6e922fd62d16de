"""Parses the name and the markers of a Gemma 4 tool call."""

import re
from collections.abc import Sequence

from cluster.chat.call_format import CallStatus, Functions, PartSink, ToolCallFormat
from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.gemma_calls.arguments import ArgumentsReader
from cluster.chat.gemma_calls.grammar import call_rules
from cluster.chat.gemma_calls.markers import CALL_END, CALL_START, NAME_PREFIX, STRING_MARK

_NAME = re.compile(r"[\w.:/-]+")


class GemmaFormat(ToolCallFormat):
    """<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>"""

    start_marker = CALL_START
    untagged_start = NAME_PREFIX
    markers = (CALL_START, CALL_END, STRING_MARK)
    # After its calls, the model opens the first result itself.
    end_of_turn_markers = ("<turn|>", "<|tool_response>")
    ignores_spelled_markers = True
    detection_pattern = r"<\|tool_call>call:trial\{key:"

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        if cursor.follows_spelled_marker:
            return CallStatus.NOT_A_CALL
        has_prefix = yield from cursor.accept(NAME_PREFIX)
        if has_prefix:
            yield from cursor.skip_space()
        name = yield from _read_name(cursor, functions)
        if name not in functions and not (has_prefix and _NAME.fullmatch(name)):
            return CallStatus.NOT_A_CALL
        if (yield from cursor.accept(CALL_END)):
            sink.start_call(name)
            sink.add_arguments("{}")
            return CallStatus.COMPLETE
        return (yield from _read_arguments(cursor, sink, name, functions))

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        if cursor.text_since(max(cursor.position - len(CALL_START), 0)) == CALL_START:
            # This call has its marker, and has already been found to be an example.
            return CallStatus.NOT_A_CALL
        cursor.take(len(NAME_PREFIX))
        name = yield from _read_name(cursor, functions)
        if name not in functions:
            return CallStatus.NOT_A_CALL
        return (yield from _read_arguments(cursor, sink, name, functions))

    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        return call_rules(functions, allows_many_calls)


GEMMA = GemmaFormat()


def _read_name(cursor: Cursor, functions: Functions) -> Reading[str]:
    pieces: list[str] = []
    yield from cursor.read_until(("{", "<", " ", "\n"), pieces.append)
    name = "".join(pieces)
    # The model sometimes puts a namespace of its own before the name.
    last_word = name.rpartition(":")[2]
    return last_word if name not in functions and last_word in functions else name


def _read_arguments(cursor: Cursor, sink: PartSink, name: str, functions: Functions) -> Reading[CallStatus]:
    if not (yield from cursor.accept("{")):
        return CallStatus.NOT_A_CALL
    sink.start_call(name)
    is_closed = yield from ArgumentsReader(cursor, sink.add_arguments, functions.get(name)).read()
    # Models sometimes write one closing brace too many.
    yield from cursor.accept("}")
    has_end_marker = yield from cursor.accept(CALL_END)
    return CallStatus.COMPLETE if is_closed or has_end_marker else CallStatus.UNCLOSED
