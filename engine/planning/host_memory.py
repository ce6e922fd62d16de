"""Whether this machine, and the container that we run in, can hold a plan."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from pathlib import Path

import psutil

from engine.core.errors import PlanError
from engine.core.plan import Level, Plan
from engine.core.quantisation import GROUP_COLUMNS, Quantisation, scheme_for
from engine.core.settings import EngineSettings
from engine.core.sizes import GiB, MiB, format_size
from engine.planning.manifests import spill_to_disk

# Beyond what is already in use: library pages, tokenizers and the loader's passing copies.
_PROCESS_BYTES = 512 * MiB
# A server's Ray processes and ingress, and each replica's Python before that loads a weight.
_SERVER_BYTES = 512 * MiB
_CPU_REPLICA_BYTES, _GPU_REPLICA_BYTES = 256 * MiB, 1024 * MiB
# Pinned memory cannot be paged out. So levels stop at one share of the free RAM, and the KV tier at another.
_LEVELS_SHARE, _HOST_KV_SHARE = 0.9, 0.8
_MAX_HOST_KV_BYTES, _MAX_HOST_KV_POOLS = 16 * GiB, 4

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


def host_share_bytes(usable_bytes: int, on_cpu: bool, replicas: int = 0) -> int:
    """What each of a server's replicas may plan with or, with none, an engine in this process."""
    return (usable_bytes - _process_bytes(on_cpu, replicas)) // max(replicas, 1)


def host_need_bytes(plan: Plan, replicas: int = 0) -> int:
    """The RAM for a server with so many replicas or, with none, for an engine in this process."""
    on_cpu = plan.hardware.is_cpu
    engine_bytes = plan.host_bytes + on_cpu * plan.base_level.memory.total_bytes
    return max(replicas, 1) * engine_bytes + _process_bytes(on_cpu, replicas)


def _process_bytes(on_cpu: bool, replicas: int) -> int:
    if not replicas:
        return _PROCESS_BYTES
    return _SERVER_BYTES + replicas * (
        _PROCESS_BYTES + (_CPU_REPLICA_BYTES if on_cpu else _GPU_REPLICA_BYTES)
    )


def pinnable_bytes(plan: Level, share: float = _LEVELS_SHARE) -> float:
    """As far as what a plan could do without may take its pinned memory."""
    hardware, limit_bytes = plan.hardware, plan.hardware.pin_limit_bytes or inf
    if hardware.host_bytes is None:
        return limit_bytes
    return min(share * (hardware.host_bytes - hardware.is_cpu * plan.memory.total_bytes), limit_bytes)


def excess_bytes(plan: Plan, settings: EngineSettings) -> int:
    """How much less the weights must pin, for --host-ram or for the machine. The plan has no host KV yet."""
    needed_bytes, limit_bytes = plan.host_bytes + (settings.host_kv or 0), settings.host_ram
    if limit_bytes is None and plan.host_bytes > pinnable_bytes(plan.base_level, share=1):
        # Whole steps, so that the file on disk still serves when the next start finds a little less free.
        limit_bytes = int(pinnable_bytes(plan.base_level))
        limit_bytes -= limit_bytes % GiB if limit_bytes > 8 * GiB else 0
    return 0 if limit_bytes is None else max(needed_bytes - limit_bytes, 0)


def within_host_memory(plan: Plan, settings: EngineSettings) -> Plan:
    """Streams the excess from disk. If that fails for the machine's RAM, `check_host_memory` says so."""
    if not (nbytes := excess_bytes(plan, settings)):
        return plan
    spilt = plan
    if settings.disk_cache != "off" and len(plan.levels) == 1:
        spilt = spill_to_disk(plan, nbytes, settings.disk_cache)
    if spilt.host_bytes <= plan.host_bytes - nbytes:
        return spilt
    if settings.host_ram is None:
        return plan
    min_bytes = min(plan.host_bytes, spilt.host_bytes) + (settings.host_kv or 0)
    ways = ["Raise --host-ram", *["lower --host-kv"] * bool(settings.host_kv)]
    if settings.disk_cache == "off" and plan.streamed_bytes:
        ways += ["lower --kv-tokens", "leave out --disk-cache off"]
    raise PlanError(
        f"{plan.spec.name} must pin {format_size(min_bytes)} of host RAM, and --host-ram is "
        f"{format_size(settings.host_ram)}. {_expert_advice(plan) or ', or '.join(ways)}."
    )


def _expert_advice(plan: Plan) -> str | None:
    experts, spec = plan.base_level.experts, plan.spec
    if experts is None or experts.resident or spec.quantisation == "int4" or spec.quant_config:
        return None
    sizes, kinds = [], list[Quantisation](("int8", "int4"))
    for kind in kinds[bool(spec.quantisation) :]:
        schemes = [scheme_for(kind, GROUP_COLUMNS[kind], tile.columns) for tile in experts.tiles]
        if all(schemes):
            nbytes = sum(t.with_format(s).nbytes for t, s in zip(experts.tiles, schemes, strict=True) if s)
            sizes.append(f"{format_size(experts.count * nbytes)} with --quantization {kind}")
    if not sizes:
        return None
    return (
        f"Its experts take {format_size(experts.host_bytes)}, and are needed too soon to come from disk. "
        f"Quantise them, which is lossy ({', '.join(sizes)})"
    )


def host_kv_blocks(plan: Plan, wanted_bytes: int | None) -> int:
    """By default the KV tier takes what the weights leave. For a card that is not here, that is unknown."""
    if wanted_bytes is not None:
        if 0 < wanted_bytes < plan.block_bytes:
            raise PlanError(
                f"--host-kv is {format_size(wanted_bytes)}, but one block takes "
                f"{format_size(plan.block_bytes)}. Raise it, or turn it off with 0."
            )
        return wanted_bytes // plan.block_bytes
    if plan.hardware.host_bytes is None:
        return 0
    max_bytes = min(_MAX_HOST_KV_BYTES, _MAX_HOST_KV_POOLS * plan.top_level.memory.kv_bytes)
    return int(
        max(min(pinnable_bytes(plan.base_level, _HOST_KV_SHARE) - plan.host_bytes, max_bytes), 0)
        // plan.block_bytes
    )


def check_host_memory(plan: Plan, usable_bytes: int, bound: str, *, replicas: int = 0) -> None:
    needed_bytes = host_need_bytes(plan, replicas)
    advice = "Keep more weights on the GPU (raise --vram or any --resident-layers, or lower --kv-tokens)"
    if plan.hardware.is_cpu:
        advice = "On the CPU the device pool is RAM too: lower --kv-tokens or use a 16-bit --dtype"
    advice = _expert_advice(plan) or advice
    if needed_bytes - max(replicas, 1) * plan.num_host_blocks * plan.block_bytes <= usable_bytes:
        advice = "Lower --host-kv"
    each = f" for --replicas {replicas}" if replicas > 1 else ""
    if needed_bytes > usable_bytes:
        raise PlanError(
            f"{plan.spec.name} needs {format_size(needed_bytes)} of host RAM{each}, and {bound} leaves "
            f"{format_size(usable_bytes)}. {advice}, or make more RAM available."
        )
