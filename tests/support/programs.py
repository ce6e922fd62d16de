"""Other programs that tests run, and the reasons to skip where they cannot."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest


def skip(reason):
    """CI installs everything, so there a skip would hide a failure."""
    (pytest.fail if os.environ.get("HEADRACE_TEST_EVERYTHING") else pytest.skip)(reason)


def require(*programs):
    if missing := [name for name in programs if shutil.which(name) is None]:
        skip(f"needs {', '.join(missing)} on the PATH; .ci/run installs them")


def require_only_loopback():
    families = (socket.AF_INET, socket.AF_INET6)
    if any(
        each.family in families for name, own in psutil.net_if_addrs().items() if name != "lo" for each in own
    ):
        skip("`ray start` listens on every interface, so this needs a network namespace; .ci/run makes one")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running(log, *command, **options):
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
