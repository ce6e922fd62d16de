"""Prefetches tiles from disk into a few pinned buffers, in the order in which a pass uses them."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import cycle

from torch import Tensor

from engine.device.base import Event
from engine.weights.tile_file import TileFile

# A tile is read in pieces, so all threads work on the tile that is needed soonest.
_NUM_THREADS = 8


@dataclass(frozen=True, slots=True)
class _Read:
    tile_name: str
    buffer: Tensor
    pieces: list[Future[None]]


@dataclass(frozen=True, slots=True)
class _Upload:
    buffer: Tensor
    end_event: Event


class DiskReader:
    """Each buffer is either being read into or being uploaded. Only the engine's thread calls this."""

    def __init__(self, file: TileFile, tile_names: Sequence[str], buffers: Sequence[Tensor]) -> None:
        self._file = file
        self._tile_names = tile_names
        self._buffers = buffers
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "disk")
        self._reads: deque[_Read] = deque()
        self._uploads: deque[_Upload] = deque()

    def has(self, tile_name: str) -> bool:
        return tile_name in self._file.tile_ranges

    def rewind(self) -> None:
        """Starts to read from the first tile again. No upload may be in flight."""
        wait([piece for read in self._reads for piece in read.pieces])
        self._reads.clear()
        self._uploads.clear()
        self._upcoming_names = cycle(self._tile_names)
        for buffer in self._buffers:
            self._start_read(buffer)

    def wait_for(self, tile_name: str) -> Tensor:
        """Returns the bytes of the next tile once they are read. Upload them, and call `release`."""
        while self._uploads and self._uploads[0].end_event.query():
            self._start_read(self._uploads.popleft().buffer)

        read = self._reads[0]
        assert read.tile_name == tile_name, f"{tile_name} was wanted where the plan has {read.tile_name}"
        for piece in read.pieces:
            piece.result()
        return read.buffer[: len(self._file.tile_ranges[tile_name])]

    def release(self, upload_end_event: Event) -> None:
        """Reuses the buffer that `wait_for` returned, as soon as its upload has ended."""
        self._uploads.append(_Upload(self._reads.popleft().buffer, upload_end_event))
        # If the host ran further ahead of the device, the disk would have no buffer to read into.
        if len(self._uploads) > len(self._buffers) // 2:
            self._uploads[0].end_event.synchronize()
            self._start_read(self._uploads.popleft().buffer)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._file.close()

    def _start_read(self, buffer: Tensor) -> None:
        name = next(self._upcoming_names)
        memory = buffer.numpy().data
        pieces = [self._threads.submit(self._file.read, piece, memory) for piece in self._file.pieces[name]]
        self._reads.append(_Read(name, buffer, pieces))
