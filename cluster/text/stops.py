"""Stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopScanner:
    """Takes time in proportion to the text, however long a stop string keeps almost matching."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.match: str | None = None
        self._stops = sorted(stops)
        self._held = ""

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        searched = len(self._held)
        text = self._held + piece
        self._held = ""
        matches = []
        for stop in self._stops:
            # A new match ends within the new piece.
            start = text.find(stop, max(searched - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            # The match that ends first wins, so that the result does not depend on how the text was split.
            _, start, self.match = min(matches)
            return text[:start]
        safe = possible_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


def possible_start(text: str, sorted_strings: Sequence[str], start: int = 0) -> int:
    """Where the longest end of `text` that begins one of the strings starts, or else the text's length.

    A caller lets go of the text before that place, so no place is rejected twice.
    """
    max_length = max(map(len, sorted_strings), default=0)
    for place in range(max(len(text) - max_length, start), len(text)):
        ending = text[place:]
        index = bisect_left(sorted_strings, ending)
        if index < len(sorted_strings) and sorted_strings[index].startswith(ending):
            return place
    return len(text)
