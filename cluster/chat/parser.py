"""Splits a reply's text, as it comes, into reasoning, text and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.chat.syntax import CallSyntax
from cluster.chat.template import Thinking
from cluster.text.parts import Parts


@dataclass(frozen=True, slots=True)
class Layout:
    """What a reply may hold. By default it is all text."""

    thinking: Thinking | None = None
    syntax: CallSyntax | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)
    is_json: bool = False
    """Its text is JSON, so an opener within it is only part of a string."""

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return *thinking, *(self.syntax.markers if self.syntax else ())


class Parser:
    """Text is passed on as written, except for markers and the whitespace beside them."""

    def __init__(self, layout: Layout, parts: Parts) -> None:
        self.is_thinking = False
        self._layout, self._parts, self._cursor = layout, parts, Cursor()
        self._reading = self._read()
        next(self._reading)

    def push(self, text: str, is_last: bool = False) -> None:
        self._cursor.text += text
        self._cursor.ended = is_last
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        cursor, parts, layout = self._cursor, self._parts, self._layout
        if (thinking := layout.thinking) and (thinking.begun or (yield from cursor.accept(thinking.opener))):
            self.is_thinking = True
            yield from cursor.skip_space()
            yield from cursor.until((thinking.closer,), parts.reasoning, spaced=True)
            self.is_thinking = not (yield from cursor.accept(thinking.closer))
            yield from cursor.skip_space()
        if (syntax := layout.syntax) and syntax.preamble:
            yield from cursor.accept(syntax.preamble)
        while syntax:
            if (yield from cursor.attempt(self._read_calls(syntax))):
                yield from cursor.skip_space()
                continue
            if layout.is_json or not syntax.opener:
                break
            parts.text((yield from cursor.accept(syntax.opener)))  # one that opened no call
            if not (yield from cursor.until((syntax.opener,), parts.text, spaced=True)):
                break
        yield from cursor.until((), parts.text)

    def _read_calls(self, syntax: CallSyntax) -> Reading[bool]:
        if syntax.opener and not (yield from self._cursor.accept(syntax.opener)):
            return False
        return (yield from syntax.read(self._cursor, self._parts, self._layout.functions))
