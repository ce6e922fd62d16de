"""How the signals that stop a server reach its main thread."""

import signal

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
