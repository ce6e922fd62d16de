"""What each family's way of writing tool calls must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from cluster.chat.conversation import Function
from cluster.chat.cursor import Cursor, Reading
from cluster.text.parts import Parts
from cluster.validation import Json


class CallSyntax(ABC):
    opener: str
    """What calls begin with. If empty, they are recognised only at the start of a reply."""
    preamble = ""
    """What may open a reply and means nothing."""
    markers: tuple[str, ...]
    signature: str
    """A pattern found where a template has written a call of `trial` with the argument `key`."""

    @abstractmethod
    def read(self, cursor: Cursor, parts: Parts, functions: Mapping[str, Function]) -> Reading[bool]:
        """Read what follows the opener. False if it is no call, in which case nothing was added."""

    @abstractmethod
    def rules(self, functions: Sequence[Function], many: bool) -> list[str]:
        """Lark in which `calls` is what follows the opener."""

    def check_strict(self, schema: Json) -> str | None:
        """What in this schema the syntax cannot enforce, if anything."""
        return None
