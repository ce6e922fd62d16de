"""Finds where a parameter's value ends.

Nothing in a value is escaped, so it may hold the very tags that end one, and a model may forget a closing
tag. A value streams until its first tag. Unless that is plainly its end, the whole response decides.
"""

import re
from collections.abc import Container
from dataclasses import dataclass

from cluster.chat.cursor import Cursor, Reading, Sink
from cluster.chat.xml_calls.parameters import Parameters

_CLOSER = "</parameter>"
_TAG_STARTS = (_CLOSER, "<parameter=", "</function>", "<function=", "</tool_call>")
_MARKERS = (*_TAG_STARTS, *(f"\n{start}" for start in _TAG_STARTS))
_AFTER_CLOSER = ("<parameter=", "</function>", "</tool_call>")

_TAG = re.compile(
    r"(?P<close></parameter>)"
    r"|(?P<open><parameter=(?P<key>[^<>\n]{1,256})>)"
    r"|(?P<function><function=[^<>\n]{1,256}>(?=\s{0,256}(?:<parameter=|</function>)))"
    r"|(?P<end_function></function>(?:\s{0,256}</tool_call>)?)"
    r"|(?P<end_call></tool_call>)"
)
_CALL_GOES_ON = re.compile(r"\s{0,256}(?:<parameter=|</function>|</tool_call>|<tool_call>|\Z)")
_CALL_HAS_ENDED = re.compile(r"\s{0,256}(?:<tool_call>|<function=|\Z)")


@dataclass(frozen=True, slots=True)
class Keys:
    """What tells whether a key could be that of the next parameter."""

    parameters: Parameters
    seen: Container[str]


@dataclass(frozen=True, slots=True)
class _End:
    value_end: int
    resume: int
    """Where the rest of the call begins."""


def read_value(cursor: Cursor, sink: Sink, keys: Keys) -> Reading[bool]:
    """Pass on a value, and read its closing tag. Returns False if a limit cut the value short."""
    # Templates put a new line on each side of a value. Then a tag in the middle of a line is just a word.
    is_block = yield from cursor.accept("\n", spaced=False)
    value_start = cursor.position
    marker = yield from cursor.until(_MARKERS, sink)
    if not marker:
        return not cursor.is_cut
    start = cursor.position
    if marker == f"\n{_CLOSER}":
        cursor.take(len(marker))
        if "<parameter" not in cursor.since(value_start):  # Then a second closing tag is a slip.
            yield from cursor.accept(marker, spaced=False)
        if (yield from cursor.peek(*_AFTER_CLOSER)):
            return True
        cursor.rewind(start)

    text = yield from cursor.whole_text()
    end = None
    if cursor.may_reread:
        end = _matching_closer(text, start, is_block)
        if end is None:
            cursor.count_reread(len(text) - start)
    end = end or _end_after_slip(text, start, is_block, keys, cursor.is_cut)
    if end is None:
        sink(cursor.take(len(text) - start))
        return not cursor.is_cut
    sink(text[start : end.value_end].removesuffix("\n"))
    cursor.take(end.resume - start)
    return True


def _matching_closer(text: str, start: int, is_block: bool) -> _End | None:
    """The closing tag that is the value's own if the model made no slip. Examples inside it nest."""
    depth = 0
    for tag in _TAG.finditer(text, start):
        if tag["open"]:
            if not is_block or _stands_apart(text, tag) or text.endswith(_CLOSER, 0, tag.start()):
                depth += 1
        elif tag["close"] and depth:
            depth -= 1
        elif tag["close"]:
            is_placed = not is_block or _begins_line(text, tag)
            if is_placed and _CALL_GOES_ON.match(text, tag.end()):
                return _End(tag.start(), tag.end())
    return None


def _end_after_slip(text: str, start: int, is_block: bool, keys: Keys, is_cut: bool) -> _End | None:
    """The first tag that only makes sense if the value has ended, or else the first closing tag."""
    first_closing: _End | None = None
    in_example = False
    for tag in _TAG.finditer(text, start):
        if in_example:
            in_example = not tag["end_function"]
        elif tag["function"]:
            if first_closing:
                break
            in_example = True
        elif tag["open"]:
            if _opens_next_parameter(text, tag, is_block, keys):
                return _End(first_closing.value_end if first_closing else tag.start(), tag.start())
        elif tag["close"]:
            end = _End(tag.start(), tag.end())
            if _CALL_GOES_ON.match(text, tag.end()):
                return end
            first_closing = first_closing or end
        else:
            end = _End(tag.start(), tag.start())
            if _CALL_HAS_ENDED.match(text, tag.end()):
                return end
            first_closing = first_closing or end
    # After a cut, the real end may never have been written.
    return None if is_cut else first_closing


def _opens_next_parameter(text: str, tag: re.Match[str], is_block: bool, keys: Keys) -> bool:
    key = tag["key"]
    if key in keys.seen:
        return False
    if keys.parameters.takes(key):
        return not is_block or _stands_apart(text, tag)
    # Models invent parameters too.
    return key.isidentifier() and _begins_line(text, tag) and text.startswith("\n", tag.end())


def _begins_line(text: str, tag: re.Match[str]) -> bool:
    return text[tag.start() - 1] == "\n"


def _stands_apart(text: str, tag: re.Match[str]) -> bool:
    return _begins_line(text, tag) or text.startswith("\n", tag.end())
