"""Harmony, the format of gpt-oss. A response is several messages, each with a header.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a preamble<|end|>
    <|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}<|call|>

An answer is a message in the channel `final`, which ends with <|return|>. The prompt
writes the first <|start|>assistant.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.chat.call_format import CallStatus, Functions, PartSink, ToolCallFormat
from cluster.chat.conversation import Function, ReasoningEffort
from cluster.chat.cursor import Cursor, Reading, TextSink, discard
from cluster.chat.reasoning import ReasoningFormat
from cluster.chat.schemas import json_rule, quote

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"

HARMONY_REASONING = ReasoningFormat(
    start_marker=f"{CHANNEL}analysis{MESSAGE}",
    end_marker=END,
    next_message=f"{START}assistant",
    answer_header=f"{CHANNEL}final{MESSAGE}",
)
# The template copies any effort into the prompt, but the model knows only these.
HARMONY_EFFORTS: tuple[ReasoningEffort, ...] = ("low", "medium", "high")

_RECIPIENT = re.compile(r"to=([^\s<]+)")
_NOT_TOOLS = ("assistant", "user", "all")
_CHANNEL_NAME = re.compile(r"analysis|commentary|final")
_HEADER_WORDS = re.compile(
    r"(?:\s+|<\|(?:start|channel|constrain)\|>|to=[^\s<{]+|(?:assistant|analysis|commentary|final|json)\b)*"
)


@dataclass(frozen=True, slots=True)
class Header:
    channel: str = "final"
    recipient: str = ""


class HarmonyFormat(ToolCallFormat):
    """A call is a message that has a recipient. The model also writes those in `analysis`."""

    start_marker = ""
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    end_of_turn_markers = ("<|call|>", "<|return|>")
    ignores_spelled_markers = True
    detection_pattern = r"to=functions\.trial[^{]*<\|message\|>"

    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        """The cursor is at the start of a message."""
        header = yield from read_header(cursor)
        name = header.recipient.removeprefix("functions.")
        if not name or header.recipient in _NOT_TOOLS:
            return CallStatus.NOT_A_CALL
        sink.start_call(name)

        if (yield from cursor.peek("{")):
            is_closed = yield from cursor.stream_json_value(sink.add_arguments)
            yield from read_body(cursor, header, discard)
            return CallStatus.COMPLETE if is_closed else CallStatus.UNCLOSED
        if (yield from has_body(cursor)):
            # The model's built-in tools take plain text. The client can answer that it has none of them.
            yield from read_body(cursor, header, sink.add_arguments)
        elif (yield from cursor.is_truncated_here()):
            return CallStatus.UNCLOSED
        else:
            sink.add_arguments("{}")
        return CallStatus.COMPLETE

    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        """Allows one call, because a call ends the turn."""
        commentary = quote(f"{CHANNEL}commentary")
        rules = [
            "calls: " + " | ".join(f"HEADER{index} arguments{index}" for index in range(len(functions))),
            f'HEADER_END: (" json" | " "? {quote(f"{CONSTRAIN}json")})? {quote(MESSAGE)}',
        ]
        for index, function in enumerate(functions):
            recipient = quote(f" to=functions.{function.name}")
            rules.append(f"HEADER{index}: ({recipient} {commentary} | {commentary} {recipient}) HEADER_END")
            rules.append(f"arguments{index}: {json_rule(function.parameters)}")
        return rules

    def call_or_prose_rules(self, functions: Sequence[Function]) -> list[str]:
        """Returns rules for an `answer` that is a call or a final message, after any preamble."""
        return [
            f"answer: (preamble {quote(HARMONY_REASONING.next_message)})? (calls | FINAL)",
            f"preamble[lazy]: {quote(f'{CHANNEL}commentary{MESSAGE}')} ANY {quote(END)}",
            f"FINAL: {quote(HARMONY_REASONING.answer_header)} ANY",
            *self.grammar_rules(functions, allows_many_calls=False),
        ]


HARMONY = HarmonyFormat()


def read_header(cursor: Cursor) -> Reading[Header]:
    """Reads a message's header. Text that has none is an answer."""
    if not (yield from cursor.peek(START, CHANNEL, CONSTRAIN, MESSAGE, "to=")):
        return Header()
    start = cursor.position
    text, marker = yield from cursor.read_through(MESSAGE, END)
    if marker != MESSAGE:
        if (not marker and cursor.is_truncated) or not cursor.may_reread:
            return Header(channel="commentary")
        # The model left out <|message|>, so the body starts at the first word that no header has.
        words = _HEADER_WORDS.match(text)
        assert words is not None
        text = words[0]
        cursor.rewind(start + len(text))

    recipient = _RECIPIENT.search(text)
    channels = _CHANNEL_NAME.findall(_RECIPIENT.sub("", text))
    return Header(
        channel=channels[-1] if channels else "commentary",
        recipient=recipient[1] if recipient else "",
    )


def has_body(cursor: Cursor) -> Reading[bool]:
    """Returns whether the message whose header was just read has more than whitespace."""
    if (yield from cursor.peek(END)):
        return False
    return not (yield from cursor.is_at_end())


def read_body(cursor: Cursor, header: Header, sink: TextSink) -> Reading[None]:
    """Streams the rest of a message to the sink, and stops before the marker that ends it."""
    markers: tuple[str, ...]
    if cursor.markers_are_tokens:
        # The model sometimes starts a message without ending the previous one.
        markers = (END, START, CHANNEL)
    elif header.channel == "final":
        markers = ()
    else:
        markers = (END,)
    yield from cursor.read_until_token(markers, sink)
