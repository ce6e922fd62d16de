"""Checks what streaming needs of this machine: fast links, memory that can be pinned, and enough of it."""

import os
from collections.abc import Iterator

import psutil
import torch

from deployments.doctor.finding import Finding
from engine.core.errors import PlanError
from engine.core.sizes import GiB, format_size
from engine.device import probe
from engine.device.base import host_bytes
from engine.device.discovery import count_gpus, describe, find_device, open_device, pci_address, pcie_link
from engine.device.numa import stay_near
from engine.device.requirements import check_triton_can_build, why_gpus_are_unusable
from engine.planning.host_memory import usable_host_memory

_SLOW_LINK = 0.7
# What a 14B model takes beside a 16 GB card, and so the least that makes streaming worth having.
_USEFUL_BYTES = 18 * GiB


def check_host() -> Iterator[Finding]:
    gpus, cpus = count_gpus(), os.sched_getaffinity(0)
    if not gpus:
        evidence = [f"torch {torch.__version__} sees no CUDA device"]
        if problem := why_gpus_are_unusable():
            yield Finding("GPU", "unusable", evidence, problem)
        else:
            advice = "Headrace will run on the CPU. If there is a card, install its driver."
            yield Finding("GPU", "none", evidence, advice)
    for index in range(gpus):
        try:
            yield from _check_gpu(index)
        except (RuntimeError, PlanError) as error:
            yield Finding(f"GPU {index}", "unusable", [str(error).splitlines()[0]], "Stop what is using it.")
        finally:
            os.sched_setaffinity(0, cpus)
    yield judge_memory(*usable_host_memory(), psutil.virtual_memory().total, max(gpus, 1))


def judge_link(subject: str, link: dict[str, int] | None, measured: float, expected: float) -> Finding:
    evidence = [f"{measured / 1e9:.1f} GB/s measured, of an expected {expected / 1e9:.1f}"]
    if link is not None:
        slot = f"PCIe {link['generation']} x{link['lanes']}"
        best = f"PCIe {link['card_generation']} x{link['card_lanes']}"
        evidence.append(slot if slot == best else f"{slot}, where the card could use {best}")
        if slot != best:
            return Finding(
                subject, "narrow", evidence, "Move the card to a full slot on the CPU's own lanes."
            )
    if measured < _SLOW_LINK * expected:
        advice = "Look for another user of the link, a shared PCIe switch, or RAM on one channel."
        return Finding(subject, "slow", evidence, advice)
    return Finding(subject, "ok", evidence)


def judge_memory(usable_bytes: int, bound: str, total_bytes: int, replicas: int) -> Finding:
    evidence = [f"{bound} leaves {format_size(usable_bytes)}, of {format_size(total_bytes)} installed"]
    if replicas > 1:
        evidence.append(f"{format_size(usable_bytes / replicas)} for each of {replicas} GPUs")
    if usable_bytes / replicas >= _USEFUL_BYTES:
        return Finding("RAM", "ok", evidence)
    advice = "Each replica pins all that its card cannot hold. `headrace plan MODEL` says how much that is."
    return Finding("RAM", "low", evidence, advice)


def _check_gpu(index: int) -> Iterator[Finding]:
    where = find_device(f"cuda:{index}")
    hardware, near = describe(where), stay_near(pci_address(where))
    device = open_device(where, hardware)
    free = f"{format_size(hardware.vram_bytes or 0)} free"
    yield Finding(f"GPU {index}", "ok", [hardware.name, free, f"nearest CPUs: {near or 'all'}"])
    if hardware.fused:
        try:
            check_triton_can_build()
        except PlanError as error:
            yield Finding(f"GPU {index} kernels", "failed", ["Triton cannot compile them"], str(error))

    memory = host_bytes(GiB)
    if device.pin(memory):
        device.unpin(memory)
        yield Finding(f"GPU {index} pinning", "ok", [f"{format_size(memory.nbytes)} pinned"])
    else:
        advice = (
            "Weights will pass through a staging buffer, slowly. WSL and some virtual machines limit pinning."
        )
        yield Finding(f"GPU {index} pinning", "failed", [f"{format_size(memory.nbytes)} was refused"], advice)
    del memory
    measured = probe.link_bytes_per_s(device)
    yield judge_link(f"GPU {index} link", pcie_link(where), measured, hardware.link_bytes_per_s)
