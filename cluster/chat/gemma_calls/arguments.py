"""Converts the arguments of a Gemma 4 call to JSON, as they stream.

The result is JSON whatever the model writes, unless a token limit truncates it. A value
keeps the type that it is written with, unless the schema allows only another. JSON is
accepted in place of any value, because a grammar can enforce some keywords only on JSON.
"""

from typing import Any

from cluster import limits
from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading, TextSink
from cluster.chat.gemma_calls.markers import CALL_END, CALL_START, STRING_MARK
from cluster.chat.parameters import ArgumentsVariant, FunctionParameters, ParameterType
from cluster.chat.schemas import escape, quote
from cluster.validation import parse_json

_CALL_MARKERS = (CALL_END, CALL_START)
_VALUE_ENDS = (",", "}", "]", *_CALL_MARKERS)
_PYTHON_STRING_ENDS = ("',", "'}", "']")
# A string mark after one of these opens a string.
_BEFORE_STRINGS = (":", ",", "[", "{")


class ArgumentsReader:
    def __init__(self, cursor: Cursor, sink: TextSink, function: Function | None) -> None:
        self._cursor = cursor
        self._sink = sink
        self._parameters = FunctionParameters(function)

    def read(self) -> Reading[bool]:
        """Starts after the opening brace. Returns whether the model wrote the closing one."""
        return self._read_object(self._parameters.variants, depth=1)

    def _read_object(self, variants: list[ArgumentsVariant], depth: int) -> Reading[bool]:
        self._sink("{")
        separator = ""
        while (yield from self._find_next_item()):
            key = yield from self._read_key()
            if key is None:
                continue
            self._sink(f"{separator}{quote(key)}: ")
            separator = ", "
            schemas = [variant.properties.get(key, variant.additional_properties) for variant in variants]
            yield from self._read_value({"anyOf": schemas}, depth)
            if depth == 1:
                # No array is open, so this bracket is one too many.
                yield from self._cursor.accept("]")
        return (yield from self._close("}"))

    def _read_array(self, item_schema: Any, depth: int) -> Reading[None]:
        self._sink("[")
        separator = ""
        while (yield from self._find_next_item()):
            self._sink(separator)
            separator = ", "
            yield from self._read_value(item_schema, depth)
        yield from self._close("]")

    def _find_next_item(self) -> Reading[bool]:
        """Skips commas and whitespace. Returns False at the end of the object or array."""
        cursor = self._cursor
        while (yield from cursor.accept(",")):
            pass
        if (yield from cursor.peek(*_VALUE_ENDS)) or (yield from cursor.is_at_end()):
            return False
        yield from cursor.skip_space()
        return True

    def _close(self, bracket: str) -> Reading[bool]:
        """Returns whether the model wrote the bracket."""
        cursor = self._cursor
        is_written = yield from cursor.accept(bracket)
        # The JSON of a truncated call stays unclosed, so that no client takes it for complete.
        if is_written or not (yield from cursor.is_truncated_here()):
            self._sink(bracket)
        return is_written

    def _read_key(self) -> Reading[str | None]:
        """Reads a key and its colon. Returns None for text that no colon follows."""
        cursor = self._cursor
        pieces: list[str] = []
        if (yield from cursor.accept(STRING_MARK)):
            yield from self._read_string(pieces.append)
            key = "".join(pieces)
        elif (yield from cursor.peek('"')):
            key = yield from self._read_json_string()
        else:
            yield from cursor.read_until((":", "=", *_VALUE_ENDS), pieces.append)
            key = "".join(pieces).removesuffix(STRING_MARK).strip()
        has_colon = (yield from cursor.accept(":")) or (yield from cursor.accept("="))
        return key if has_colon else None

    def _read_value(self, schema: Any, depth: int) -> Reading[None]:
        cursor = self._cursor
        value_type = ParameterType(schema, self._parameters.root, strict=False)
        may_nest = depth < limits.MAX_JSON_DEPTH
        if may_nest and (yield from cursor.accept("{")):
            yield from self._read_object(self._parameters.variants_of(schema), depth + 1)
        elif may_nest and (yield from cursor.accept("[")):
            yield from self._read_array(value_type.item_schema, depth + 1)
        elif (yield from cursor.accept(STRING_MARK)):
            yield from self._read_string_value(value_type)
        elif (yield from cursor.peek('"')):
            json_text = yield from self._read_json_string()
            self._sink(value_type.string_to_json(json_text))
        elif (text := (yield from self._read_python_string())) is not None:
            self._sink(value_type.string_to_json(text))
        else:
            yield from self._read_bare_value(value_type)

    def _read_string_value(self, value_type: ParameterType) -> Reading[None]:
        if value_type.is_json:
            pieces: list[str] = []
            yield from self._read_string(pieces.append)
            self._sink(value_type.string_to_json("".join(pieces)))
            return
        self._sink('"')
        is_complete = yield from self._read_string(lambda text: self._sink(escape(text)))
        if is_complete:
            self._sink('"')

    def _read_string(self, sink: TextSink) -> Reading[bool]:
        """Streams a string, and consumes its closing mark. Returns False if it was truncated."""
        cursor = self._cursor
        # A string that opens with a spelled mark also closes with one.
        read_until = cursor.read_until if cursor.follows_spelled_marker else cursor.read_until_token
        while True:
            marker = yield from read_until((STRING_MARK, f"}}{CALL_END}"), sink)
            if not marker:
                return not cursor.is_truncated
            start = cursor.position
            cursor.take(len(marker))
            if marker == STRING_MARK:
                return True
            if cursor.markers_are_tokens or (yield from cursor.is_at_end()):
                # The model ended the call without closing the string.
                cursor.rewind(start)
                return True
            sink(marker)

    def _read_json_string(self) -> Reading[str]:
        text = yield from self._cursor.read_json_value()
        try:
            return str(parse_json(text))
        except ValueError:
            return text.removeprefix('"').removesuffix('"')

    def _read_python_string(self) -> Reading[str | None]:
        """Reads a whole value in single quotes. Otherwise it returns None, and consumes nothing."""
        cursor = self._cursor
        start = cursor.position
        if not cursor.may_reread or not (yield from cursor.accept("'")):
            return None
        text, marker = yield from cursor.read_through(*_PYTHON_STRING_ENDS, STRING_MARK, *_CALL_MARKERS)
        if marker not in _PYTHON_STRING_ENDS:
            cursor.rewind(start)
            return None
        cursor.rewind(cursor.position - 1)
        return text

    def _read_bare_value(self, value_type: ParameterType) -> Reading[None]:
        """Reads a number, a boolean or null, or else a string that lacks one or both of its marks."""
        cursor = self._cursor
        start = cursor.position
        pieces: list[str] = []
        yield from cursor.read_until(_VALUE_ENDS, pieces.append)
        text = "".join(pieces).strip()
        if text in ("", "null", "None"):
            self._sink("null")
            return

        value_json = value_type.to_json(text)
        if value_json.startswith('"') and cursor.may_reread:
            end = cursor.position
            cursor.rewind(start)
            string = yield from self._read_unopened_string()
            if string is not None:
                self._sink(value_type.string_to_json(string))
                return
            cursor.rewind(start)
            cursor.take(end - start)
        self._sink(value_json)

    def _read_unopened_string(self) -> Reading[str | None]:
        """Returns the text before the call's next string mark, unless that mark opens a string."""
        text, marker = yield from self._cursor.read_through(STRING_MARK, *_CALL_MARKERS)
        if marker != STRING_MARK or text.rstrip().endswith(_BEFORE_STRINGS):
            return None
        return text
