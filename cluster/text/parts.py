"""The parsed form of a response, from which every API writes its own events.

A response is a sequence of blocks, each of which is reasoning, text or one tool call.
A block is streamed as one or more parts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from uuid import uuid4

from cluster.text.stop_strings import StopStringMatcher

PartKind = Literal["reasoning", "text", "call"]

_CALL_ID_HEX_DIGITS = 24


@dataclass(frozen=True, slots=True)
class Call:
    """Identifies one tool call of a response."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of one block. The text of a tool call is its arguments, as JSON."""

    kind: PartKind
    text: str
    begins: bool
    """True if this part starts a block, and False if it continues the previous one."""
    call: Call | None = None

    def as_tool_call(self) -> dict[str, object]:
        """Returns the call as an entry of a Chat Completions message's `tool_calls`."""
        assert self.call is not None
        return {
            "id": self.call.id,
            "type": "function",
            "function": {"name": self.call.name, "arguments": self.text},
        }


class PartCollector:
    """Turns the parser's output into parts, and applies stop strings and the call limit.

    Stop strings match only in text, never in reasoning or in a call's arguments.
    """

    def __init__(self, stop_strings: Sequence[str], max_calls: int | None = None) -> None:
        self.calls = 0
        """The number of tool calls so far."""
        self.checks_stop_strings = True
        """The caller clears this while the response is shorter than `min_tokens`."""
        self._max_calls = max_calls
        self._has_too_many_calls = False
        self._stop_matcher = StopStringMatcher(stop_strings)
        self._new_parts: list[Part] = []
        self._last_part: Part | None = None

    @property
    def stop(self) -> str | None:
        """The stop string that ended the response, if one did."""
        return self._stop_matcher.match

    @property
    def has_ended(self) -> bool:
        """Whether a stop string, or a call beyond `max_calls`, has ended the response."""
        return self.stop is not None or self._has_too_many_calls

    def add_reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def add_text(self, text: str) -> None:
        if self.has_ended:
            return
        if self.checks_stop_strings:
            text = self._stop_matcher.push(text)
        self._add("text", text)

    def start_call(self, name: str) -> None:
        self.flush()
        if self.calls == self._max_calls:
            self._has_too_many_calls = True
        if self.has_ended:
            return

        call_id = f"call_{uuid4().hex[:_CALL_ID_HEX_DIGITS]}"
        call = Call(index=self.calls, id=call_id, name=name)
        self._append(Part("call", "", begins=True, call=call))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if not self.has_ended:
            self._add("call", text)

    def flush(self) -> None:
        """Releases text that was held back because it could start a stop string."""
        self._add("text", self._stop_matcher.flush())

    def take_new_parts(self) -> list[Part]:
        """Returns the parts that were added since the previous call."""
        parts = self._new_parts
        self._new_parts = []
        return merged(parts) if len(parts) > 1 else parts

    def _add(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        last = self._last_part
        if last is not None and last.kind == kind:
            self._append(Part(kind, text, begins=False, call=last.call))
        else:
            self._append(Part(kind, text, begins=True))

    def _append(self, part: Part) -> None:
        self._last_part = part
        self._new_parts.append(part)


def merged(parts: Iterable[Part]) -> list[Part]:
    """Joins the parts of each block into one part."""
    blocks: list[list[Part]] = []
    for part in parts:
        if part.begins or not blocks:
            blocks.append([])
        blocks[-1].append(part)

    merged_parts = []
    for block in blocks:
        text = "".join(part.text for part in block)
        merged_parts.append(replace(block[0], text=text))
    return merged_parts
