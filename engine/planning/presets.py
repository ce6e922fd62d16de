"""Cards to plan for without having them. Rates are the maker's; links assume a slot as fast as the card."""

from engine.core.errors import PlanError
from engine.core.hardware import Hardware
from engine.core.sizes import GiB

# Pinned copies reached 53 of PCIe 5 x16's 63 GB/s.
_LINK_EFFICIENCY = 0.84
_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}


def pcie_bytes_per_s(generation: int, lanes: int) -> float:
    return _LANE_BYTES_PER_S[min(generation, 6)] * lanes * _LINK_EFFICIENCY


CPU = Hardware("CPU", None, 10e9, 30e9, 0.3e12, 6e9, overlap=False, fused=False)
"""Nominal rates for a small machine: good for choosing a chunk size, rough as a prediction."""

_FREE_BYTES = int(15.5 * GiB)
GPUS = {
    card.name: card
    for card in (
        Hardware("rtx-4060-ti", _FREE_BYTES, pcie_bytes_per_s(4, 8), 288e9, 44e12, 86e9),
        Hardware("rtx-4070-ti-super", _FREE_BYTES, pcie_bytes_per_s(4, 16), 672e9, 88e12, 172e9),
        Hardware("rtx-4080", _FREE_BYTES, pcie_bytes_per_s(4, 16), 717e9, 97e12, 190e9),
        Hardware("rtx-4080-super", _FREE_BYTES, pcie_bytes_per_s(4, 16), 736e9, 104e12, 204e9),
        Hardware("rtx-5060-ti", _FREE_BYTES, pcie_bytes_per_s(5, 8), 448e9, 47e12, 93e9),
        Hardware("rtx-5070-ti", _FREE_BYTES, pcie_bytes_per_s(5, 16), 896e9, 88e12, 172e9),
        Hardware("rtx-5080", _FREE_BYTES, pcie_bytes_per_s(5, 16), 960e9, 113e12, 220e9),
        Hardware("rtx-a4000", _FREE_BYTES, pcie_bytes_per_s(4, 16), 448e9, 77e12, 75e9),
        Hardware("t4", int(14.5 * GiB), pcie_bytes_per_s(3, 16), 320e9, 65e12, 64e9, fused=False),
        Hardware("h100", 78 * GiB, pcie_bytes_per_s(5, 16), 3352e9, 989e12, 241e9),
    )
}


def preset(name: str) -> Hardware:
    try:
        return GPUS["-".join(name.lower().split())]
    except KeyError:
        raise PlanError(f"--gpu {name!r} is not a preset; choose from {', '.join(GPUS)}") from None
