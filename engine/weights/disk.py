"""Reads tiles from disk ahead of the ring, in the order of a pass, into a few pinned buffers."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import cycle
from time import perf_counter

from torch import Tensor

from engine.device.base import Event
from engine.weights.tile_file import TileFile

# All threads work on the tile that is needed soonest.
_THREADS = 8


class DiskReader:
    """A buffer is being read into, or copied from, or free. Only the engine's thread moves it on."""

    def __init__(self, file: TileFile, names: Sequence[str], buffers: Sequence[Tensor]) -> None:
        self._file, self._names, self._buffers = file, names, buffers
        self._threads = ThreadPoolExecutor(_THREADS, "disk")
        self._reading: deque[tuple[str, Tensor, list[Future[None]]]] = deque()
        self._copying: deque[tuple[Tensor, Event]] = deque()

    def has(self, name: str) -> bool:
        return name in self._file.places

    def rewind(self) -> None:
        """Read from the first tile again. No copy may be under way."""
        wait([piece for _, _, pieces in self._reading for piece in pieces])
        self._reading.clear()
        self._copying.clear()
        self._upcoming = cycle(self._names)
        for buffer in self._buffers:
            self._read_into(buffer)

    def send(self, name: str, copy: Callable[[Tensor], tuple[Event, Event]]) -> tuple[Event, Event, float]:
        """Wait for the tile, and have `copy` queue its bytes. Returns that copy's marks, and the wait."""
        while self._copying and self._copying[0][1].query():
            self._read_into(self._copying.popleft()[0])
        expected, buffer, pieces = self._reading[0]
        assert expected == name, f"{name} was wanted where the plan has {expected}"
        began_s = perf_counter()
        for piece in pieces:
            piece.result()
        waited_s = perf_counter() - began_s
        began, done = copy(buffer[: len(self._file.places[name])])
        self._reading.popleft()
        self._copying.append((buffer, done))
        if len(self._copying) > len(self._buffers) // 2:  # the host has run ahead, and the disk would idle
            self._copying[0][1].synchronize()
            self._read_into(self._copying.popleft()[0])
        return began, done, waited_s

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._file.close()

    def _read_into(self, buffer: Tensor) -> None:
        name = next(self._upcoming)
        memory = buffer.numpy().data
        pieces = [self._threads.submit(self._file.read, piece, memory) for piece in self._file.pieces[name]]
        self._reading.append((name, buffer, pieces))
