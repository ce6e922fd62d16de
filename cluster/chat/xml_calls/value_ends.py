"""Finds where a parameter's value ends.

Nothing in a value is escaped, so it may contain the tags that end a value. A model may
also forget a closing tag. A value is therefore streamed only up to its first tag. Unless
that tag clearly ends it, the parser waits for the whole response and then decides.
"""

import re
from collections.abc import Container
from dataclasses import dataclass

from cluster.chat.cursor import Cursor, Reading, TextSink
from cluster.chat.parameters import FunctionParameters

_CLOSING_TAG = "</parameter>"
_TAG_STARTS = (_CLOSING_TAG, "<parameter=", "</function>", "<function=", "</tool_call>")
_MARKERS = (*_TAG_STARTS, *(f"\n{start}" for start in _TAG_STARTS))
_TAGS_AFTER_VALUE = ("<parameter=", "</function>", "</tool_call>")

_TAG = re.compile(
    r"(?P<close></parameter>)"
    r"|(?P<open><parameter=(?P<key>[^<>\n]{1,256})>)"
    r"|(?P<function><function=[^<>\n]{1,256}>(?=\s{0,256}(?:<parameter=|</function>)))"
    r"|(?P<end_function></function>(?:\s{0,256}</tool_call>)?)"
    r"|(?P<end_call></tool_call>)"
)
_CALL_CONTINUES = re.compile(r"\s{0,256}(?:<parameter=|</function>|</tool_call>|<tool_call>|\Z)")
_CALL_HAS_ENDED = re.compile(r"\s{0,256}(?:<tool_call>|<function=|\Z)")


@dataclass(frozen=True, slots=True)
class KeyContext:
    """Helps to decide whether a `<parameter=key>` tag starts the call's next parameter."""

    parameters: FunctionParameters
    seen_keys: Container[str]


@dataclass(frozen=True, slots=True)
class _ValueEnd:
    value_end: int
    resume_position: int
    """Parsing of the call continues at this position."""


def read_value(cursor: Cursor, sink: TextSink, keys: KeyContext) -> Reading[bool]:
    """Streams a value to the sink, and consumes its closing tag. Returns False if it was truncated."""
    # Templates put a new line on each side of a value. Then a tag in the middle of a line is just a word.
    is_multiline = yield from cursor.accept("\n", skip_space=False)
    value_start = cursor.position
    marker = yield from cursor.read_until(_MARKERS, sink)
    if not marker:
        return not cursor.is_truncated
    start = cursor.position
    if marker == f"\n{_CLOSING_TAG}":
        cursor.take(len(marker))
        if "<parameter" not in cursor.text_since(value_start):
            # The value holds no example, so a second closing tag is a mistake.
            yield from cursor.accept(marker, skip_space=False)
        if (yield from cursor.peek(*_TAGS_AFTER_VALUE)):
            return True
        cursor.rewind(start)

    text = yield from cursor.wait_for_end()
    end = None
    if cursor.may_reread:
        end = _find_matching_closing_tag(text, start, is_multiline)
        if end is None:
            cursor.count_reread(len(text) - start)
    if end is None:
        end = _find_end_of_malformed_value(text, start, is_multiline, keys, cursor.is_truncated)
    if end is None:
        sink(cursor.take(len(text) - start))
        return not cursor.is_truncated
    sink(text[start : end.value_end].removesuffix("\n"))
    cursor.take(end.resume_position - start)
    return True


def _find_matching_closing_tag(text: str, start: int, is_multiline: bool) -> _ValueEnd | None:
    """Returns the value's end if the call is well formed. Examples inside the value may nest."""
    depth = 0
    for tag in _TAG.finditer(text, start):
        if tag["open"]:
            if not is_multiline or _touches_newline(text, tag) or text.endswith(_CLOSING_TAG, 0, tag.start()):
                depth += 1
        elif tag["close"] and depth:
            depth -= 1
        elif tag["close"]:
            is_placed = not is_multiline or _begins_line(text, tag)
            if is_placed and _CALL_CONTINUES.match(text, tag.end()):
                return _ValueEnd(value_end=tag.start(), resume_position=tag.end())
    return None


def _find_end_of_malformed_value(
    text: str, start: int, is_multiline: bool, keys: KeyContext, is_truncated: bool
) -> _ValueEnd | None:
    """Returns the first tag that makes sense only after the value, or else the first closing tag."""
    first_closing: _ValueEnd | None = None
    in_example = False
    for tag in _TAG.finditer(text, start):
        if in_example:
            in_example = not tag["end_function"]
        elif tag["function"]:
            if first_closing:
                break
            in_example = True
        elif tag["open"]:
            if _opens_next_parameter(text, tag, is_multiline, keys):
                value_end = first_closing.value_end if first_closing else tag.start()
                return _ValueEnd(value_end=value_end, resume_position=tag.start())
        elif tag["close"]:
            end = _ValueEnd(value_end=tag.start(), resume_position=tag.end())
            if _CALL_CONTINUES.match(text, tag.end()):
                return end
            first_closing = first_closing or end
        else:
            end = _ValueEnd(value_end=tag.start(), resume_position=tag.start())
            if _CALL_HAS_ENDED.match(text, tag.end()):
                return end
            first_closing = first_closing or end
    # In a truncated response, the real end may never have been written.
    return None if is_truncated else first_closing


def _opens_next_parameter(text: str, tag: re.Match[str], is_multiline: bool, keys: KeyContext) -> bool:
    key = tag["key"]
    if key in keys.seen_keys:
        return False
    if keys.parameters.accepts_key(key):
        return not is_multiline or _touches_newline(text, tag)
    # Models invent parameters too.
    return key.isidentifier() and _begins_line(text, tag) and text.startswith("\n", tag.end())


def _begins_line(text: str, tag: re.Match[str]) -> bool:
    return text[tag.start() - 1] == "\n"


def _touches_newline(text: str, tag: re.Match[str]) -> bool:
    return _begins_line(text, tag) or text.startswith("\n", tag.end())
