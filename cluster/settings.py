"""What an operator may choose about queueing, latency and access."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from engine.core.spelling import Settings

KEY_VARIABLE = "HEADRACE_API_KEY"

_UNIT_S = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", value.strip())
    if match is None or match[2] not in _UNIT_S:
        raise ValueError(f"{value!r} is not a duration; write it like 250ms, 30s or 5m")
    return float(match[1]) * _UNIT_S[match[2]]


Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
"""In seconds. Text may carry a unit."""


class ClusterSettings(Settings):
    max_itl: Duration | None = None
    """The target gap between a stream's tokens. Default: what the plan's chunk size gives."""
    max_queue: int = Field(default=256, ge=0)
    """Requests that may wait at each ingress."""
    queue_timeout: Duration = 60
    hang_timeout: Duration | None = None
    """How long one pass may take. Default: 20 times the slowest predicted, and at least 30 s."""


def _several(value: object) -> object:
    """Text may hold several, between commas."""
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        return value
    return [each.strip() for text in texts for each in text.split(",")]


def _key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise ValueError(f"{origin!r} is not an origin; write it like https://chat.example.com, or as *")
    return origin


class ApiSettings(Settings):
    api_key: Annotated[tuple[Annotated[SecretStr, AfterValidator(_key)], ...], BeforeValidator(_several)] = ()
    cors_origin: Annotated[
        tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_several)
    ] = ()
    heartbeat: Duration = 10
    """The longest silence in a stream."""
