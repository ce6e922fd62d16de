"""A Ray cluster as an operator starts it, with `ray start`, in a network that has only loopback."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

from huggingface_hub.constants import HF_HOME

from tests.support.http import wait_until
from tests.support.programs import require_only_loopback
from tests.support.server import session_processes, signal_each

BIN = Path(sys.executable).parent
ADDRESS = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 with an address that it looks up


class Nodes:
    def __init__(self, folder, variables):
        self._folder, self.nodes = folder, []
        # Unless this file exists, Ray's dashboard asks cloud metadata services who hosts it.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.variables = variables | {
            "HOME": str(folder),
            "HF_HOME": HF_HOME,
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def start(self, *flags):
        """The first node is the head."""
        role = ["--address", ADDRESS] if self.nodes else ["--head", "--port", "6379"]
        role += ["--node-ip-address", f"127.0.0.{2 + len(self.nodes)}"]
        several = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"} if self.nodes else {}
        log = self._folder / f"node-{len(self.nodes)}.log"
        with log.open("w") as output:
            node = subprocess.Popen(
                [BIN / "ray", "start", *role, "--block", "--object-store-memory", str(2**27), *flags],
                env=os.environ | self.variables | several | {"PYTHONUNBUFFERED": "1"},
                cwd=self._folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, timeout_s=180)
        assert node.poll() is None, log.read_text()
        return node

    def serve_api(self, config=None):
        """Reads Serve's state from the dashboard or, as KubeRay does, puts a config there."""
        request = Request(
            "http://127.0.0.1:8265/api/serve/applications/",
            config and json.dumps(config).encode(),
            {
                "Authorization": f"Bearer {self.variables['RAY_AUTH_TOKEN']}",
                "Content-Type": "application/json",
            },
            method="PUT" if config else "GET",
        )
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return None if config else json.load(response)


def kill_node(node):
    while processes := session_processes(node.pid):
        signal_each(processes, signal.SIGKILL)
    node.wait()


@contextmanager
def ray_nodes(**variables):
    require_only_loopback()
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # short, for Ray's sockets
        nodes = Nodes(Path(folder), variables)
        try:
            yield nodes
        finally:
            for node in nodes.nodes:
                kill_node(node)
