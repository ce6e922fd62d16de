"""Makes the folder for the logs and sockets of the local Ray instance.

Ray lets all users read and write every folder that it makes. Its folders must
therefore lie inside one that only this user can enter.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from engine.core.errors import HeadraceError
from engine.core.sizes import MiB, format_size

_FOLDER_PREFIX = "ray-"
# A Unix socket's path may have 107 bytes. Our folder adds 13 to its parent's path, and
# Ray adds up to 68 more.
_MAX_PARENT_PATH_BYTES = 26
_MIN_FREE_BYTES = 16 * MiB
_ADVICE = "Set RAY_TMPDIR to another folder."


def check_temp_folder() -> None:
    """Raises if Ray could not write its files."""
    parent = _choose_parent_folder()
    if _is_too_long_for_sockets(parent):
        raise HeadraceError(
            "RAY_TMPDIR is too long for Ray's sockets. "
            f"Give a path of at most {_MAX_PARENT_PATH_BYTES} bytes."
        )

    try:
        parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(prefix=_FOLDER_PREFIX, dir=parent).cleanup()
    except OSError as error:
        raise HeadraceError(f"Ray cannot write its logs in {parent}: {error.strerror}. {_ADVICE}") from error

    free_bytes = shutil.disk_usage(parent).free
    if free_bytes < _MIN_FREE_BYTES:
        raise HeadraceError(
            f"Ray needs {format_size(_MIN_FREE_BYTES)} for its logs, "
            f"and {parent} has only {format_size(free_bytes)} free. {_ADVICE}"
        )


def make_ray_folder() -> str:
    """Returns a new private folder. Its name is random, so no other user can have made it first."""
    check_temp_folder()
    return mkdtemp(prefix=_FOLDER_PREFIX, dir=_choose_parent_folder())


def _choose_parent_folder() -> Path:
    """Returns RAY_TMPDIR if it is set, else TMPDIR if that is short enough, else /tmp."""
    ray_tmpdir = os.environ.get("RAY_TMPDIR")
    if ray_tmpdir:
        return Path(ray_tmpdir).absolute()

    tmpdir = Path(os.environ.get("TMPDIR") or "/tmp").absolute()
    if _is_too_long_for_sockets(tmpdir):
        return Path("/tmp")
    return tmpdir


def _is_too_long_for_sockets(parent: Path) -> bool:
    return len(os.fsencode(parent)) > _MAX_PARENT_PATH_BYTES
