"""Other programs that tests run, and the reasons to skip where they cannot."""

import ctypes
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

_CLONE_NEWNET = 0x40000000


def skip(reason):
    """CI installs everything, so there a skip would hide a failure."""
    (pytest.fail if os.environ.get("HEADRACE_TEST_EVERYTHING") else pytest.skip)(reason)


def require(*programs):
    if missing := [name for name in programs if shutil.which(name) is None]:
        skip(f"needs {', '.join(missing)} on the PATH; .ci/run installs them")


def has_only_loopback():
    families = (socket.AF_INET, socket.AF_INET6)
    addresses = [each for name, own in psutil.net_if_addrs().items() if name != "lo" for each in own]
    return not any(address.family in families for address in addresses)


def require_only_loopback():
    if not has_only_loopback():
        skip("`ray start` listens on every interface, so this needs a network namespace; .ci/run makes one")


def isolate_worker_network():
    """Within a network namespace, gives this worker one of its own, since Ray has some fixed ports."""
    if has_only_loopback() and shutil.which("ip") and ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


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
