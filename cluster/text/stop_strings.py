"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStringMatcher:
    """Takes time linear in the text, even if a long stop string keeps almost matching."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.match: str | None = None
        """The stop string that was found, if any."""
        self._stop_strings = sorted(stop_strings)
        # The end of the text so far, if it could be the start of a stop string.
        self._held_text = ""

    def push(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if not self._stop_strings:
            return piece
        num_searched = len(self._held_text)
        text = self._held_text + piece
        self._held_text = ""

        matches = []
        for stop_string in self._stop_strings:
            # A new match must end within the new piece.
            earliest_start = max(num_searched - len(stop_string) + 1, 0)
            start = text.find(stop_string, earliest_start)
            if start >= 0:
                end = start + len(stop_string)
                matches.append((end, start, stop_string))
        if matches:
            # The match that ends first wins, so that the result does not depend on how
            # the text was split into pieces.
            _, start, self.match = min(matches)
            return text[:start]

        held_start = find_partial_match(text, self._stop_strings)
        self._held_text = text[held_start:]
        return text[:held_start]

    def flush(self) -> str:
        """Returns the text that was held back, and stops holding it."""
        text = self._held_text
        self._held_text = ""
        return text


def find_partial_match(text: str, sorted_strings: Sequence[str], start: int = 0) -> int:
    """Returns where the longest suffix of `text[start:]` that starts a string begins.

    Returns the length of the text if no suffix starts one of the strings. Callers drop
    the text before the result, so no position is tested and rejected twice.
    """
    max_length = max(map(len, sorted_strings), default=0)
    earliest_start = max(len(text) - max_length, start)
    for position in range(earliest_start, len(text)):
        suffix = text[position:]
        index = bisect_left(sorted_strings, suffix)
        if index < len(sorted_strings) and sorted_strings[index].startswith(suffix):
            return position
    return len(text)
