"""What the planner knows about a device and its host."""

from dataclasses import dataclass

ASSUMED_CORES = 8
"""The cores of a machine that is not here."""


@dataclass(frozen=True, slots=True)
class Hardware:
    name: str
    vram_bytes: int | None
    """Free device memory. None on the CPU, where RAM stands in for as much as the plan needs."""
    link_bytes_per_s: float
    """The speed of pinned copies over PCIe, from host to device."""
    vram_bytes_per_s: float
    flops: float
    """Peak FLOP/s of dense 16-bit matmuls with 32-bit accumulation."""
    clocks_per_s: float
    """The clock rate times the number of multiprocessors. It limits how fast planes are unpacked."""
    kernel_efficiency: float = 0.8
    """The share of rated VRAM bandwidth that a whole decode step reaches; see docs/performance.md."""
    overlap: bool = True
    """Whether copies run while the device computes."""
    fused: bool = True
    """Whether the Triton kernels and CUDA graphs run here. Otherwise the reference ops do."""
    compute_capability: int | None = None
    """As in 89 for 8.9. This and the next choose the kernels' variants, and a preset has neither."""
    multiprocessors: int | None = None
    host_bytes: int | None = None
    """The free RAM that this engine may plan with. None for a preset, whose machine is unknown."""
    num_host_replicas: int = 1
    """The replicas that each have that much. They share the page cache of the files that they map."""
    pin_limit_bytes: int | None = None
    """What --host-ram allows."""
    disk_bytes_per_s: float = 3e9
    """This is not measured. It is the speed of an NVMe drive on PCIe 3."""
    cpu_threads: int = ASSUMED_CORES - 1
    """The threads that may compute missed experts."""
    num_cores: int | None = None
    """This engine's share of the cores. None for a preset."""
    has_avx2: bool = True
    """Without it, the CPU computes no experts."""
    display_bytes: int = 0
    """The part of `vram_bytes` that stays free for a display, unless --vram asks for it."""
    num_host_gpus: int = 1
    """The GPUs in this machine, including those that this process may not use."""

    @property
    def is_cpu(self) -> bool:
        return self.vram_bytes is None

    @property
    def default_budget_bytes(self) -> int | None:
        """The VRAM that a plan takes without --vram."""
        if self.vram_bytes is None:
            return None
        return self.vram_bytes - self.display_bytes
