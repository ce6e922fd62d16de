"""What the planner knows of a device."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Hardware:
    name: str
    vram_bytes: int | None
    """Free device memory. None on the CPU, whose stand-in pool is as large as the plan asks."""
    link_bytes_per_s: float
    vram_bytes_per_s: float
    flops: float
    """Dense 16-bit matrix rate with 32-bit accumulation."""
    clocks_per_s: float
    """Summed over the multiprocessors. It bounds how fast planes are decoded."""
    kernel_efficiency: float = 0.8
    """The share of rated VRAM bandwidth that a whole decode step reaches; see docs/performance.md."""
    overlap: bool = True
    """Whether copies run while the device computes."""
    fused: bool = True
    """Whether the Triton kernels and CUDA graphs run here. Otherwise the reference ops do."""
    host_bytes: int | None = None
    """This engine's share of the free RAM, its process aside. None for a card that is not here."""
    pin_limit_bytes: int | None = None
    """What --host-ram allows."""
    disk_bytes_per_s: float = 3e9
    """Assumed: an NVMe drive on PCIe 3."""

    @property
    def is_cpu(self) -> bool:
        return self.vram_bytes is None
