"""Finds the control groups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """Yields the folder and the version of each cgroup, from this process's own upwards."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version = 1 if controllers else 2
        mount_point = root / "sys/fs/cgroup"
        if version == 1:
            mount_point /= controller
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            yield mount_point / each, version
