"""What each family's way of writing tool calls must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Protocol

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.validation import Json

Functions = Mapping[str, Function]


class Found(Enum):
    NOTHING = auto()
    """The text is no call, and nothing went to the sink."""
    UNCLOSED = auto()
    """A call that was cut short, or whose end the model never marked."""
    WHOLE = auto()


class PartSink(Protocol):
    def text(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...


class DryRun:
    """A sink for reading ahead, to learn whether a call is there."""

    def text(self, text: str) -> None:
        pass

    def call(self, name: str) -> None:
        pass

    def arguments(self, text: str) -> None:
        pass


class CallSyntax(ABC):
    opener: str
    """What calls begin with. If empty, they are sought at the start of a response."""
    untagged_opener = ""
    """What else a call may begin with, as when the model forgets the opener."""
    preamble = ""
    """What may open a response and means nothing."""
    markers: tuple[str, ...]
    signature: str
    """A pattern found where a template has written a call of `trial` with the argument `key`."""
    first_tokens: tuple[str, ...] = ()
    """What follows the opener in a call, if the opener is also a word that a model uses in sentences."""

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.untagged_opener)))

    @property
    def openers_in_thought(self) -> tuple[str, ...]:
        """Reasoning is held back from one of these until its end shows whether a call was meant."""
        return (self.opener,) if self.opener else ()

    @abstractmethod
    def read(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        """Read what follows the opener."""

    def read_untagged(self, cursor: Cursor, sink: PartSink, functions: Functions) -> Reading[Found]:
        """Read from the start of `untagged_opener`. Only one of `functions` can be called in this way."""
        raise NotImplementedError

    @abstractmethod
    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        """Lark in which `calls` follows the opener, and the new line after it if there are `first_tokens`."""

    def check_strict(self, schema: Json) -> str | None:
        """What in this schema the syntax cannot enforce, if anything."""
        return None
