"""Measures the two bandwidths that bound a forward pass."""

from statistics import median

from engine.core.sizes import GiB, MiB
from engine.device.base import Device, host_bytes, seconds_between

_NUM_ROUNDS = 7
_HOST_COPY_BYTES = 64 * MiB
_VRAM_COPIES_PER_ROUND = 4


def link_bytes_per_s(device: Device) -> float:
    """Times back-to-back copies from pinned memory, over more bytes than any cache holds."""
    source = host_bytes(GiB).fill_(1)
    target = device.allocate(_HOST_COPY_BYTES)
    is_pinned = device.pin(source)

    rates = []
    for _ in range(_NUM_ROUNDS):
        ready = device.record_event()
        copies = [device.copy(piece, target, after=ready) for piece in source.split(_HOST_COPY_BYTES)]
        start_event, _ = copies[0]
        _, end_event = copies[-1]
        end_event.synchronize()
        rates.append(source.nbytes / seconds_between(start_event, end_event))

    if is_pinned:
        device.unpin(source)
    return median(rates)


def vram_bytes_per_s(device: Device, budget_bytes: int) -> float:
    """Times copies within the device, and counts both the bytes read and the bytes written."""
    nbytes = min(2 * GiB, budget_bytes // MiB * MiB // 2 or MiB)
    rates = []
    with device.active():
        source, target = device.allocate(nbytes).random_().chunk(2)
        for _ in range(_NUM_ROUNDS):
            # This copy keeps the device busy while the timed ones are queued.
            target.copy_(source)
            start_event = device.record_event()
            for _ in range(_VRAM_COPIES_PER_ROUND):
                target.copy_(source)
            end_event = device.record_event()
            end_event.synchronize()
            moved_bytes = _VRAM_COPIES_PER_ROUND * 2 * source.nbytes
            rates.append(moved_bytes / seconds_between(start_event, end_event))
    return median(rates)
