"""The events of a reply, from which every API writes its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from uuid import uuid4

from cluster.text.stops import StopScanner

Kind = Literal["reasoning", "text", "call"]


@dataclass(frozen=True, slots=True)
class Call:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of one block of a reply. A call's text is its arguments."""

    kind: Kind
    text: str
    begins: bool
    """Otherwise it continues the block before it."""
    call: Call | None = None

    def as_tool_call(self) -> dict[str, object]:
        """As a message holds it."""
        assert self.call is not None
        return {
            "id": self.call.id,
            "type": "function",
            "function": {"name": self.call.name, "arguments": self.text},
        }


class Parts:
    """Collects what a parser finds. Stop strings are sought in the text, not in reasoning or arguments."""

    def __init__(self, stops: Sequence[str], max_calls: int | None = None) -> None:
        self.calls = 0
        self.may_stop = True
        self._max_calls = max_calls
        self._has_too_many_calls = False
        self._scanner = StopScanner(stops)
        self._news: list[Part] = []
        self._last: Part | None = None

    @property
    def stop(self) -> str | None:
        """The stop string that ended the reply."""
        return self._scanner.match

    @property
    def has_ended(self) -> bool:
        """Whether a stop string, or the start of one call too many, has ended the reply."""
        return self.stop is not None or self._has_too_many_calls

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def text(self, text: str) -> None:
        if not self.has_ended:
            self._add("text", self._scanner.push(text) if self.may_stop else text)

    def call(self, name: str) -> None:
        self.flush()
        if self.calls == self._max_calls:
            self._has_too_many_calls = True
        if not self.has_ended:
            self._last = Part("call", "", True, Call(self.calls, f"call_{uuid4().hex[:24]}", name))
            self._news.append(self._last)
            self.calls += 1

    def arguments(self, text: str) -> None:
        if not self.has_ended:
            self._add("call", text)

    def flush(self) -> None:
        """Release text that was held because it might begin a stop string."""
        self._add("text", self._scanner.flush())

    def take(self) -> list[Part]:
        news, self._news = self._news, []
        return merged(news) if len(news) > 1 else news

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            last = self._last
            self._last = (
                Part(kind, text, False, last.call) if last and last.kind == kind else Part(kind, text, True)
            )
            self._news.append(self._last)


def merged(parts: Iterable[Part]) -> list[Part]:
    """One part for each block."""
    blocks: list[list[Part]] = []
    for part in parts:
        if part.begins or not blocks:
            blocks.append([])
        blocks[-1].append(part)
    return [replace(block[0], text="".join(part.text for part in block)) for block in blocks]
