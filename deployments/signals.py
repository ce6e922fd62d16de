"""Turns the signals that stop a server into exceptions on its main thread."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `nohup` starts a process with SIGHUP ignored. This is read before any handler is set.
_IS_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which lets responses finish. Ctrl-C stops the server at once."""


def interrupt_on_stop_signals() -> None:
    """Makes the next stop signal raise KeyboardInterrupt, or `Terminated` for SIGTERM.

    Any signals after that one are ignored, so that they cannot interrupt the clean-up.
    """
    for signal_number in _STOP_SIGNALS:
        if signal_number == signal.SIGHUP and _IS_UNDER_NOHUP:
            continue
        signal.signal(signal_number, _raise_interrupt)


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    ignore_stop_signals()
    if signal_number == signal.SIGTERM:
        raise Terminated
    raise KeyboardInterrupt


def ignore_stop_signals() -> None:
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Blocks SIGTERM. Processes started meanwhile, and their children, keep it blocked for life."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
