"""The ring of device buffers through which streamed tiles pass.

Every pass uses the same tiles in the same order. So the moment a slot is returned, the copy of the next
tile that has none is queued into it, whether that tile belongs to this pass or the next.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from time import sleep, time

from torch import Tensor

from engine.core.events import Transfer
from engine.core.tile import Tile
from engine.device.base import Device, Event, seconds_between
from engine.weights.arena import HostArena
from engine.weights.disk import DiskReader

# Short against a draft step, and it lets other threads have the GIL.
_POLL_S = 0.00005


@dataclass(frozen=True, slots=True)
class _Copy:
    tile: Tile
    slot: int
    began: Event
    done: Event
    disk_wait_s: float | None = None


class Ring:
    """It leaves its slots alone until `rewind`, and again after `stop`."""

    def __init__(
        self,
        device: Device,
        host: HostArena,
        tiles: Sequence[Tile],
        slots: Sequence[Tensor],
        disk: DiskReader | None = None,
    ) -> None:
        self._device = device
        self._host = host
        self._slots = slots
        self._staging = [] if host.all_pinned else host.staging_buffers(len(slots))
        self._disk = disk
        self._sources = [
            (tile, disk if disk and disk.has(tile.name) else host.bytes_of(tile.name, tile.streamed_bytes))
            for tile in tiles
        ]
        self._queued: deque[_Copy] = deque()
        self._leased: list[tuple[_Copy, Event]] = []
        self._other_work: Callable[[], bool] | None = None

    def stop(self) -> None:
        """Wait for the copies under way, and forget them."""
        if self._queued:
            self._queued[-1].done.synchronize()
        self._queued.clear()
        self._leased.clear()
        self._other_work = None

    def rewind(self) -> None:
        """Prefetch from the first tile: at the start, and after a pass that was cut short."""
        self.stop()
        if self._disk is not None:
            self._disk.rewind()
        self._upcoming = cycle(self._sources)
        for slot in range(len(self._slots)):
            self._refill(slot, previous=None)

    @contextmanager
    def lease(self, tile: Tile) -> Iterator[Tensor]:
        """The slot that holds the tile, for compute queued inside the block. The host does not wait."""
        copy = self._queued.popleft()
        assert copy.tile is tile, f"{tile.name} was leased where the plan has {copy.tile.name}"
        self._leased.append((copy, self._device.record_event()))
        self._device.wait(copy.done)
        yield self._slots[copy.slot]
        self._refill(copy.slot, previous=copy)
        self._tend()

    def begin_pass(self, other_work: Callable[[], bool] | None = None) -> None:
        """Tie the device's clock to the wall's. Compute must be idle, so that it reaches a mark at once.

        `other_work` is called after each tile, and over and over while `end_pass` waits, until it says False.
        """
        self._other_work = other_work
        if self._slots:
            self._anchor, self._anchor_s = self._device.record_event(), time()

    def end_pass(self) -> list[Transfer]:
        """Every transfer of the pass just queued. Each is read while the device works on the next."""
        leased, self._leased = self._leased, []
        if not leased:
            return []
        ends = [needed for _, needed in leased[1:]] + [self._device.record_event()]
        leased[0][1].synchronize()
        needed_s, transfers = self._time_of(leased[0][1]), []
        for (copy, _), end in zip(leased, ends, strict=True):
            while not end.query() and self._tend():
                sleep(_POLL_S)
            end.synchronize()
            began_s, done_s, end_s = map(self._time_of, (copy.began, copy.done, end))
            used_s = max(needed_s, done_s)
            wait_s = used_s - needed_s if self._device.overlaps else done_s - began_s
            name, nbytes = copy.tile.name, copy.tile.streamed_bytes
            transfers.append(
                Transfer(
                    name, nbytes, began_s, done_s - began_s, wait_s, used_s, end_s - used_s, copy.disk_wait_s
                )
            )
            needed_s = end_s
        self._other_work = None
        return transfers

    def _tend(self) -> bool:
        if self._other_work is not None and not self._other_work():
            self._other_work = None
        return self._other_work is not None

    def _time_of(self, mark: Event) -> float:
        return self._anchor_s + seconds_between(self._anchor, mark)

    def _refill(self, slot: int, previous: _Copy | None) -> None:
        tile, source = next(self._upcoming)
        target = self._slots[slot][: tile.streamed_bytes]
        copy = partial(self._device.copy, target=target, after=self._device.record_event())
        if isinstance(source, DiskReader):
            self._queued.append(_Copy(tile, slot, *source.send(tile.name, copy)))
            return
        if self._staging and not self._host.is_pinned(tile.name):
            if previous is not None:
                previous.done.synchronize()  # it may still be reading this staging buffer
            source = self._staging[slot][: tile.streamed_bytes].copy_(source)
        self._queued.append(_Copy(tile, slot, *copy(source)))
