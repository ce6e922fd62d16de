"""The interface of a model family's tool call format: a parser and a grammar."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Protocol

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.validation import Json

Functions = Mapping[str, Function]


class CallStatus(Enum):
    NOT_A_CALL = auto()
    """The text is not a call, and nothing was sent to the sink."""
    UNCLOSED = auto()
    """The call was truncated, or the model never marked its end."""
    COMPLETE = auto()


class PartSink(Protocol):
    """Receives a parser's output."""

    def add_text(self, text: str) -> None: ...

    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


class NullSink:
    """Discards everything. A parser uses it to look ahead for a call."""

    def add_text(self, text: str) -> None:
        pass

    def start_call(self, name: str) -> None:
        pass

    def add_arguments(self, text: str) -> None:
        pass


class ToolCallFormat(ABC):
    start_marker: str
    """The text that starts a call. If it is empty, a call can only start the response."""
    untagged_start = ""
    """Other text that may start a call, for example if the model forgets the start marker."""
    ignored_prefix = ""
    """Text that is dropped if it starts the response."""
    markers: tuple[str, ...]
    """The format's strings that a tokenizer may have special tokens for."""
    end_of_turn_markers: tuple[str, ...] = ()
    """The special tokens that end a response, even if the checkpoint does not list them as EOS."""
    ignores_spelled_markers = False
    """True if a marker in ordinary tokens is a quotation, given a tokenizer that has tokens for them."""
    detection_pattern: str
    """A regex that matches how a template of this format renders the call `trial(key=...)`."""
    body_starts: tuple[str, ...] = ()
    """What follows the start marker in a real call. Set it if models also use the marker in prose."""

    @property
    def start_markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.start_marker, self.untagged_start) if marker)

    @property
    def start_markers_in_reasoning(self) -> tuple[str, ...]:
        """Reasoning after one of these is held back until it is clear whether a call was meant."""
        return (self.start_marker,) if self.start_marker else ()

    @abstractmethod
    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        """Parses a call. The cursor is just after the start marker."""

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[CallStatus]:
        """Parses a call to one of `functions`. The cursor is just before `untagged_start`."""
        raise NotImplementedError

    @abstractmethod
    def grammar_rules(self, functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
        """Returns Lark rules, of which `calls` matches what follows the first start marker.

        If the format has `body_starts`, the newline after that marker is not part of `calls`.
        """

    def find_unenforceable(self, schema: Json) -> str | None:
        """Returns why this format cannot enforce a strict schema, or None if it can."""
        return None
