"""Headrace's other packages have common names, which a user's own modules can hide."""

from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent


def check() -> None:
    for name in ("engine", "cluster", "deployments"):
        spec = find_spec(name)
        if (
            spec is not None
            and spec.origin is not None
            and Path(spec.origin).resolve().parent != _ROOT / name
        ):
            raise ImportError(
                f"{spec.origin} hides Headrace's own `{name}` package. Rename it, or move it aside."
            )
