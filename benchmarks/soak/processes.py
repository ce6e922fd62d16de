"""The server's processes: what each one uses, and how that grows with the requests served."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from statistics import median

import psutil

# By a word of the command line. Ray renames its workers after the actors in them.
_ROLES = {
    "headrace:engine": "replica",
    "headrace:ingress": "ingress",
    "ProxyActor": "proxy",
    "ServeController": "controller",
    "checker_process": "grammar checker",
    "gcs_server": "gcs",
    "/raylet": "raylet",
    "log_monitor": "log monitor",
    "monitor.py": "autoscaler",
    "DashboardAgent": "dashboard agent",
    "RuntimeEnvAgent": "runtime agent",
    "-m headrace": "command",
}


@dataclass(frozen=True, slots=True)
class Footprint:
    role: str
    rss_bytes: int
    threads: int
    descriptors: int


@dataclass(frozen=True, slots=True)
class Census:
    requests: int
    """Sent before it was taken."""
    footprints: dict[psutil.Process, Footprint]


@dataclass(frozen=True, slots=True)
class Growth:
    first: Footprint
    last: Footprint
    bytes_per_request: float
    """The median slope between any two readings, which a buffer that comes and goes does not move."""


def take_census(requests: int) -> Census:
    """Of this process's descendants."""
    footprints = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            usage = process.memory_info().rss, process.num_threads(), process.num_fds()
            footprints[process] = Footprint(_role(process), *usage)
    return Census(requests, footprints)


def youngest_replica() -> psutil.Process:
    replicas = [process for process, each in take_census(0).footprints.items() if each.role == "replica"]
    return max(replicas, key=lambda process: process.create_time())


def growths(censuses: Sequence[Census], earlier: Census) -> list[Growth]:
    """Of the processes in all of them and in the earlier one: a newer process is still warming up."""
    found = []
    for process in earlier.footprints:
        series = [census.footprints[process] for census in censuses if process in census.footprints]
        if len(series) == len(censuses):
            points = [(census.requests, census.footprints[process].rss_bytes) for census in censuses]
            slopes = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in combinations(points, 2))
            found.append(Growth(series[0], series[-1], median(slopes)))
    return found


def _role(process: psutil.Process) -> str:
    words = process.cmdline()
    # A raylet's later arguments quote the commands of other processes.
    command = " ".join(words[:3])
    return next((role for word, role in _ROLES.items() if word in command), command.strip())
