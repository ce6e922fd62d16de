"""Keeps a process on the CPUs next to its GPU. Memory that it then touches lands on that NUMA node too."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

PCI_DEVICES = Path("/sys/bus/pci/devices")


def cpus_near(address: str, devices: Path = PCI_DEVICES) -> set[int]:
    """Those that this process may use. Empty if the system does not say."""
    try:
        spans = [each.split("-") for each in (devices / address / "local_cpulist").read_text().split(",")]
        near = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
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
    starts, ends = (sorted(cpu for cpu in cpus if cpu + step not in cpus) for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
