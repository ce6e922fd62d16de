"""The cards that `headrace plan --gpu` knows.

The rates are the makers'. Each link's speed assumes a slot that is as fast as the card.
"""

from engine.core.errors import PlanError
from engine.core.hardware import Hardware
from engine.core.sizes import GiB

# Pinned copies reached 53 of PCIe 5 x16's 63 GB/s.
_LINK_EFFICIENCY = 0.84
# By PCIe generation.
_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}


def pcie_bytes_per_s(generation: int, lanes: int) -> float:
    return _LANE_BYTES_PER_S[min(generation, 6)] * lanes * _LINK_EFFICIENCY


CPU = Hardware(
    name="CPU",
    vram_bytes=None,
    link_bytes_per_s=10e9,
    vram_bytes_per_s=30e9,
    flops=0.3e12,
    clocks_per_s=6e9,
    overlap=False,
    fused=False,
)
"""Nominal rates for a small machine. They serve to choose a chunk size, but predict only roughly."""


def _card(
    name: str,
    *,
    pcie: int,
    lanes: int,
    gb_per_s: int,
    tflops: int,
    gigaclocks: int,
    free_gib: float = 15.5,
    fused: bool = True,
) -> Hardware:
    return Hardware(
        name=name,
        vram_bytes=int(free_gib * GiB),
        link_bytes_per_s=pcie_bytes_per_s(pcie, lanes),
        vram_bytes_per_s=gb_per_s * 1e9,
        flops=tflops * 1e12,
        clocks_per_s=gigaclocks * 1e9,
        fused=fused,
    )


_CARDS = (
    _card("rtx-4060-ti", pcie=4, lanes=8, gb_per_s=288, tflops=44, gigaclocks=86),
    _card("rtx-4070-ti-super", pcie=4, lanes=16, gb_per_s=672, tflops=88, gigaclocks=172),
    _card("rtx-4080", pcie=4, lanes=16, gb_per_s=717, tflops=97, gigaclocks=190),
    _card("rtx-4080-super", pcie=4, lanes=16, gb_per_s=736, tflops=104, gigaclocks=204),
    _card("rtx-5060-ti", pcie=5, lanes=8, gb_per_s=448, tflops=47, gigaclocks=93),
    _card("rtx-5070-ti", pcie=5, lanes=16, gb_per_s=896, tflops=88, gigaclocks=172),
    _card("rtx-5080", pcie=5, lanes=16, gb_per_s=960, tflops=113, gigaclocks=220),
    _card("rtx-a4000", pcie=4, lanes=16, gb_per_s=448, tflops=77, gigaclocks=75),
    _card("t4", pcie=3, lanes=16, gb_per_s=320, tflops=65, gigaclocks=64, free_gib=14.5, fused=False),
    _card("h100", pcie=5, lanes=16, gb_per_s=3352, tflops=989, gigaclocks=241, free_gib=78),
    _card("h200", pcie=5, lanes=16, gb_per_s=4800, tflops=989, gigaclocks=241, free_gib=139),
)
GPUS = {card.name: card for card in _CARDS}


def preset(name: str) -> Hardware:
    try:
        return GPUS["-".join(name.lower().split())]
    except KeyError:
        raise PlanError(f"--gpu {name!r} is not a preset; choose from {', '.join(GPUS)}") from None
