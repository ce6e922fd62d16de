"""Splits a response's text, as it streams, into reasoning, text and tool calls.

Models also write markers and calls as examples, so the parser checks the Markdown around
each one. docs/tools.md lists the cases. cursor.py explains the generators.
"""

from dataclasses import dataclass, field

from cluster.chat import harmony
from cluster.chat.call_format import CallStatus, Functions, NullSink, PartSink, ToolCallFormat
from cluster.chat.conversation import CUSTOM_TOOL_PARAMETER
from cluster.chat.cursor import Cursor, Reading, TextSink, discard
from cluster.chat.markdown import MarkdownContext, MarkdownTracker
from cluster.chat.reasoning import ReasoningFormat
from cluster.chat.schemas import escape, quote
from cluster.text.parts import PartCollector

# A call in one of these contexts is always an example.
_QUOTED_CONTEXTS = (MarkdownContext.CODE_FENCE, MarkdownContext.BLOCK_QUOTE)
_QUOTATION_MARKS = ("`", '"', "'")


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """Says what a response may contain. By default all of it is text."""

    reasoning: ReasoningFormat | None = None
    call_format: ToolCallFormat | None = None
    functions: Functions = field(default_factory=dict)
    is_json: bool = False
    """True if the text is JSON, so that a marker inside it is only part of a string."""
    max_calls: int | None = None
    continued_text: str = ""
    """The assistant's text at the end of the prompt, which the response continues."""
    forced_custom_tool: str | None = None
    """The name of a custom tool, if all that follows the reasoning is that tool's input."""
    has_channels: bool = False
    """True if the response is in Harmony, whether or not it may have reasoning or calls."""
    markers_are_tokens: bool = False
    """True if the model writes every real marker as a special token."""

    @property
    def markers(self) -> tuple[str, ...]:
        if self.has_channels:
            return harmony.HARMONY.markers
        markers: tuple[str, ...] = ()
        if self.reasoning:
            markers += self.reasoning.markers
        if self.call_format:
            markers += self.call_format.markers
        return markers


class ResponseParser:
    """Passes text to the collector unchanged, except for markers and the whitespace around them."""

    def __init__(self, config: ParserConfig, parts: PartCollector) -> None:
        self.is_reasoning = config.reasoning is not None and config.reasoning.is_open
        self._config = config
        self._parts = parts
        self._cursor = Cursor(config.markers_are_tokens)
        self._markdown = MarkdownTracker(config.continued_text)
        # The tracker has seen the text up to this position.
        self._markdown_position = 0
        self._reader = self._read_messages() if config.has_channels else self._read_response()
        next(self._reader)

    def push(self, text: str, is_special_token: bool = False) -> None:
        self._cursor.feed(text, is_special_token)
        next(self._reader, None)

    def finish(self, is_truncated: bool) -> None:
        """Parses the rest. `is_truncated` says that a token limit ended the response."""
        self._cursor.has_ended = True
        self._cursor.is_truncated = is_truncated
        next(self._reader, None)

    def _read_response(self) -> Reading[None]:
        cursor = self._cursor
        config = self._config
        if config.reasoning:
            has_start_marker = yield from cursor.accept_token(config.reasoning.start_marker)
            if has_start_marker or config.reasoning.is_open:
                yield from self._read_reasoning(config.reasoning)
                self._reset_markdown()
            if config.markers_are_tokens:
                yield from self._read_further_reasoning(config.reasoning)

        if config.forced_custom_tool is not None:
            yield from self._read_custom_tool_input(config.forced_custom_tool)
            return

        call_format = config.call_format
        if call_format:
            if call_format.ignored_prefix:
                yield from cursor.accept(call_format.ignored_prefix)
            may_start_with_unmarked_call = not call_format.start_marker and not config.continued_text
            if config.is_json or may_start_with_unmarked_call:
                yield from self._read_leading_calls(call_format)
            if not config.is_json:
                yield from self._read_text_and_calls(call_format, self._parts)
        yield from cursor.read_until((), self._parts.add_text)

    def _read_messages(self) -> Reading[None]:
        """Reads a response in Harmony, where the headers say what each part is."""
        cursor = self._cursor
        # Messages that go to the same sink become paragraphs.
        used_sinks: set[TextSink] = set()
        if self._config.continued_text:
            yield from self._read_message_body(harmony.Header(), used_sinks)
        while True:
            yield from cursor.accept(harmony.END)
            if (yield from cursor.is_at_end()):
                return
            start = cursor.position
            if self._config.call_format:
                status = yield from self._config.call_format.read(cursor, self._parts, self._config.functions)
                if status is not CallStatus.NOT_A_CALL:
                    continue
                cursor.rewind(start)
            header = yield from harmony.read_header(cursor)
            yield from self._read_message_body(header, used_sinks)

    def _read_message_body(self, header: harmony.Header, used_sinks: set[TextSink]) -> Reading[None]:
        custom_tool = self._config.forced_custom_tool
        if custom_tool is not None and header.channel == "final":
            yield from self._read_custom_tool_input(custom_tool)
            return
        self.is_reasoning = header.channel == "analysis"
        sink = self._parts.add_reasoning if self.is_reasoning else self._parts.add_text
        if (yield from harmony.has_body(self._cursor)):
            if sink in used_sinks:
                sink("\n\n")
            used_sinks.add(sink)
        yield from harmony.read_body(self._cursor, header, sink)
        self.is_reasoning = False

    def _read_reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        call_format = self._config.call_format
        self.is_reasoning = True
        if not self._config.continued_text:
            yield from cursor.skip_space()
        markers: tuple[str, ...] = (reasoning.end_marker,)
        if call_format:
            markers += call_format.start_markers_in_reasoning

        while True:
            marker = yield from cursor.read_until(markers, self._parts.add_reasoning, skip_space=True)
            if not marker:
                return
            start = cursor.position
            yield from cursor.skip_space()
            context = self._markdown_context()
            cursor.take(len(marker))

            if marker == reasoning.end_marker:
                is_quoted = yield from self._is_end_marker_quoted(reasoning, context)
                if not is_quoted:
                    self.is_reasoning = False
                    yield from cursor.skip_space()
                    return
            elif call_format and context not in _QUOTED_CONTEXTS:
                may_be_call = yield from self._may_be_call(call_format, marker)
                if may_be_call:
                    is_closed = yield from self._skip_to_end_marker(reasoning)
                    if not is_closed and not cursor.is_truncated:
                        yield from self._end_unclosed_reasoning(call_format, start)
                        return
            self._parts.add_reasoning(cursor.text_since(start))

    def _read_further_reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        """Before its answer, Gemma sometimes opens another thought, or closes one that is not open."""
        cursor = self._cursor
        while True:
            if (yield from cursor.accept_token(reasoning.start_marker)):
                yield from self._read_reasoning(reasoning)
                self._reset_markdown()
            elif not (yield from cursor.accept_token(reasoning.end_marker)):
                return

    def _skip_to_end_marker(self, reasoning: ReasoningFormat) -> Reading[bool]:
        """Returns False if the response ended without another end marker."""
        marker = yield from self._cursor.read_until((reasoning.end_marker,), discard, skip_space=True)
        return bool(marker)

    def _is_end_marker_quoted(self, reasoning: ReasoningFormat, context: MarkdownContext) -> Reading[bool]:
        """Returns whether the end marker that was just read is only being mentioned.

        If it is mentioned in a code fence, the cursor moves on to the next end marker.
        """
        cursor = self._cursor
        if cursor.follows_spelled_marker:
            return True
        # Gemma and Mistral write no newline around the marker, so two quotations may touch it.
        is_between_quotations = cursor.follows_special_token and self._markdown.ends_quotation
        previous_character = self._markdown.last_character
        if previous_character in _QUOTATION_MARKS and not is_between_quotations:
            closing_mark = yield from cursor.peek(previous_character, skip_space=False)
            if closing_mark:
                return True
        if context is not MarkdownContext.CODE_FENCE:
            return False

        # The model may have forgotten to close its fence. Only a later end marker shows
        # that it did not, and until then the tokens do not count as reasoning.
        start = cursor.position
        self.is_reasoning = False
        has_later_marker = yield from self._skip_to_end_marker(reasoning)
        if has_later_marker:
            self.is_reasoning = True
        else:
            cursor.rewind(start)
        return has_later_marker

    def _may_be_call(self, call_format: ToolCallFormat, marker: str) -> Reading[bool]:
        if marker != call_format.start_marker or not call_format.body_starts:
            return True
        body_start = yield from self._cursor.peek(*call_format.body_starts)
        return bool(body_start)

    def _end_unclosed_reasoning(self, call_format: ToolCallFormat, start: int) -> Reading[None]:
        """Ends reasoning that the model never closed, just before any calls that end the response."""
        cursor = self._cursor
        response_end = cursor.position
        cursor.rewind(start)
        calls_start = yield from self._read_text_and_calls(call_format, NullSink())
        cursor.rewind(start)
        reasoning_end = response_end if calls_start is None else calls_start
        self._parts.add_reasoning(cursor.take(reasoning_end - start))

    def _read_custom_tool_input(self, name: str) -> Reading[None]:
        """Turns the rest of the text into a call that has one string argument."""
        parts = self._parts
        if self.is_reasoning:
            # The response ended inside its reasoning.
            return
        parts.start_call(name)
        parts.add_arguments(f'{{{quote(CUSTOM_TOOL_PARAMETER)}: "')
        yield from self._cursor.read_until((), lambda text: parts.add_arguments(escape(text)))
        if not self._cursor.is_truncated:
            parts.add_arguments('"}')

    def _read_leading_calls(self, call_format: ToolCallFormat) -> Reading[None]:
        """Reads any calls that come before the first text."""
        cursor = self._cursor
        while True:
            start = cursor.position
            if call_format.start_marker:
                has_marker = yield from cursor.accept(call_format.start_marker)
                if not has_marker:
                    return
            status = yield from call_format.read(cursor, self._parts, self._config.functions)
            if status is CallStatus.NOT_A_CALL:
                cursor.rewind(start)
                return
            yield from cursor.skip_space()
            self._reset_markdown()

    def _read_text_and_calls(self, call_format: ToolCallFormat, sink: PartSink) -> Reading[int | None]:
        """Reads to the end. If the response ends with complete calls, returns where they start."""
        cursor = self._cursor
        calls_start = None
        while True:
            text_start = cursor.position
            marker = yield from cursor.read_until(call_format.start_markers, sink.add_text, skip_space=True)
            start = cursor.position
            if start > text_start:
                calls_start = None
            if not marker:
                return calls_start

            yield from cursor.skip_space()
            status = yield from self._read_call_unless_example(call_format, marker, sink)
            if status is not CallStatus.COMPLETE:
                calls_start = None
            elif calls_start is None:
                calls_start = start

            if status is CallStatus.NOT_A_CALL:
                sink.add_text(cursor.text_since(start))
            else:
                yield from cursor.skip_space()
                self._reset_markdown()

    def _read_call_unless_example(
        self, call_format: ToolCallFormat, marker: str, sink: PartSink
    ) -> Reading[CallStatus]:
        """Starts just before the marker. If there is no call, what was read is ordinary text."""
        cursor = self._cursor
        start = cursor.position
        context = self._markdown_context()
        if context is MarkdownContext.PROSE:
            status = yield from self._read_call(call_format, marker, sink)
            if status is not CallStatus.NOT_A_CALL:
                return status
        elif context not in _QUOTED_CONTEXTS:
            # The context is ambiguous, so what follows the call decides.
            status = yield from self._read_call(call_format, marker, NullSink())
            is_real = yield from self._is_real_call(call_format, context, status)
            if is_real:
                cursor.rewind(start)
                return (yield from self._read_call(call_format, marker, sink))
            if status is CallStatus.COMPLETE:
                # The tracker gets a placeholder, so that the example's own newlines and
                # backticks do not end the inline code around it.
                self._markdown.feed("example")
                self._markdown_position = cursor.position
                return CallStatus.NOT_A_CALL

        if cursor.may_reread or cursor.position < start + len(marker):
            cursor.rewind(start)
            cursor.take(len(marker))
        return CallStatus.NOT_A_CALL

    def _read_call(self, call_format: ToolCallFormat, marker: str, sink: PartSink) -> Reading[CallStatus]:
        functions = self._config.functions
        if marker != call_format.start_marker:
            return (yield from call_format.read_untagged(self._cursor, sink, functions))
        self._cursor.take(len(marker))
        return (yield from call_format.read(self._cursor, sink, functions))

    def _is_real_call(
        self, call_format: ToolCallFormat, context: MarkdownContext, status: CallStatus
    ) -> Reading[bool]:
        """Returns whether the call that was just read is real, and not an example."""
        cursor = self._cursor
        if status is CallStatus.NOT_A_CALL or context is MarkdownContext.INLINE_CODE_START:
            return False
        if status is CallStatus.UNCLOSED and context is MarkdownContext.INLINE_CODE:
            return False
        if context is not MarkdownContext.INDENTED_CODE:
            # A newline shows that no word continues the sentence and no backtick closes the code.
            newline = yield from cursor.peek("\n", skip_space=False)
            if newline:
                return True
        next_call_marker = yield from cursor.peek(*call_format.start_markers)
        if next_call_marker:
            return True
        return (yield from cursor.is_at_end())

    def _markdown_context(self) -> MarkdownContext:
        """Returns the context at the cursor."""
        self._markdown.feed(self._cursor.text_since(self._markdown_position))
        self._markdown_position = self._cursor.position
        return self._markdown.context

    def _reset_markdown(self) -> None:
        """Forgets earlier text, because backticks in reasoning or in arguments quote nothing after them."""
        self._markdown = MarkdownTracker()
        self._markdown_position = self._cursor.position
