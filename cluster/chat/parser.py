"""Splits a response's text, as it comes, into reasoning, text and tool calls."""

from dataclasses import dataclass, field

from cluster.chat.conversation import CUSTOM_INPUT
from cluster.chat.cursor import Cursor, Reading, discard
from cluster.chat.quoting import Place, Quoting
from cluster.chat.schemas import escaped, literal
from cluster.chat.syntax import CallSyntax, DryRun, Found, Functions, PartSink
from cluster.chat.template import Thinking
from cluster.text.parts import Parts

_QUOTED = (Place.FENCED, Place.BLOCK_QUOTE)
_QUOTATION_MARKS = ("`", '"', "'")


@dataclass(frozen=True, slots=True)
class Layout:
    """What a response may hold. By default it is all text."""

    thinking: Thinking | None = None
    syntax: CallSyntax | None = None
    functions: Functions = field(default_factory=dict)
    is_json: bool = False
    """Its text is JSON, so an opener within it is only part of a string."""
    max_calls: int | None = None
    prefill: str = ""
    """The assistant's own text in the prompt, which the response continues."""
    input_of: str | None = None
    """The custom tool whose input is all that follows the thinking."""

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        calls = self.syntax.markers if self.syntax else ()
        return *thinking, *calls


class Parser:
    """Text is passed on as written, except for markers and the whitespace beside them."""

    def __init__(self, layout: Layout, parts: Parts) -> None:
        self.is_thinking = bool(layout.thinking and layout.thinking.begun)
        self._layout = layout
        self._parts = parts
        self._cursor = Cursor()
        self._quoting = Quoting(layout.prefill)
        self._quoting_position = 0
        self._reading = self._read()
        next(self._reading)

    def push(self, text: str) -> None:
        self._cursor.feed(text)
        next(self._reading, None)

    def end(self, is_cut: bool) -> None:
        """`is_cut` says that a limit ended the response, and not the model."""
        self._cursor.ended = True
        self._cursor.is_cut = is_cut
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        layout = self._layout
        thinking = layout.thinking
        if thinking and ((yield from cursor.accept(thinking.opener)) or thinking.begun):
            yield from self._read_thought(thinking)
            self._restart_quoting()
        if layout.input_of is not None:
            yield from self._read_custom_input(layout.input_of)
            return
        if syntax := layout.syntax:
            if syntax.preamble:
                yield from cursor.accept(syntax.preamble)
            if layout.is_json or not (syntax.opener or layout.prefill):
                yield from self._read_leading_calls(syntax)
            if not layout.is_json:
                yield from self._read_text_and_calls(syntax, self._parts)
        yield from cursor.until((), self._parts.text)

    def _read_thought(self, thinking: Thinking) -> Reading[None]:
        cursor = self._cursor
        syntax = self._layout.syntax
        self.is_thinking = True
        if not self._layout.prefill:
            yield from cursor.skip_space()
        markers = (thinking.closer, *(syntax.openers_in_thought if syntax else ()))
        while marker := (yield from cursor.until(markers, self._parts.reasoning, spaced=True)):
            start = cursor.position
            yield from cursor.skip_space()
            place = self._place()
            cursor.take(len(marker))
            if marker == thinking.closer:
                if not (yield from self._is_closer_quoted(thinking, place)):
                    self.is_thinking = False
                    yield from cursor.skip_space()
                    return
            elif syntax and place not in _QUOTED and (yield from self._may_be_call(syntax, marker)):
                is_closed = yield from cursor.until((thinking.closer,), discard, spaced=True)
                if not (is_closed or cursor.is_cut):
                    yield from self._end_unclosed_thought(syntax, start)
                    return
            self._parts.reasoning(cursor.since(start))

    def _is_closer_quoted(self, thinking: Thinking, place: Place) -> Reading[bool]:
        """The cursor is just after it. If it is quoted in a fence, the cursor moves on to the next one."""
        cursor = self._cursor
        mark = self._quoting.last_character
        if mark in _QUOTATION_MARKS and (yield from cursor.peek(mark, spaced=False)):
            return True
        if place is not Place.FENCED:
            return False
        # The model may just have forgotten to close its fence. Only a later closer shows that it did not.
        start = cursor.position
        self.is_thinking = False
        self.is_thinking = bool((yield from cursor.until((thinking.closer,), discard, spaced=True)))
        if not self.is_thinking:
            cursor.rewind(start)
        return self.is_thinking

    def _may_be_call(self, syntax: CallSyntax, marker: str) -> Reading[bool]:
        if marker != syntax.opener or not syntax.first_tokens:
            return True
        return bool((yield from self._cursor.peek(*syntax.first_tokens)))

    def _end_unclosed_thought(self, syntax: CallSyntax, start: int) -> Reading[None]:
        """The model ended without closing its thought. Whole calls at the very end were meant."""
        cursor = self._cursor
        end = cursor.position
        cursor.rewind(start)
        calls_start = yield from self._read_text_and_calls(syntax, DryRun())
        cursor.rewind(start)
        thought_end = end if calls_start is None else calls_start
        self._parts.reasoning(cursor.take(thought_end - start))

    def _read_custom_input(self, name: str) -> Reading[None]:
        parts = self._parts
        if self.is_thinking:  # The response ended before its thought did.
            return
        parts.call(name)
        parts.arguments(f'{{{literal(CUSTOM_INPUT)}: "')
        yield from self._cursor.until((), lambda text: parts.arguments(escaped(text)))
        if not self._cursor.is_cut:
            parts.arguments('"}')

    def _read_leading_calls(self, syntax: CallSyntax) -> Reading[None]:
        cursor = self._cursor
        while True:
            start = cursor.position
            if syntax.opener and not (yield from cursor.accept(syntax.opener)):
                return
            if (yield from syntax.read(cursor, self._parts, self._layout.functions)) is Found.NOTHING:
                cursor.rewind(start)
                return
            yield from cursor.skip_space()
            self._restart_quoting()

    def _read_text_and_calls(self, syntax: CallSyntax, sink: PartSink) -> Reading[int | None]:
        """Returns the position of the whole calls that end the response, if there are such."""
        cursor = self._cursor
        calls_start = None
        while True:
            text_start = cursor.position
            marker = yield from cursor.until(syntax.openers, sink.text, spaced=True)
            start = cursor.position
            if start > text_start:
                calls_start = None
            if not marker:
                return calls_start
            yield from cursor.skip_space()
            found = yield from self._read_unless_quoted(syntax, marker, sink)
            if found is not Found.WHOLE:
                calls_start = None
            elif calls_start is None:
                calls_start = start
            if found is Found.NOTHING:
                sink.text(cursor.since(start))
            else:
                yield from cursor.skip_space()
                self._restart_quoting()

    def _read_unless_quoted(self, syntax: CallSyntax, marker: str, sink: PartSink) -> Reading[Found]:
        """The marker comes next. If it opens no call, the cursor ends up after what is only text."""
        cursor = self._cursor
        start = cursor.position
        place = self._place()
        if place is Place.PROSE:
            found = yield from self._read_call(syntax, marker, sink)
            if found is not Found.NOTHING:
                return found
        elif place not in _QUOTED:
            found = yield from self._read_call(syntax, marker, DryRun())
            if (yield from self._was_meant(syntax, place, found)):
                cursor.rewind(start)
                return (yield from self._read_call(syntax, marker, sink))
            if found is Found.WHOLE:
                # The example's own lines and backticks do not end the span that holds it.
                self._quoting.feed("example")
                self._quoting_position = cursor.position
                return Found.NOTHING
        if cursor.may_reread or cursor.position < start + len(marker):
            cursor.rewind(start)
            cursor.take(len(marker))
        return Found.NOTHING

    def _read_call(self, syntax: CallSyntax, marker: str, sink: PartSink) -> Reading[Found]:
        if marker != syntax.opener:
            return (yield from syntax.read_untagged(self._cursor, sink, self._layout.functions))
        self._cursor.take(len(marker))
        return (yield from syntax.read(self._cursor, sink, self._layout.functions))

    def _was_meant(self, syntax: CallSyntax, place: Place, found: Found) -> Reading[bool]:
        """Whether the call that was just read is no example, to judge by what follows it."""
        cursor = self._cursor
        if found is Found.NOTHING or place is Place.SPAN_START:
            return False
        if found is Found.UNCLOSED and place is Place.SPAN:
            return False
        if place is not Place.INDENTED and (yield from cursor.peek("\n", spaced=False)):
            # No word goes on with the sentence, and no backtick closes the span.
            return True
        return bool((yield from cursor.peek(*syntax.openers))) or (yield from cursor.is_at_end())

    def _place(self) -> Place:
        """What kind of place the cursor is at."""
        self._quoting.feed(self._cursor.since(self._quoting_position))
        self._quoting_position = self._cursor.position
        return self._quoting.place

    def _restart_quoting(self) -> None:
        """Backticks in a thought or in a call's arguments quote nothing that follows."""
        self._quoting = Quoting()
        self._quoting_position = self._cursor.position
