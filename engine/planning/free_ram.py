"""Finds how much RAM this process can still take, on the machine and in its container."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from engine.planning.cgroups import cgroup_folders


@dataclass(frozen=True, slots=True)
class _CgroupFiles:
    limit_file: str
    usage_file: str
    stat_prefix: str
    """What the keys of memory.stat start with."""


_CGROUP_V1 = _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", "")


def usable_host_memory() -> tuple[int, str]:
    """Returns the bytes of RAM that this process can still take, and what limits them."""
    bounds = [(psutil.virtual_memory().available, "this machine")]
    bounds += [(nbytes, "the cgroup's memory limit") for nbytes in cgroup_free_bytes(Path("/"))]
    return min(bounds)


def cgroup_free_bytes(root: Path) -> Iterator[int]:
    """Yields what is free under each memory limit, from this process's cgroup upwards."""
    for folder, version in cgroup_folders(root, "memory"):
        nbytes = _free_bytes_in(folder, _CGROUP_V1 if version == 1 else _CGROUP_V2)
        if nbytes is not None:
            yield nbytes


def _free_bytes_in(folder: Path, files: _CgroupFiles) -> int | None:
    """Returns None if this cgroup has no limit. The page cache can be dropped, so it counts as free."""
    try:
        limit = (folder / files.limit_file).read_text().strip()
        used_bytes = int((folder / files.usage_file).read_text())
        stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        return None
    if limit == "max":
        return None
    cache_bytes = sum(int(stat.get(files.stat_prefix + key, 0)) for key in ("active_file", "inactive_file"))
    return int(limit) - used_bytes + cache_bytes
