"""Finds how many CPU cores a replica may keep busy, on the machine and in its container."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from engine.planning.cgroups import cgroup_folders

# More threads than this would find the RAM's bandwidth used up, and too few rows of an expert to share.
_MAX_EXPERT_THREADS = 32


def usable_cores() -> int:
    """Counts physical cores. A container is paused if it exceeds its quota, so one of those stays spare."""
    bounds = [psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0))]
    bounds += [max(int(quota) - 1, 1) for quota in cgroup_cpu_quotas(Path("/"))]
    return min(bounds)


def expert_threads(num_cores: int, replicas: int) -> int:
    """Returns the threads that each replica gives to experts. Its engine's own thread needs a core too."""
    return min(max(num_cores // max(replicas, 1) - 1, 0), _MAX_EXPERT_THREADS)


def cgroup_cpu_quotas(root: Path) -> Iterator[float]:
    """Yields each limit on this process's CPU time, in cores."""
    for folder, version in cgroup_folders(root, "cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        try:
            quota_us, period_us = " ".join((folder / name).read_text() for name in names).split()
        except OSError:
            continue
        if quota_us not in ("max", "-1"):
            yield int(quota_us) / int(period_us)
