"""Keeps a process on the CPUs next to its GPU. Memory that it then touches lands on that NUMA node too."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

PCI_DEVICES = Path("/sys/bus/pci/devices")


def cpus_near(address: str, devices: Path = PCI_DEVICES) -> set[int]:
    """Returns the CPUs next to a PCI device that this process may use, if the system says."""
    near: set[int] = set()
    try:
        for span in (devices / address / "local_cpulist").read_text().split(","):
            first, _, last = span.partition("-")
            near.update(range(int(first), int(last or first) + 1))
    except (OSError, ValueError):
        return set()
    return near & os.sched_getaffinity(0)


def stay_near(address: str, devices: Path = PCI_DEVICES) -> str | None:
    """Returns the CPUs chosen, as text, or None if there was no choice to make."""
    cpus = cpus_near(address, devices)
    if not cpus or cpus == os.sched_getaffinity(0):
        return None
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)
    return _format_cpu_list(cpus)


def _format_cpu_list(cpus: set[int]) -> str:
    """Returns text such as "0-3,8", as Linux writes it."""
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    spans = []
    for first, last in zip(firsts, lasts, strict=True):
        spans.append(f"{first}-{last}" if first < last else str(first))
    return ",".join(spans)
