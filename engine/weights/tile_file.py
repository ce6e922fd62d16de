"""The file that holds the tiles which stream from disk. It is a cache, and is rebuilt if it is stale.

Layout: the magic bytes, the format's version, a digest of all that the contents depend on, and each piece's
XXH3 checksum, padded to whole pages. Then each tile's streamed planes, at the page that the manifest gives.
"""

import errno
import fcntl
import logging
import mmap
import os
import re
import shutil
import struct
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count
from pathlib import Path

from torch import Tensor
from xxhash import xxh3_64_intdigest

from engine.core.errors import GenerationError, PlanError
from engine.core.plan import PassPlan
from engine.core.sizes import PAGE_BYTES, MiB, format_size, round_up
from engine.weights.private_files import FOLDER_MODE, is_private, open_lock, open_private

logger = logging.getLogger(__name__)

MAGIC = b"HEADRACE TILES\r\n"
VERSION = 2
_PIECE_BYTES = 4 * MiB


def tile_file_path(plan: PassPlan) -> Path:
    """A model has one file, so that stale ones do not pile up."""
    name = plan.spec.name
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace")
    full_name = str(Path(name).resolve()) if Path(name).is_dir() else name
    label = re.sub(r"[^\w.-]", "_", Path(full_name).name)[:64]
    digest = blake2b(os.fsencode(full_name), digest_size=4).hexdigest()
    return Path(plan.manifest.disk_folder or default).expanduser() / f"{label}-{digest}.tiles"


@dataclass(frozen=True, slots=True)
class Piece:
    """The part of a tile that one thread reads and checks."""

    number: int
    tile_offset: int
    data_offset: int
    """Where it lies in the file, after the header."""
    nbytes: int

    def pages_in(self, tile_memory: memoryview) -> memoryview:
        return tile_memory[self.tile_offset : self.tile_offset + round_up(self.nbytes, PAGE_BYTES)]


class TileFile:
    """The file uses direct I/O, so a tile's memory must be page-aligned, with room for whole pages."""

    def __init__(self, plan: PassPlan, model_digest: str) -> None:
        self.path = tile_file_path(plan)
        self.tile_ranges = plan.manifest.on_disk
        self.is_valid = False
        numbers = count()
        self.pieces = {
            name: list(_split_into_pieces(tile_range, numbers))
            for name, tile_range in self.tile_ranges.items()
        }
        self._checksums = [0] * next(numbers)
        self._table = struct.Struct(f"<{len(self._checksums)}Q")
        tiles = [tile for tile in plan.tiles if tile.name in self.tile_ranges]
        parts = [matrix.parts for matrix in plan.spec.matrices]
        column_scales = [xxh3_64_intdigest(each.column_scales) for each in plan.spec.surveyed_cells.values()]
        inputs = (
            model_digest,
            plan.dtype,
            plan.spec.dtype,
            plan.hardware.is_cpu,
            tiles,
            parts,
            column_scales,
        )
        self._header_prefix = MAGIC + struct.pack("<I", VERSION) + blake2b(repr(inputs).encode()).digest()
        self._header_bytes = round_up(len(self._header_prefix) + self._table.size, PAGE_BYTES)
        self._nbytes = self._header_bytes + round_up(self.tile_ranges[tiles[-1].name].stop, PAGE_BYTES)
        self._is_in_default_folder = not plan.manifest.disk_folder
        self._descriptors: list[int] = []
        self.close = weakref.finalize(self, _close, self._descriptors)

    @contextmanager
    def checked_or_rebuilt(self, memory: Tensor) -> Iterator[None]:
        """Checks the file under a lock. Unless it `is_valid`, the caller must `write` every tile inside."""
        partial = self.path.with_suffix(".partial")
        with ExitStack() as cleanup:
            with self._as_plan_error():
                self.path.parent.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
                # A folder that the user names may have other uses, so it keeps its permissions.
                if self._is_in_default_folder:
                    self.path.parent.chmod(FOLDER_MODE)
                lock = open_lock(self.path.with_suffix(".lock"))
                cleanup.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
                cleanup.callback(partial.unlink, missing_ok=True)
                self._begin(partial, memory)
            yield
            with self._as_plan_error():
                self._finish(partial)

    def write(self, name: str, memory: Tensor) -> None:
        if self.is_valid:
            return
        for piece in self.pieces[name]:
            pages = piece.pages_in(memory.numpy().data)
            self._checksums[piece.number] = xxh3_64_intdigest(pages[: piece.nbytes])
            with self._as_plan_error():
                self._write_at(self._header_bytes + piece.data_offset, pages)

    def read(self, piece: Piece, tile_memory: memoryview) -> None:
        """Raises GenerationError unless the piece is as it was written. Any thread may call this."""
        pages = piece.pages_in(tile_memory)
        self._read_at(self._header_bytes + piece.data_offset, pages)
        if xxh3_64_intdigest(pages[: piece.nbytes]) != self._checksums[piece.number]:
            raise GenerationError(f"{self.path} is damaged. The next start rebuilds it.")

    def _read_at(self, offset: int, view: memoryview) -> None:
        while view:
            try:
                nbytes = os.preadv(self._descriptors[0], [view], offset)
            except OSError as error:
                raise GenerationError(f"Cannot read {self.path}: {error.strerror}.") from error
            if not nbytes:
                raise GenerationError(f"{self.path} has been cut short. The next start rebuilds it.")
            view = view[nbytes:]
            offset += nbytes

    def _write_at(self, offset: int, view: memoryview) -> None:
        while view:
            nbytes = os.pwrite(self._descriptors[0], view, offset)
            view = view[nbytes:]
            offset += nbytes

    def _begin(self, partial: Path, memory: Tensor) -> None:
        if os.path.lexists(self.path):
            problem = self._open_and_check(memory.numpy().data)
            if problem is None:
                self.is_valid = True
                return
            logger.warning("%s %s, and is being rebuilt.", self.path, problem)
            _close(self._descriptors)
            # A process that has the old file open can go on reading it.
            self.path.unlink()
        partial.unlink(missing_ok=True)
        free_bytes = shutil.disk_usage(self.path.parent).free
        if free_bytes < self._nbytes:
            raise OSError(errno.ENOSPC, f"only {format_size(free_bytes)} is free")
        self._open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def _finish(self, partial: Path) -> None:
        if self.is_valid:
            return
        header = mmap.mmap(-1, self._header_bytes)
        header.write(self._header_prefix + self._table.pack(*self._checksums))
        self._write_at(0, memoryview(header))
        os.fsync(self._descriptors[0])
        partial.rename(self.path)

    def _open_and_check(self, tile_memory: memoryview) -> str | None:
        """Returns what is wrong with the file that is there, or None."""
        if not is_private(self.path.lstat()):
            return "is open to other users"
        self._open(self.path, os.O_RDONLY)
        header = mmap.mmap(-1, self._header_bytes)
        try:
            self._read_at(0, memoryview(header))
            identity = header[: len(self._header_prefix)]
            if identity.startswith(MAGIC) and identity != self._header_prefix:
                return "is for other weights, another plan or another version"
            if identity != self._header_prefix or os.fstat(self._descriptors[0]).st_size != self._nbytes:
                return "is damaged"
            self._checksums = list(self._table.unpack_from(header, len(identity)))
            for pieces in self.pieces.values():
                for piece in pieces:
                    self.read(piece, tile_memory)
        except GenerationError:
            return "is damaged"
        return None

    def _open(self, path: Path, flags: int) -> None:
        descriptor = open_private(path, flags)
        self._descriptors.append(descriptor)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        except (OSError, AttributeError):
            logger.warning("%s has no direct I/O, so tiles pass through the page cache.", path.parent)

    @contextmanager
    def _as_plan_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlanError(
                f"Cannot keep {format_size(self._nbytes)} of weights in {self.path.parent}: "
                f"{error.strerror}. Name another folder with --disk-cache."
            ) from error


def _split_into_pieces(tile_range: range, numbers: Iterator[int]) -> Iterator[Piece]:
    for offset in range(0, len(tile_range), _PIECE_BYTES):
        yield Piece(
            number=next(numbers),
            tile_offset=offset,
            data_offset=tile_range.start + offset,
            nbytes=min(_PIECE_BYTES, len(tile_range) - offset),
        )


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
