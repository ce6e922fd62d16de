"""The cache's folder, which has an entry for each checkpoint. This module needs no torch.

An entry is a private folder, named after the checkpoint's digest. It holds a file for each matrix, and
small JSON records. Every file starts with `FILE_PREFIX`, is checksummed, and gets its name by a rename.
"""

import errno
import fcntl
import json
import os
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from engine.weights.cache.private_files import FOLDER_MODE, is_private, open_lock, open_private

MAGIC = b"HEADRACE CACHE\r\n"
VERSION = 4
"""Raise this whenever the same weights would be stored as other bytes."""
FILE_PREFIX = MAGIC + struct.pack("<I", VERSION)
ABOUT = "about"
"""The name of the record that says which model an entry is for. Every start writes it again."""

_ENTRY_PATTERN = "weights-" + "[0-9a-f]" * 32
_CHECKSUM_BYTES = 16


def cache_folder(setting: str | None) -> Path:
    """Returns the folder for this value of `--disk-cache`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace")
    return Path(setting or default).expanduser()


def canonical_name(model: str) -> str:
    """Returns a name for the model that is the same in every working directory."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def entries_in(folder: Path) -> list["Entry"]:
    """Returns this user's entries. The folder may hold other things too."""
    paths = sorted(folder.glob(_ENTRY_PATTERN))
    return [Entry(path) for path in paths if _is_own_folder(path)]


def partial_path(path: Path) -> Path:
    """Returns a new name under which to write the file."""
    return path.with_name(f"{path.name}.{uuid4().hex}.partial")


class Entry:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, checkpoint_digest: str, folder: Path) -> "Entry":
        return cls(folder / f"weights-{xxh3_128_hexdigest(checkpoint_digest.encode())}")

    def create(self) -> None:
        """Makes the entry's folder, unless it exists. Raises OSError."""
        self.path.parent.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        self.path.mkdir(FOLDER_MODE, exist_ok=True)
        if not _is_own_folder(self.path):
            raise OSError(errno.EPERM, f"{self.path.name} there is a link, or belongs to another user")
        if not is_private(self.path.stat()):
            self.path.chmod(FOLDER_MODE)

    @property
    def nbytes(self) -> int:
        total = 0
        for path in self.path.iterdir():
            # Another process may be renaming or removing files.
            with suppress(FileNotFoundError):
                total += path.lstat().st_size
        return total

    def read_record(self, name: str) -> Any:
        """Returns None if the record is missing, damaged, open to other users or of another version."""
        try:
            with os.fdopen(open_private(self.path / name, os.O_RDONLY), "rb") as file:
                header = file.read(len(FILE_PREFIX) + _CHECKSUM_BYTES)
                payload = file.read()
        except OSError:
            return None
        if header != FILE_PREFIX + xxh3_128_digest(payload):
            return None
        return json.loads(payload)

    def write_record(self, name: str, record: object) -> None:
        """Call it under the lock. Raises OSError."""
        payload = json.dumps(record).encode()
        partial = partial_path(self.path / name)
        try:
            with os.fdopen(open_private(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
                file.write(FILE_PREFIX + xxh3_128_digest(payload))
                file.write(payload)
            partial.rename(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Keeps other writers out. Readers need no lock. Without `wait`, it may raise BlockingIOError."""
        lock = self._take_lock(wait)
        try:
            # A writer that was killed leaves these behind.
            for partial in self.path.glob("*.partial"):
                partial.unlink()
            yield
        finally:
            os.close(lock)

    def remove(self) -> None:
        """Raises BlockingIOError while a start writes here. A server that has files open can go on."""
        with self.locked(wait=False):
            # A rename removes the entry in one step, so no start finds half of it.
            removed = self.path.rename(self.path.with_name(f"weights-{uuid4().hex}"))
            shutil.rmtree(removed)

    def _take_lock(self, wait: bool) -> int:
        """Another process may remove the entry at any time until this has the lock. It is then made again."""
        while True:
            self.create()
            lock = open_lock(self.path / "lock")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(lock), (self.path / "lock").stat()):
                        return lock
            except BaseException:
                os.close(lock)
                raise
            os.close(lock)


def _is_own_folder(path: Path) -> bool:
    try:
        return path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.geteuid()
    except FileNotFoundError:
        return False
