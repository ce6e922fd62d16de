"""Describes how a model marks the reasoning at the start of its response."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    start_marker: str
    end_marker: str
    is_open: bool = False
    """True if the prompt has already written the start marker. Otherwise the model may write it."""
    is_allowed: bool = True
    """False if the prompt has closed the reasoning. Without a grammar, a model may reason anyway."""
    next_message: str = ""
    """In a format with channels, the text between the end marker and the next message's header."""
    answer_header: str = ""
    """In a format with channels, the header of the message that holds the answer."""

    @property
    def has_channels(self) -> bool:
        """Whether a response is several messages, as in harmony.py. Any of them may be reasoning."""
        return bool(self.answer_header)

    @property
    def markers(self) -> tuple[str, ...]:
        markers = (self.start_marker, self.end_marker, self.next_message, self.answer_header)
        return tuple(marker for marker in markers if marker)

    @property
    def closings(self) -> list[str]:
        """The texts that end reasoning early. Each but the first is for a model that has started again."""
        if not self.has_channels:
            return [f"\n{self.end_marker}"]
        closing = self.end_marker + self.next_message
        if not self.is_allowed:
            # The prompt already has the first closing.
            return [closing + self.answer_header]
        # The first leaves the model free to call a tool.
        return [closing, closing + self.answer_header]
