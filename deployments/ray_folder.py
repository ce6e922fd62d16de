"""The folder for the logs and sockets of a private Ray, which only its user may enter.

Ray opens every folder that it makes to all users, for writing too, so they must lie inside a closed one.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from engine.core.errors import HeadraceError
from engine.core.sizes import MiB, format_size

_PREFIX = "ray-"
# A socket's path may have 107 bytes. Our folder adds 13 to its parent's, and Ray up to 68.
_MAX_PARENT_BYTES = 26
_MIN_FREE_BYTES = 16 * MiB
_REMEDY = "Set RAY_TMPDIR to another folder."


def check_temp_folder() -> None:
    """Raises if Ray could not write its files."""
    parent = _parent()
    if len(os.fsencode(parent)) > _MAX_PARENT_BYTES:
        raise HeadraceError(
            f"RAY_TMPDIR is too long for Ray's sockets. Give a path of at most {_MAX_PARENT_BYTES} bytes."
        )
    try:
        parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(prefix=_PREFIX, dir=parent).cleanup()
    except OSError as error:
        raise HeadraceError(f"Ray cannot write its logs in {parent}: {error.strerror}. {_REMEDY}") from error
    free_bytes = shutil.disk_usage(parent).free
    if free_bytes < _MIN_FREE_BYTES:
        raise HeadraceError(
            f"Ray needs {format_size(_MIN_FREE_BYTES)} for its logs, and {parent} has only "
            f"{format_size(free_bytes)} free. {_REMEDY}"
        )


def make_ray_folder() -> str:
    """Its name is random, so no other user can have made it first."""
    check_temp_folder()
    return mkdtemp(prefix=_PREFIX, dir=_parent())


def _parent() -> Path:
    if chosen := os.environ.get("RAY_TMPDIR"):
        return Path(chosen).absolute()
    general = Path(os.environ.get("TMPDIR") or "/tmp").absolute()
    return general if len(os.fsencode(general)) <= _MAX_PARENT_BYTES else Path("/tmp")
