"""A cursor over text that is still being generated.

A method that returns `Reading[T]` is a generator. It yields when it needs more text, and
`yield from` gives its result. A parser can therefore be written as if it had the whole
response, and its result does not depend on how the text was split into tokens.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from io import StringIO
from typing import TypeVar

from cluster.text.stop_strings import find_partial_match

T = TypeVar("T")
Reading = Generator[None, None, T]
TextSink = Callable[[str], object]

# Up to this much whitespace beside a marker is dropped with it. The bound keeps the work
# for each token constant.
_MAX_SPACE_CHARACTERS = 256
_SPACE = re.compile(rf"[ \t\r\n]{{0,{_MAX_SPACE_CHARACTERS}}}")
_SIGNIFICANT_IN_STRING = re.compile(r'\\.?|"', re.DOTALL)
_SIGNIFICANT_OUTSIDE_STRING = re.compile(r'["{}\[\],<]')
# Rewinding is limited to this many times the text, so that no response takes quadratic time.
_MAX_REREADS = 8
_FREE_REREAD_CHARACTERS = 2**14


def discard(text: str) -> None:
    """Ignores the text. Pass it as the sink to skip ahead."""


class Cursor:
    def __init__(self, markers_are_tokens: bool = False) -> None:
        self.markers_are_tokens = markers_are_tokens
        """True if a marker that is spelled out in ordinary tokens is only text."""
        self.position = 0
        """The number of characters that have been consumed."""
        self.has_ended = False
        self.is_truncated = False
        """True if a token limit ended the text, and False if the model did."""
        self._full_text = StringIO(newline="")
        self._length = 0
        # The window holds the text from `_window_start` on, which includes all that is unread.
        self._window = ""
        self._window_start = 0
        self._is_waiting_for_end = False
        self._reread_characters = 0
        self._special_token_ends: set[int] = set()

    def feed(self, text: str, is_special_token: bool = False) -> None:
        self._full_text.seek(self._length)
        self._length += self._full_text.write(text)
        if is_special_token:
            self._special_token_ends.add(self._length)
        if not self._is_waiting_for_end:
            self._window = self._window[self._window_index :] + text
            self._window_start = self.position

    def take(self, num_characters: int) -> str:
        """Consumes and returns up to this many characters, without waiting for more."""
        taken = self._window[self._window_index : self._window_index + num_characters]
        self.position += len(taken)
        return taken

    def text_since(self, start: int) -> str:
        """Returns the text from position `start` up to the cursor."""
        self._full_text.seek(start)
        return self._full_text.read(self.position - start)

    @property
    def follows_special_token(self) -> bool:
        return self.position in self._special_token_ends

    @property
    def follows_spelled_marker(self) -> bool:
        """Whether the marker that was just consumed is only text, because it is not a special token."""
        return self.markers_are_tokens and not self.follows_special_token

    def rewind(self, position: int) -> None:
        self.count_reread(self.position - position)
        self.position = position
        if position < self._window_start:
            self._full_text.seek(position)
            self._window = self._full_text.read()
            self._window_start = position

    def count_reread(self, characters: int) -> None:
        self._reread_characters += characters

    @property
    def may_reread(self) -> bool:
        """False once the parser has rewound far more than any real response requires."""
        return self._reread_characters <= _MAX_REREADS * self.position + _FREE_REREAD_CHARACTERS

    def wait_for_end(self) -> Reading[str]:
        """Waits until the text has ended, and returns all of it. `position` is an index into it."""
        self._is_waiting_for_end = True
        while not self.has_ended:
            yield
        if len(self._window) < self._length:
            self._window = self._full_text.getvalue()
            self._window_start = 0
        return self._window

    def peek(self, *literals: str, skip_space: bool = True) -> Reading[str]:
        """Returns the literal that comes next, or "" if none does. It consumes nothing."""
        while True:
            start = self._space_end() if skip_space else self._window_index
            may_still_match = False
            for literal in literals:
                ahead = self._window[start : start + len(literal)]
                if ahead == literal:
                    return literal
                may_still_match |= literal.startswith(ahead)
            if self.has_ended or not may_still_match:
                return ""
            yield

    def accept(self, literal: str, skip_space: bool = True) -> Reading[bool]:
        """Consumes the literal if it comes next, and returns whether it did."""
        is_next = yield from self.peek(literal, skip_space=skip_space)
        if not is_next:
            return False
        if skip_space:
            yield from self.skip_space()
        self.take(len(literal))
        return True

    def accept_token(self, marker: str) -> Reading[bool]:
        """Does what `accept` does, for a marker that holds a special token."""
        start = self.position
        if not (yield from self.accept(marker)):
            return False
        ends = range(self.position, self.position - len(marker), -1)
        if self.markers_are_tokens and self._special_token_ends.isdisjoint(ends):
            self.rewind(start)
            return False
        return True

    def is_at_end(self) -> Reading[bool]:
        """Returns whether only whitespace is left. It consumes nothing."""
        while self._space_end() == len(self._window):
            if self.has_ended:
                return True
            yield
        return False

    def is_truncated_here(self) -> Reading[bool]:
        """Returns whether a token limit ended the text at the cursor."""
        return (yield from self.is_at_end()) and self.is_truncated

    def skip_space(self) -> Reading[None]:
        yield from self.is_at_end()
        self.take(self._space_end() - self._window_index)

    def read_until(self, markers: tuple[str, ...], sink: TextSink, skip_space: bool = False) -> Reading[str]:
        """Streams the text before the first marker to the sink, and returns that marker.

        Returns "" if the text ends first. The marker is not consumed. With `skip_space`, the
        whitespace before it is neither consumed nor sent to the sink.
        """
        pattern = _compile_markers(markers)
        sorted_markers = sorted(markers)
        while True:
            match = pattern.search(self._window, self._window_index)
            if match:
                end = match.start()
            elif self.has_ended:
                sink(self.take(len(self._window)))
                return ""
            else:
                end = find_partial_match(self._window, sorted_markers, self._window_index)
            before = self._window[self._window_index : end]
            num_characters = len(before)
            if skip_space:
                num_characters = max(len(before.rstrip(" \t\r\n")), num_characters - _MAX_SPACE_CHARACTERS)
            sink(self.take(num_characters))
            if match:
                return match[0]
            yield

    def read_until_token(self, markers: tuple[str, ...], sink: TextSink) -> Reading[str]:
        """Does what `read_until` does, for markers that end in a special token."""
        while True:
            marker = yield from self.read_until(markers, sink)
            is_token = self.position + len(marker) in self._special_token_ends
            if not marker or is_token or not self.markers_are_tokens:
                return marker
            sink(self.take(len(marker)))

    def read_through(self, *markers: str) -> Reading[tuple[str, str]]:
        """Consumes text up to and including a marker. Returns the text before it, and the marker."""
        start = self.position
        marker = yield from self.read_until(markers, discard)
        word = self.text_since(start)
        self.take(len(marker))
        return word, marker

    def stream_json_value(self, sink: TextSink) -> Reading[bool]:
        """Streams one JSON value to the sink, and returns whether it was closed.

        Only quotes and brackets are tracked. A "<" outside a string ends the value too.
        """
        yield from self.skip_space()
        depth = 0
        in_string = False
        while True:
            pattern = _SIGNIFICANT_IN_STRING if in_string else _SIGNIFICANT_OUTSIDE_STRING
            match = pattern.search(self._window, self._window_index)
            if match is None or match[0] == "\\":
                # A backslash at the very end waits for the character that it escapes.
                end = len(self._window)
                if match and not self.has_ended:
                    end = match.start()
                sink(self.take(end - self._window_index))
                if self.has_ended:
                    return False
                yield
                continue
            if match[0] == "<" or (depth == 0 and match[0] in "}],"):
                sink(self.take(match.start() - self._window_index))
                return depth == 0
            sink(self.take(match.end() - self._window_index))
            if match[0] == '"':
                in_string = not in_string
            elif match[0] in "{[":
                depth += 1
            elif match[0] in "}]":
                depth -= 1
            if depth == 0 and not in_string:
                return True

    def read_json_value(self) -> Reading[str]:
        """Consumes one JSON value, and returns its text."""
        pieces: list[str] = []
        yield from self.stream_json_value(pieces.append)
        return "".join(pieces)

    @property
    def _window_index(self) -> int:
        """The cursor's position within the window."""
        return self.position - self._window_start

    def _space_end(self) -> int:
        match = _SPACE.match(self._window, self._window_index)
        assert match is not None
        return match.end()


@cache
def _compile_markers(markers: tuple[str, ...]) -> re.Pattern[str]:
    if not markers:
        # This pattern never matches.
        return re.compile("(?!)")
    return re.compile("|".join(map(re.escape, markers)))
