"""The file that holds one matrix in one format.

Layout: the cache's prefix, a digest of all that the contents depend on, and an XXH3 checksum for each
segment of the contents, padded to whole pages. Then the contents, which `WeightMethod` lays out.

Files are not synced to the disk. One that a power cut has spoiled fails its checksums, and is rebuilt.
"""

import errno
import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_digest

from engine.core.errors import GenerationError, PlanError
from engine.core.sizes import PAGE_BYTES, MiB, round_up
from engine.weights.cache.entry import FILE_PREFIX, MAGIC, partial_path
from engine.weights.cache.private_files import is_private, open_private

SEGMENT_BYTES = 4 * MiB


class BadFile(GenerationError):
    """A file of the cache cannot be used. While the model loads, that only means packing it again."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}. The next start rebuilds it."


class Span(NamedTuple):
    """Some of a file's contents, and their place in memory."""

    offset: int
    memory: Tensor
    """Contiguous bytes, on any device."""


class MatrixFile:
    """It is open after `open` or `writing`. One thread may use it at a time."""

    def __init__(self, path: Path, identity: object, content_bytes: int) -> None:
        self.path = path
        self._prefix = FILE_PREFIX + xxh3_128_digest(repr(identity).encode())
        self._content_bytes = round_up(content_bytes, PAGE_BYTES)
        self._num_segments = ceil(self._content_bytes / SEGMENT_BYTES)
        self._table = struct.Struct(f"<{self._num_segments}Q")
        self._header_bytes = round_up(len(self._prefix) + self._table.size, PAGE_BYTES)
        self.nbytes = self._header_bytes + self._content_bytes
        self._checksums: Sequence[int] = ()
        self._descriptors: list[int] = []
        weakref.finalize(self, _close_all, self._descriptors)

    def open(self) -> None:
        """Raises BadFile."""
        self.close()
        try:
            if not is_private(self.path.lstat()):
                raise BadFile(self.path, "is open to other users")
            self._descriptors.append(open_private(self.path, os.O_RDONLY))
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise PlanError(
                    "The disk cache needs a descriptor for each matrix. Raise ulimit -n."
                ) from error
            raise BadFile(self.path, f"cannot be read: {error.strerror}") from error

        header = bytearray(self._header_bytes)
        self._read_at(0, memoryview(header))
        if not header.startswith(MAGIC):
            raise BadFile(self.path, "is damaged")
        if not header.startswith(self._prefix):
            raise BadFile(self.path, "is out of date")
        self._checksums = self._table.unpack_from(header, len(self._prefix))

    def read_into(self, spans: Sequence[Span]) -> None:
        """Raises BadFile, and may have filled some of the memory by then."""
        ranges = [range(span.offset, span.offset + len(span.memory)) for span in spans]
        pinned = any(span.memory.is_cuda for span in spans)
        for index, start, data in self._read_checked(ranges, pinned):
            _copy(data, spans[index].memory[start : start + len(data)])

    def checksums_of(self, ranges: Sequence[range]) -> list[int]:
        """Returns a checksum for each range, with which `read_pages` can later be checked. Raises BadFile."""
        hashes = [xxh3_64() for _ in ranges]
        for index, _, data in self._read_checked(ranges, pinned=False):
            hashes[index].update(data.numpy().data)
        return [each.intdigest() for each in hashes]

    def map_checked(self) -> Tensor:
        """Checks the contents once, and returns them as memory that outlasts `close`. Raises BadFile."""
        for _ in self._read_checked([range(self._content_bytes)], pinned=False):
            pass
        try:
            # torch wants memory that it could write to. This mapping is private, so the file is safe.
            memory = mmap.mmap(self._descriptors[0], self.nbytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise PlanError(f"{self.path} cannot be mapped: {error.strerror}.") from error
        return torch.frombuffer(memory, dtype=torch.uint8, offset=self._header_bytes)

    def use_direct_io(self) -> bool:
        """Makes `read_pages` bypass the page cache. Returns False if the file system cannot."""
        try:
            fcntl.fcntl(self._descriptors[0], fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            return False
        return True

    def read_pages(self, contents: range, buffer: memoryview) -> memoryview:
        """Reads the pages around a range into a page-aligned buffer, and returns the range's bytes.

        They are not checked. Several threads may call this at once.
        """
        skipped_bytes = contents.start % PAGE_BYTES
        pages = buffer[: round_up(skipped_bytes + len(contents), PAGE_BYTES)]
        self._read_at(self._header_bytes + contents.start - skipped_bytes, pages)
        return pages[skipped_bytes : skipped_bytes + len(contents)]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The block must `write` all the contents. The file gets its name only then. Raises OSError.

        A process that has an older file of that name open can go on reading it.
        """
        self.close()
        partial = partial_path(self.path)
        try:
            self._descriptors.append(open_private(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL))
            os.ftruncate(self._descriptors[0], self.nbytes)
            yield
            self._write_header()
            partial.rename(self.path)
        except BaseException:
            self.close()
            partial.unlink(missing_ok=True)
            raise

    def write(self, spans: Iterable[Span]) -> None:
        for span in spans:
            for start in range(0, len(span.memory), SEGMENT_BYTES):
                data = span.memory[start : start + SEGMENT_BYTES].cpu()
                self._write_at(self._header_bytes + span.offset + start, data.numpy().data)

    def close(self) -> None:
        _close_all(self._descriptors)

    def _write_header(self) -> None:
        buffer = torch.empty(SEGMENT_BYTES, dtype=torch.uint8)
        segments = (self._read_segment(number, buffer) for number in range(self._num_segments))
        self._checksums = [xxh3_64_intdigest(segment.numpy().data) for segment in segments]
        self._write_at(0, memoryview(self._prefix + self._table.pack(*self._checksums)))

    def _read_checked(self, ranges: Sequence[range], pinned: bool) -> Iterator[tuple[int, int, Tensor]]:
        """Reads each segment that the ranges touch once, in order, and checks it.

        Yields a range's index, a position in that range, and the bytes from there to the segment's end.
        """
        indexes_by_segment: dict[int, list[int]] = {}
        for index, contents in enumerate(ranges):
            for number in range(contents.start // SEGMENT_BYTES, ceil(contents.stop / SEGMENT_BYTES)):
                indexes_by_segment.setdefault(number, []).append(index)

        buffer = torch.empty(SEGMENT_BYTES, dtype=torch.uint8, pin_memory=pinned)
        for number, indexes in sorted(indexes_by_segment.items()):
            segment = self._read_segment(number, buffer)
            if xxh3_64_intdigest(segment.numpy().data) != self._checksums[number]:
                raise BadFile(self.path, "is damaged")
            segment_start = number * SEGMENT_BYTES
            for index in indexes:
                contents = ranges[index]
                start = max(contents.start, segment_start)
                yield (
                    index,
                    start - contents.start,
                    segment[start - segment_start : contents.stop - segment_start],
                )

    def _read_segment(self, number: int, buffer: Tensor) -> Tensor:
        start = number * SEGMENT_BYTES
        segment = buffer[: self._content_bytes - start]
        self._read_at(self._header_bytes + start, segment.numpy().data)
        return segment

    def _read_at(self, offset: int, view: memoryview) -> None:
        while view:
            try:
                nbytes = os.preadv(self._descriptors[0], [view], offset)
            except OSError as error:
                raise BadFile(self.path, f"cannot be read: {error.strerror}") from error
            if not nbytes:
                raise BadFile(self.path, "has been cut short")
            view = view[nbytes:]
            offset += nbytes

    def _write_at(self, offset: int, view: memoryview) -> None:
        while view:
            nbytes = os.pwrite(self._descriptors[0], view, offset)
            view = view[nbytes:]
            offset += nbytes


def _copy(source: Tensor, target: Tensor) -> None:
    if target.is_cpu:
        # torch would start a team of threads from each of the reading threads.
        np.copyto(target.numpy(), source.numpy())
    else:
        target.copy_(source)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
