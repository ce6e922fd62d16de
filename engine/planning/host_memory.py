"""Whether this machine, and the container that we run in, can hold a plan."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from engine.core.errors import PlanError
from engine.core.plan import Plan
from engine.core.sizes import MiB, format_size

# Beyond what is already in use: library pages, tokenizers and the loader's passing copies.
_PROCESS_BYTES = 512 * MiB
# A server's other processes, and its replica's Python before that loads a weight.
_CPU_SERVER_BYTES, _GPU_SERVER_BYTES = 768 * MiB, 1536 * MiB

# Mount point, limit file, usage file and the prefix of memory.stat's keys.
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")


def _cgroup_room_bytes(root: Path) -> Iterator[int]:
    """The room under each memory limit from our cgroup upwards. File cache gives way, so it is room."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            try:
                limit = (folder / limit_file).read_text().strip()
                used_bytes = int((folder / usage_file).read_text())
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except OSError:
                continue
            if limit != "max":
                cache_bytes = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                yield int(limit) - used_bytes + cache_bytes


def usable_host_memory(root: Path = Path("/")) -> tuple[int, str]:
    """Bytes of RAM that this process can still take, and what sets that bound."""
    bounds = [(psutil.virtual_memory().available, "this machine")]
    bounds += [(room, "the cgroup's memory limit") for room in _cgroup_room_bytes(root)]
    return min(bounds)


def check_host_memory(plan: Plan, usable_bytes: int, bound: str, *, with_server: bool = False) -> None:
    """`with_server` also counts the processes that a server has yet to start."""
    needed_bytes = plan.host_bytes + _PROCESS_BYTES
    if with_server:
        needed_bytes += _CPU_SERVER_BYTES if plan.hardware.is_cpu else _GPU_SERVER_BYTES
    advice = "Keep more weights on the GPU (raise --vram or any --resident-layers, or lower --kv-tokens)"
    if plan.hardware.is_cpu:
        needed_bytes += plan.memory.total_bytes
        advice = "On the CPU the device pool is RAM too: lower --kv-tokens or use a 16-bit --dtype"
    if needed_bytes > usable_bytes:
        raise PlanError(
            f"{plan.spec.name} needs {format_size(needed_bytes)} of host RAM, and {bound} leaves "
            f"{format_size(usable_bytes)}. {advice}, or make more RAM available."
        )
