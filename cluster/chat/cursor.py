"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text. So a parser is written as if the whole reply
were there, and its result cannot depend on where the text was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from cluster.text.stops import possible_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

# Whitespace beside a marker belongs to it, up to this much. The bound keeps each push's work constant.
_MOST_SPACE = 256
_SPACE = re.compile(rf"[ \t\r\n]{{0,{_MOST_SPACE}}}")
_IN_STRING, _BETWEEN_STRINGS = re.compile(r'\\.?|"', re.DOTALL), re.compile(r'["{}\[\],<]')


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is unread."""
        self.ended = False
        self._trail: list[str] | None = None

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self._trail is not None:
            self._trail.append(taken)
        return taken

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """If the reading fails, all that it read is unread again."""
        trail = self._trail = []
        if not (succeeded := (yield from reading)):
            self.text = "".join(trail) + self.text
        self._trail = None
        return succeeded

    def accept(self, literal: str, spaced: bool = True) -> Reading[str]:
        """Read the literal if it comes next, after any whitespace if `spaced`. Returns all that was read."""
        while True:
            start = self._space() if spaced else 0
            if self.text.startswith(literal, start):
                return self.take(start + len(literal))
            if self.ended or not literal.startswith(self.text[start:]):
                return ""
            yield

    def skip_space(self) -> Reading[None]:
        while self._space() == len(self.text) and not self.ended:
            yield
        self.take(self._space())

    def until(self, markers: tuple[str, ...], sink: Sink, spaced: bool = False) -> Reading[str]:
        """Pass on what comes before a marker, and return the marker, or "" at the end.

        The marker stays unread, and if `spaced` so does the whitespace before it.
        """
        while True:
            text = self.text
            found = min(((at, each) for each in markers if (at := text.find(each)) >= 0), default=None)
            if found is None and self.ended:
                sink(self.take(len(text)))
                return ""
            end = (
                found[0]
                if found
                else min((possible_start(text, [each]) for each in markers), default=len(text))
            )
            if spaced:
                end = max(len(text[:end].rstrip(" \t\r\n")), end - _MOST_SPACE)
            sink(self.take(end))
            if found:
                return found[1]
            yield

    def word(self, *markers: str) -> Reading[tuple[str, str]]:
        """Read through a marker. Returns what came before it, and the marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        self.take(len(marker))
        return "".join(pieces), marker

    def json_value(self, sink: Sink) -> Reading[None]:
        """Pass on one value as it is written, by its quotes and brackets alone. A stray tag ends it too."""
        yield from self.skip_space()
        depth, quoted = 0, False
        while True:
            match = (_IN_STRING if quoted else _BETWEEN_STRINGS).search(self.text)
            if match is None or match[0] == "\\":
                sink(self.take(match.start() if match and not self.ended else len(self.text)))
                if self.ended:
                    return
                yield
            elif match[0] == "<" or (depth == 0 and match[0] in "}],"):
                sink(self.take(match.start()))
                return
            else:
                sink(self.take(match.end()))
                quoted ^= match[0] == '"'
                depth += (match[0] in "{[") - (match[0] in "}]")
                if depth == 0 and not quoted:
                    return

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.json_value(pieces.append)
        return "".join(pieces)

    def _space(self) -> int:
        match = _SPACE.match(self.text)
        return match.end() if match else 0
