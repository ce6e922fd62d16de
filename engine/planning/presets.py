"""The cards that `headrace plan --gpu` knows.

The rates are the makers'. Each card's memory is the total that CUDA reports on Linux, which
leaves out the few hundred MiB that the driver reserves.
"""

from dataclasses import dataclass

from engine.core.errors import PlanError
from engine.core.hardware import Hardware
from engine.core.sizes import MiB
from engine.planning.pcie import PcieLink
from engine.planning.vram_share import DESKTOP_BYTES, share_of_card

CPU = Hardware(
    name="CPU",
    vram_bytes=None,
    link_bytes_per_s=10e9,
    vram_bytes_per_s=30e9,
    flops=0.3e12,
    clocks_per_s=6e9,
    overlap=False,
    fused=False,
    cpu_threads=1,
    num_host_gpus=0,
)
"""Nominal rates for a small machine. They serve to choose a chunk size, but predict only roughly."""


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    link: PcieLink
    """The fastest link that the card can use."""
    mib: int
    gb_per_s: int
    tflops: int
    gigaclocks: int
    """The boost clock in GHz times the number of multiprocessors."""
    fused: bool = True

    @property
    def total_bytes(self) -> int:
        return self.mib * MiB

    @property
    def is_for_desktops(self) -> bool:
        """The other cards are for servers, and have no display outputs."""
        return self.name.startswith("rtx-")

    def describe(self, share: float = 1, has_display: bool = False) -> Hardware:
        """Describes the card, or the fraction `share` of it, in a slot that is as fast as it is."""
        free_bytes = self.total_bytes
        if has_display:
            free_bytes -= DESKTOP_BYTES
        whole_card = Hardware(
            name=self.name,
            vram_bytes=free_bytes,
            link_bytes_per_s=self.link.bytes_per_s,
            vram_bytes_per_s=self.gb_per_s * 1e9,
            flops=self.tflops * 1e12,
            clocks_per_s=self.gigaclocks * 1e9,
            fused=self.fused,
        )
        return share_of_card(whole_card, total_bytes=self.total_bytes, share=share, has_display=has_display)


_CARDS = (
    Card("rtx-3060", PcieLink(4, 16), mib=11_906, gb_per_s=360, tflops=25, gigaclocks=50),
    Card("rtx-3070", PcieLink(4, 16), mib=7_819, gb_per_s=448, tflops=41, gigaclocks=80),
    Card("rtx-3090", PcieLink(4, 16), mib=24_123, gb_per_s=936, tflops=71, gigaclocks=139),
    Card("rtx-4060", PcieLink(4, 8), mib=7_782, gb_per_s=272, tflops=30, gigaclocks=59),
    Card("rtx-4060-ti", PcieLink(4, 8), mib=15_944, gb_per_s=288, tflops=44, gigaclocks=86),
    Card("rtx-4070", PcieLink(4, 16), mib=11_873, gb_per_s=504, tflops=58, gigaclocks=114),
    Card("rtx-4070-super", PcieLink(4, 16), mib=11_873, gb_per_s=504, tflops=71, gigaclocks=139),
    Card("rtx-4070-ti-super", PcieLink(4, 16), mib=15_937, gb_per_s=672, tflops=88, gigaclocks=172),
    Card("rtx-4080", PcieLink(4, 16), mib=15_937, gb_per_s=717, tflops=97, gigaclocks=190),
    Card("rtx-4080-super", PcieLink(4, 16), mib=15_937, gb_per_s=736, tflops=104, gigaclocks=204),
    Card("rtx-4090", PcieLink(4, 16), mib=24_080, gb_per_s=1008, tflops=165, gigaclocks=323),
    Card("rtx-5060", PcieLink(5, 8), mib=7_688, gb_per_s=448, tflops=38, gigaclocks=75),
    Card("rtx-5060-ti", PcieLink(5, 8), mib=15_848, gb_per_s=448, tflops=47, gigaclocks=93),
    Card("rtx-5070", PcieLink(5, 16), mib=11_764, gb_per_s=672, tflops=62, gigaclocks=121),
    Card("rtx-5070-ti", PcieLink(5, 16), mib=15_842, gb_per_s=896, tflops=88, gigaclocks=172),
    Card("rtx-5080", PcieLink(5, 16), mib=15_842, gb_per_s=960, tflops=113, gigaclocks=220),
    Card("rtx-5090", PcieLink(5, 16), mib=32_109, gb_per_s=1792, tflops=210, gigaclocks=409),
    Card("rtx-a4000", PcieLink(4, 16), mib=15_967, gb_per_s=448, tflops=77, gigaclocks=75),
    Card("t4", PcieLink(3, 16), mib=14_912, gb_per_s=320, tflops=65, gigaclocks=64, fused=False),
    Card("l4", PcieLink(4, 16), mib=22_565, gb_per_s=300, tflops=121, gigaclocks=118),
    Card("a10", PcieLink(4, 16), mib=22_731, gb_per_s=600, tflops=125, gigaclocks=122),
    Card("h100", PcieLink(5, 16), mib=81_081, gb_per_s=3352, tflops=989, gigaclocks=241),
    Card("h200", PcieLink(5, 16), mib=143_155, gb_per_s=4800, tflops=989, gigaclocks=241),
)
CARDS = {card.name: card for card in _CARDS}
GPUS = {card.name: card.describe() for card in _CARDS}


def find_card(name: str) -> Card | None:
    """Takes a preset's name, or the driver's name for the card, like NVIDIA GeForce RTX 5060 Ti."""
    words = [word for word in name.lower().split() if word not in ("nvidia", "geforce", "tesla")]
    return CARDS.get("-".join(words))


def require_card(name: str) -> Card:
    card = find_card(name)
    if card is None:
        raise PlanError(f"--gpu {name!r} is not a preset; choose from {', '.join(CARDS)}")
    return card


def preset(name: str) -> Hardware:
    return require_card(name).describe()
