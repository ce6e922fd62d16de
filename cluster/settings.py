"""What an operator may choose about queueing and latency."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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


class ClusterSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_itl: Duration | None = None
    """The target gap between a stream's tokens. Default: what the plan's chunk size gives."""
    max_queue: int = Field(default=256, ge=0)
    """Requests that may wait at each ingress."""
    queue_timeout: Duration = 60
    hang_timeout: Duration | None = None
    """How long one pass may take. Default: 20 times the slowest predicted, and at least 30 s."""
