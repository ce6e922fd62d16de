"""The event loop of the simulation, in which time jumps from one event to the next."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import NamedTuple


class _Event(NamedTuple):
    due_s: float
    sequence_number: int
    """Events that are due at the same time run in the order in which they were scheduled."""
    callback: Callable[[], object]


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[_Event] = []
        self._sequence_numbers = count()

    def call_later(self, delay_s: float, callback: Callable[[], object]) -> None:
        event = _Event(self.now_s + delay_s, next(self._sequence_numbers), callback)
        heapq.heappush(self._events, event)

    def run(self, until: Callable[[], bool]) -> None:
        """Runs events in order of time until the condition holds."""
        while not until():
            event = heapq.heappop(self._events)
            self.now_s = event.due_s
            event.callback()
