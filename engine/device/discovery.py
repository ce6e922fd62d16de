"""Finds the device that a setting names, and describes it to the planner."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import pynvml
import torch

from engine.core.errors import PlanError
from engine.core.hardware import Hardware
from engine.device.base import Device
from engine.device.cpu import CpuDevice
from engine.device.cuda import CudaDevice
from engine.device.requirements import why_gpus_are_unusable
from engine.planning.presets import CPU, pcie_bytes_per_s

# Dense 16-bit operations a clock on one multiprocessor. GeForce halves them when accumulating in 32 bits.
_FLOPS_PER_CLOCK = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}
_WORKSTATION_FLOPS_PER_CLOCK, _GEFORCE_FLOPS_PER_CLOCK = 1024, 512
# Replicas that share a card plan at the same time, so none sees what the others will take.
_SHAREABLE = 0.98


def count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def find_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    count = count_gpus()
    if count == 0 and (problem := why_gpus_are_unusable()):
        raise PlanError(f"--device is {name}. {problem} To run on the CPU instead, give --device cpu.")
    if count == 0 and name == "auto":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise PlanError(f"--device is {name}, but torch {torch.__version__} sees {count} CUDA devices.")
    return torch.device("cuda", index)


def gpus_named(name: str) -> int:
    """How many GPUs a server with this device uses."""
    return 0 if find_device(name).type == "cpu" else 1 if ":" in name else count_gpus()


def open_device(where: torch.device, hardware: Hardware) -> Device:
    return CpuDevice() if where.type == "cpu" else CudaDevice(where, hardware.fused)


def describe(where: torch.device, share: float = 1) -> Hardware:
    """Asks NVML where it can, since a CUDA context in a process that only plans would waste VRAM."""
    if where.type == "cpu":
        return CPU
    card = torch.cuda.get_device_properties(where)
    free_bytes, link_bytes_per_s = None, pcie_bytes_per_s(4, 16)
    try:
        with _nvml_handle(where) as handle:
            link_bytes_per_s = pcie_bytes_per_s(
                pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
                pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
            )
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            if memory.total < 1.1 * card.total_memory:  # else CUDA has a MIG slice, and this is its card
                free_bytes = memory.free
    except pynvml.NVMLError:
        pass  # NVML does not answer for MIG slices, nor in every container
    per_clock = _GEFORCE_FLOPS_PER_CLOCK if "GeForce" in card.name else _WORKSTATION_FLOPS_PER_CLOCK
    per_clock = _FLOPS_PER_CLOCK.get((card.major, card.minor), per_clock)
    free_bytes = torch.cuda.mem_get_info(where)[0] if free_bytes is None else free_bytes
    if share < 1:
        free_bytes = min(free_bytes, int(share * _SHAREABLE * card.total_memory))
    return Hardware(
        name=card.name if share == 1 else f"{share:g} of {card.name}",
        vram_bytes=free_bytes,
        link_bytes_per_s=link_bytes_per_s,
        vram_bytes_per_s=2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8,
        flops=per_clock * card.multi_processor_count * card.clock_rate * 1e3,
        clocks_per_s=card.multi_processor_count * card.clock_rate * 1e3,
        fused=card.major >= 8 and find_spec("triton") is not None,
    )


def pci_address(where: torch.device) -> str:
    card: Any = torch.cuda.get_device_properties(where)
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"


def pcie_link(where: torch.device) -> dict[str, int] | None:
    """The generation and lanes that the slot allows, and those that the card could use."""
    try:
        with _nvml_handle(where) as handle:
            return {
                "generation": pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle),
                "card_generation": pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration(handle),
                "lanes": pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
                "card_lanes": pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
            }
    except pynvml.NVMLError:
        return None


def used_vram_bytes(where: torch.device) -> int | None:
    """What all processes hold on the card, contexts included, as NVML reports it. None if it will not say."""
    if where.type == "cpu":
        return None
    try:
        with _nvml_handle(where) as handle:
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used)
    except pynvml.NVMLError:
        return None


@contextmanager
def _nvml_handle(where: torch.device) -> Iterator[Any]:
    pynvml.nvmlInit()
    try:
        yield pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(where).uuid}")
    finally:
        pynvml.nvmlShutdown()
