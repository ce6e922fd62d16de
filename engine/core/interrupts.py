"""Defers Ctrl-C during updates that must not be left half done.

An engine in a notebook is used again after a KeyboardInterrupt, so its state must
stay consistent.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers a SIGINT that arrives inside the block only when the block has ended."""
    previous_handler = signal.getsignal(signal.SIGINT)
    # Only a Python handler raises KeyboardInterrupt, and only on the main thread.
    if current_thread() is not main_thread() or not callable(previous_handler):
        yield
        return

    was_interrupted = False

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        was_interrupted = True

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if was_interrupted:
            signal.raise_signal(signal.SIGINT)
