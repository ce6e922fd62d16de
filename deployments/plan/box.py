"""A box: one machine's GPUs and RAM, and the settings of the server that would run on it."""

from dataclasses import dataclass, replace
from math import ceil

from deployments.serve.config import ServeConfig
from deployments.serve.sizing import max_total_replicas, replicas_that_fit
from engine.core.errors import PlanError
from engine.core.hardware import ASSUMED_CORES, Hardware
from engine.core.plan import Plan
from engine.core.sizes import GiB
from engine.planning.cores import expert_threads
from engine.planning.host_memory import check_host_memory, host_share_bytes
from engine.planning.pcie import PcieLink
from engine.planning.presets import Card

# The system's services take about this much RAM, and the firmware and the kernel's tables this share.
_SYSTEM_BYTES = 2 * GiB
_SYSTEM_SHARE = 1 / 32


@dataclass(frozen=True, slots=True)
class Ram:
    total_bytes: int
    free_bytes: int
    """What a server may take, its own processes included."""
    limited_by: str
    """What an error names as the cause of that limit."""
    is_here: bool

    @classmethod
    def installed(cls, total_bytes: int) -> "Ram":
        """Returns the RAM of a box that runs nothing but its system."""
        system_bytes = _SYSTEM_BYTES + int(_SYSTEM_SHARE * total_bytes)
        return cls(total_bytes, free_bytes=total_bytes - system_bytes, limited_by="--ram", is_here=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Box:
    config: ServeConfig
    """Its device and its number of replicas are resolved."""
    device: Card | Hardware
    """A preset, or one replica's share of this machine's own device."""
    num_gpus: int
    has_display: bool
    card_link: PcieLink | None
    """The fastest link that the card could use, if that is known."""
    slot: PcieLink | float | None = None
    """A slot, or a speed in bytes per second. None keeps the device's own link."""
    ram: Ram | None = None
    """None if it is unknown, in which case the plan takes what it needs."""
    num_cores: int = ASSUMED_CORES
    kernel_efficiency: float | None = None
    overlap: bool = True

    @property
    def num_replicas(self) -> int:
        """The most replicas that share the RAM, prefill replicas included."""
        return max_total_replicas(self.config)

    @property
    def num_decode_replicas(self) -> int:
        return self.num_replicas - self.config.prefill_replicas

    @property
    def device_share(self) -> Hardware:
        """One replica's share of the device, before any flag changes its figures."""
        if isinstance(self.device, Card):
            return self.device.describe(self.config.gpu_fraction, self.has_display)
        return self.device

    @property
    def link(self) -> PcieLink | float | None:
        """What the card gets in the slot."""
        if isinstance(self.slot, PcieLink) and self.card_link:
            return self.card_link.in_slot(self.slot)
        return self.slot

    @property
    def exceeds_preset(self) -> bool:
        """Whether --vram asks for more than the preset has, which plans for a larger card of its kind."""
        if not isinstance(self.device, Card):
            return False
        return (self.config.vram or 0) > (self.device_share.vram_bytes or 0)

    def describe_replica(self) -> Hardware:
        """Returns what the planner of one replica would see."""
        hardware = self.device_share
        if self.exceeds_preset:
            hardware = replace(hardware, vram_bytes=self.config.vram)

        if isinstance(self.link, PcieLink):
            hardware = replace(hardware, link_bytes_per_s=self.link.bytes_per_s)
        elif self.link is not None:
            hardware = replace(hardware, link_bytes_per_s=self.link)
        if self.kernel_efficiency is not None:
            hardware = replace(hardware, kernel_efficiency=self.kernel_efficiency)
        if not self.overlap:
            hardware = replace(hardware, overlap=False)

        host_bytes = None
        if self.ram:
            host_bytes = host_share_bytes(self.ram.free_bytes, hardware.is_cpu, self.num_replicas)
        if hardware.num_cores is not None:
            hardware = replace(hardware, num_cores=self.num_cores // self.num_replicas)
        cpu_threads = expert_threads(self.num_cores, self.num_replicas)
        return replace(
            hardware,
            host_bytes=host_bytes,
            num_host_replicas=self.num_replicas,
            cpu_threads=cpu_threads,
            num_host_gpus=self.num_gpus,
        )

    def explain_ram_shortage(self, plan: Plan) -> str | None:
        """Returns the error with which `serve` would refuse the plan for its RAM, if it would."""
        if self.ram is None:
            return None
        try:
            check_host_memory(plan, self.ram.free_bytes, self.ram.limited_by, replicas=self.num_replicas)
        except PlanError as error:
            return str(error)
        return None


def count_cards_for(num_replicas: int, config: ServeConfig) -> int:
    """Returns how many cards this many replicas take."""
    return ceil(num_replicas / replicas_that_fit(config, num_gpus=1))
