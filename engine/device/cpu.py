"""The CPU as a device: ordinary RAM stands in for VRAM, and queued work runs at once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from time import perf_counter

import torch
from torch import Tensor

from engine.device.base import Device, Event
from engine.device.reference import Ops


@dataclass(frozen=True, slots=True)
class _Instant:
    at_s: float = field(default_factory=perf_counter)

    def synchronize(self) -> None:
        return

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_Instant") -> float:
        return (later.at_s - self.at_s) * 1000


class CpuDevice(Device):
    overlaps_copies = False

    def __init__(self) -> None:
        self.where = torch.device("cpu")
        self.ops = Ops()

    def record_event(self) -> Event:
        return _Instant()

    def wait_event(self, event: Event) -> None:
        return

    def copy(self, source: Tensor, target: Tensor, after: Event) -> tuple[Event, Event]:
        start_event = _Instant()
        target.copy_(source)
        return start_event, _Instant()

    def copy_blocks(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Event:
        for source, target in pairs:
            target.copy_(source)
        return _Instant()
