"""How the signals that stop a server reach its main thread."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


class Terminated(KeyboardInterrupt):
    """SIGTERM, which asks for an orderly end where Ctrl-C asks for a quick one."""


def interrupt_on_stop_signals() -> None:
    """The first signal raises KeyboardInterrupt. Later ones are ignored, so that the clean-up finishes."""

    def interrupt(number: int, _: object) -> None:
        ignore_stop_signals()
        raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    for each in _STOP_SIGNALS:
        if each != signal.SIGHUP or not _UNDER_NOHUP:
            signal.signal(each, interrupt)


def ignore_stop_signals() -> None:
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Processes that the block starts keep it blocked for life, as do those that they start."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
