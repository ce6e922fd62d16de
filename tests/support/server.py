"""`headrace serve` as a user starts it."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.http import wait_until

HEADRACE = str(Path(sys.executable).with_name("headrace"))


class Server:
    """Runs in `folder`, beside modules of the user's own that have the names of Headrace's packages."""

    def __init__(self, folder, *arguments, **variables):
        for name in ("engine", "cluster", "deployments"):
            (folder / f"{name}.py").write_text(f"raise SystemExit('imported the user\\'s {name}.py')")
        # Whatever keeps Ray private around this test is taken away, so that only the product does it.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._log = folder / "serve.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [HEADRACE, "serve", *map(str, arguments), "--port", "0"],
                cwd=folder,
                env=environment | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_url(self):
        wait_until(lambda: "Serving " in self.output or self.process.poll() is not None, timeout_s=300)
        found = re.search(r"Serving .* at (http://\S+)/v1", self.output)
        assert found, self.output
        return found[1]

    def processes(self):
        """All that are alive in the server's own session, which orphans stay in."""
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive
