"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self.match: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text, self._held = self._held + piece, ""
        # The match that ends first wins, so that the result does not depend on how the text was split.
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, start, self.match = min(matches)
            return text[:start]
        safe = min((possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
