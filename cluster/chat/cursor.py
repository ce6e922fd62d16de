"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text. So a parser is written as if the whole response
were there, and its result cannot depend on where the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from io import StringIO
from typing import TypeVar

from cluster.text.stops import possible_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

# Whitespace beside a marker belongs to it, up to this much. The bound keeps each push's work constant.
_MAX_SPACE = 256
_SPACE = re.compile(rf"[ \t\r\n]{{0,{_MAX_SPACE}}}")
_IN_STRING = re.compile(r'\\.?|"', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'["{}\[\],<]')
# How often the text may be read again, so that no response takes quadratic time.
_MAX_REREADS = 8
_FREE_REREAD_CHARACTERS = 2**14


def discard(text: str) -> None:
    """A sink for a reader that only wants to know where something ends."""


class Cursor:
    def __init__(self) -> None:
        self.position = 0
        """How many characters have been read."""
        self.ended = False
        self.is_cut = False
        """Whether a limit ended the text, and not the model."""
        self._all = StringIO(newline="")
        self._length = 0
        # The window holds the text from `_window_start` on, which includes all that is unread.
        self._window = ""
        self._window_start = 0
        self._awaits_end = False
        self._reread_characters = 0

    def feed(self, text: str) -> None:
        self._all.seek(self._length)
        self._length += self._all.write(text)
        if not self._awaits_end:
            self._window = self._window[self._at :] + text
            self._window_start = self.position

    def take(self, count: int) -> str:
        taken = self._window[self._at : self._at + count]
        self.position += len(taken)
        return taken

    def since(self, start: int) -> str:
        """What has been read from that position on."""
        self._all.seek(start)
        return self._all.read(self.position - start)

    def rewind(self, position: int) -> None:
        self.count_reread(self.position - position)
        self.position = position
        if position < self._window_start:
            self._all.seek(position)
            self._window = self._all.read()
            self._window_start = position

    def count_reread(self, characters: int) -> None:
        self._reread_characters += characters

    @property
    def may_reread(self) -> bool:
        """False once a response has made its reader go back far more than any real one does."""
        return self._reread_characters <= _MAX_REREADS * self.position + _FREE_REREAD_CHARACTERS

    def whole_text(self) -> Reading[str]:
        """Wait for the end. Returns all the text, in which `position` is an index."""
        self._awaits_end = True
        while not self.ended:
            yield
        if len(self._window) < self._length:
            self._window = self._all.getvalue()
            self._window_start = 0
        return self._window

    def peek(self, *literals: str, spaced: bool = True) -> Reading[str]:
        """The literal that comes next, after any whitespace if `spaced`, or else "". Nothing is read."""
        while True:
            start = self._space_end() if spaced else self._at
            may_come = False
            for literal in literals:
                ahead = self._window[start : start + len(literal)]
                if ahead == literal:
                    return literal
                may_come |= literal.startswith(ahead)
            if self.ended or not may_come:
                return ""
            yield

    def accept(self, literal: str, spaced: bool = True) -> Reading[bool]:
        """Read the literal if it comes next, after any whitespace if `spaced`."""
        if not (yield from self.peek(literal, spaced=spaced)):
            return False
        if spaced:
            yield from self.skip_space()
        self.take(len(literal))
        return True

    def is_at_end(self) -> Reading[bool]:
        """Whether nothing but whitespace is left. Nothing is read."""
        while self._space_end() == len(self._window):
            if self.ended:
                return True
            yield
        return False

    def skip_space(self) -> Reading[None]:
        yield from self.is_at_end()
        self.take(self._space_end() - self._at)

    def until(self, markers: tuple[str, ...], sink: Sink, spaced: bool = False) -> Reading[str]:
        """Pass on what comes before a marker, and return the marker, or "" at the end.

        The marker stays unread, and if `spaced` so does the whitespace before it.
        """
        pattern = _any_of(markers)
        sorted_markers = sorted(markers)
        while True:
            found = pattern.search(self._window, self._at)
            if found:
                end = found.start()
            elif self.ended:
                sink(self.take(len(self._window)))
                return ""
            else:
                end = possible_start(self._window, sorted_markers, self._at)
            before = self._window[self._at : end]
            count = len(before)
            if spaced:
                count = max(len(before.rstrip(" \t\r\n")), count - _MAX_SPACE)
            sink(self.take(count))
            if found:
                return found[0]
            yield

    def word(self, *markers: str) -> Reading[tuple[str, str]]:
        """Read through a marker. Returns what came before it, and the marker."""
        start = self.position
        marker = yield from self.until(markers, discard)
        word = self.since(start)
        self.take(len(marker))
        return word, marker

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Pass on one value as it is written, by its quotes and brackets alone. A stray tag ends it too.

        Returns whether its quotes and brackets were all closed.
        """
        yield from self.skip_space()
        depth = 0
        in_string = False
        while True:
            pattern = _IN_STRING if in_string else _BETWEEN_STRINGS
            match = pattern.search(self._window, self._at)
            if match is None or match[0] == "\\":
                # A backslash at the very end waits for the character that it escapes.
                end = match.start() if match and not self.ended else len(self._window)
                sink(self.take(end - self._at))
                if self.ended:
                    return False
                yield
                continue
            if match[0] == "<" or (depth == 0 and match[0] in "}],"):
                sink(self.take(match.start() - self._at))
                return depth == 0
            sink(self.take(match.end() - self._at))
            if match[0] == '"':
                in_string = not in_string
            elif match[0] in "{[":
                depth += 1
            elif match[0] in "}]":
                depth -= 1
            if depth == 0 and not in_string:
                return True

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.json_value(pieces.append)
        return "".join(pieces)

    @property
    def _at(self) -> int:
        """The position within the window."""
        return self.position - self._window_start

    def _space_end(self) -> int:
        match = _SPACE.match(self._window, self._at)
        assert match is not None
        return match.end()


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    never = "(?!)"
    return re.compile("|".join(map(re.escape, markers)) or never)
