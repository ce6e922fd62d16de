"""Detects a user's module that shadows one of Headrace's packages, whose names are common."""

from importlib.util import find_spec
from pathlib import Path

_INSTALL_FOLDER = Path(__file__).resolve().parent.parent
_PACKAGES = ("engine", "cluster", "deployments")


def check_packages_are_not_shadowed() -> None:
    """Raises an ImportError that names the user's file, in place of a confusing one later."""
    for package in _PACKAGES:
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            continue
        if Path(spec.origin).resolve().parent != _INSTALL_FOLDER / package:
            raise ImportError(
                f"{spec.origin} hides Headrace's own `{package}` package. Rename it, or move it aside."
            )
