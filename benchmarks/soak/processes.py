"""Measures what each of the server's processes uses, and how that grows with the requests served."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from statistics import median

import psutil

# Ray renames its worker processes after the actors in them.
_ROLE_BY_COMMAND_PART = {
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
class ProcessUsage:
    role: str
    rss_bytes: int
    num_threads: int
    num_open_files: int


@dataclass(frozen=True, slots=True)
class Snapshot:
    num_requests: int
    """How many requests had been sent when the snapshot was taken."""
    usages: dict[psutil.Process, ProcessUsage]


@dataclass(frozen=True, slots=True)
class Growth:
    """How one process changed over a series of snapshots."""

    first: ProcessUsage
    last: ProcessUsage
    bytes_per_request: float
    """The median slope of the RSS over all pairs of snapshots. A passing spike does not affect it."""


def take_snapshot(num_requests: int) -> Snapshot:
    return Snapshot(num_requests, usages=_measure_descendants())


def find_youngest_replica() -> psutil.Process:
    replicas = [process for process, usage in _measure_descendants().items() if usage.role == "replica"]
    return max(replicas, key=lambda process: process.create_time())


def measure_growth(snapshots: Sequence[Snapshot], earlier: Snapshot) -> list[Growth]:
    """Returns the growth of each process that is in all the snapshots.

    A process must also be in the `earlier` one, or it would still be warming up.
    """
    growths = []
    for process in earlier.usages:
        if not all(process in snapshot.usages for snapshot in snapshots):
            continue

        slopes = []
        for before, after in combinations(snapshots, 2):
            added_bytes = after.usages[process].rss_bytes - before.usages[process].rss_bytes
            slopes.append(added_bytes / (after.num_requests - before.num_requests))
        growth = Growth(
            first=snapshots[0].usages[process],
            last=snapshots[-1].usages[process],
            bytes_per_request=median(slopes),
        )
        growths.append(growth)
    return growths


def _measure_descendants() -> dict[psutil.Process, ProcessUsage]:
    usages = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            usages[process] = ProcessUsage(
                role=_find_role(process),
                rss_bytes=process.memory_info().rss,
                num_threads=process.num_threads(),
                num_open_files=process.num_fds(),
            )
    return usages


def _find_role(process: psutil.Process) -> str:
    # Only the first arguments count, because a raylet's later ones quote other processes' commands.
    command = " ".join(process.cmdline()[:3])
    for command_part, role in _ROLE_BY_COMMAND_PART.items():
        if command_part in command:
            return role
    return command.strip()
