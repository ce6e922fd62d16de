"""The file that holds the tiles which stream from disk. It is a cache, rebuilt unless it is just right.

Layout: the magic bytes, the format's version, a digest of all that the contents depend on, and each tile's
CRC-32, padded to whole pages. Then each tile's streamed planes, at the page that the manifest gives it.
"""

import errno
import fcntl
import logging
import os
import re
import shutil
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from zlib import crc32

from torch import Tensor

from engine.core.errors import GenerationError, PlanError
from engine.core.plan import Plan
from engine.core.sizes import PAGE_BYTES, format_size, round_up

logger = logging.getLogger(__name__)

MAGIC, VERSION = b"HEADRACE TILES\r\n", 1


def path_of(plan: Plan) -> Path:
    """A model has one file, so that stale ones do not pile up."""
    name, default = plan.spec.name, Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace")
    whole = str(Path(name).resolve()) if Path(name).is_dir() else name
    label = re.sub(r"[^\w.-]", "_", Path(whole).name)[:64]
    digest = blake2b(os.fsencode(whole), digest_size=4).hexdigest()
    return Path(plan.disk_folder or default).expanduser() / f"{label}-{digest}.tiles"


class TileFile:
    """Tiles bypass the page cache, so their memory must be page-aligned and have room for whole pages."""

    def __init__(self, plan: Plan, fingerprint: str) -> None:
        self.path, self.places = path_of(plan), plan.manifest.filed
        self.is_whole = False
        tiles = [tile for tile in plan.tiles if tile.name in self.places]
        facts = (
            fingerprint,
            plan.dtype,
            plan.hardware.is_cpu,
            tiles,
            [each.parts for each in plan.spec.matrices],
        )
        self._identity = MAGIC + struct.pack("<I", VERSION) + blake2b(repr(facts).encode()).digest()
        self._start = round_up(len(self._identity) + 4 * len(tiles), PAGE_BYTES)
        self._nbytes = self._start + round_up(self.places[tiles[-1].name].stop, PAGE_BYTES)
        self._checksums: list[int] = []
        self._descriptors: list[int] = []
        self.close = weakref.finalize(self, _close, self._descriptors)

    @contextmanager
    def checked_or_rebuilt(self, memory: Tensor) -> Iterator[None]:
        """Inside, `write` every tile in order, unless the file `is_whole`. Other processes wait."""
        partial = self.path.with_suffix(".partial")
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = self.path.with_suffix(".lock").open("w")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                with self._explained():
                    self._begin(partial, memory)
                yield
                with self._explained():
                    self._finish(partial)
            finally:
                partial.unlink(missing_ok=True)

    def write(self, name: str, memory: Tensor) -> None:
        if self.is_whole:
            return
        place, view = self.places[name], memory.numpy().data
        self._checksums.append(crc32(view[: len(place)]))
        rest, offset = view[: round_up(len(place), PAGE_BYTES)], self._start + place.start
        with self._explained():
            while rest:
                written = os.pwrite(self._descriptors[0], rest, offset)
                rest, offset = rest[written:], offset + written

    def read(self, offset: int, view: memoryview) -> None:
        """`offset` is by the manifest. Any thread may call this."""
        while view:
            try:
                count = os.preadv(self._descriptors[0], [view], self._start + offset)
            except OSError as error:
                raise GenerationError(f"Cannot read {self.path}: {error.strerror}.") from error
            if not count:
                raise GenerationError(f"{self.path} has been cut short. The next start rebuilds it.")
            view, offset = view[count:], offset + count

    def _begin(self, partial: Path, memory: Tensor) -> None:
        if self.path.exists():
            self._open(self.path, os.O_RDONLY)
            if (problem := self._problem(memory.numpy().data)) is None:
                self.is_whole = True
                return
            logger.warning("%s %s, and is being rebuilt.", self.path, problem)
            _close(self._descriptors)
            self.path.unlink()  # a process that still reads it keeps its own
        partial.unlink(missing_ok=True)
        if (free_bytes := shutil.disk_usage(self.path.parent).free) < self._nbytes:
            raise OSError(errno.ENOSPC, f"only {format_size(free_bytes)} is free")
        self._open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def _finish(self, partial: Path) -> None:
        if self.is_whole:
            return
        with partial.open("r+b") as file:
            file.write(self._identity + struct.pack(f"<{len(self.places)}I", *self._checksums))
            file.flush()
            os.fsync(file.fileno())
        partial.rename(self.path)

    def _problem(self, view: memoryview) -> str | None:
        with self.path.open("rb") as file:
            identity, table = file.read(len(self._identity)), file.read(4 * len(self.places))
        if identity.startswith(MAGIC) and identity != self._identity:
            return "is for other weights, another plan or another version"
        if identity != self._identity or self.path.stat().st_size != self._nbytes:
            return "is damaged"
        for place, (checksum,) in zip(self.places.values(), struct.iter_unpack("<I", table), strict=True):
            try:
                self.read(place.start, view[: round_up(len(place), PAGE_BYTES)])
            except GenerationError:
                return "cannot be read"
            if crc32(view[: len(place)]) != checksum:
                return "is damaged"
        return None

    def _open(self, path: Path, flags: int) -> None:
        self._descriptors.append(descriptor := os.open(path, flags, 0o644))
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        except (OSError, AttributeError):
            logger.warning("%s has no direct I/O, so tiles pass through the page cache.", path.parent)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlanError(
                f"Cannot keep {format_size(self._nbytes)} of weights in {self.path.parent}: "
                f"{error.strerror}. Name another folder with --disk-cache."
            ) from error


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
