"""Measures the two limits that bound a pass."""

from statistics import median

from engine.core.sizes import GiB, MiB
from engine.device.base import Device, host_bytes, seconds_between

_COPY_BYTES = 64 * MiB
_ROUNDS = 7


def link_bytes_per_s(device: Device) -> float:
    """Back-to-back copies from pinned memory, over more bytes than any cache holds."""
    source, target = host_bytes(GiB).fill_(1), device.allocate(_COPY_BYTES)
    pinned = device.pin(source)
    rates = []
    for _ in range(_ROUNDS):
        ready = device.record_event()
        marks = [device.copy(piece, target, ready) for piece in source.split(_COPY_BYTES)]
        began, done = marks[0][0], marks[-1][1]
        done.synchronize()
        rates.append(source.nbytes / seconds_between(began, done))
    if pinned:
        device.unpin(source)
    return median(rates)


def vram_bytes_per_s(device: Device, budget_bytes: int) -> float:
    """A copy within the device, counting bytes read and bytes written."""
    rates = []
    with device.active():
        source, target = (
            device.allocate(min(2 * GiB, budget_bytes // MiB * MiB // 2 or MiB)).random_().chunk(2)
        )
        for _ in range(_ROUNDS):
            target.copy_(source)  # keeps the device busy while the timed copies are queued
            began = device.record_event()
            for _ in range(4):
                target.copy_(source)
            done = device.record_event()
            done.synchronize()
            rates.append(4 * 2 * source.nbytes / seconds_between(began, done))
    return median(rates)
