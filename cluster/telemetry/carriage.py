"""The record of one transfer of KV between replicas."""

from dataclasses import dataclass
from time import time
from typing import Literal, Self

from opentelemetry.util.types import AttributeValue

from engine.core.plan import BLOCK_TOKENS

Purpose = Literal["fetch", "hand_over", "drain"]


@dataclass(slots=True)
class Carriage:
    purpose: Purpose
    source: str
    target: str
    start_s: float
    """Unix time."""
    end_s: float = 0
    blocks: int = 0
    nbytes: int = 0
    failure: str | None = None

    def ended(self, failure: str | None) -> Self:
        self.end_s, self.failure = time(), failure
        return self

    @property
    def facts(self) -> dict[str, AttributeValue]:
        """For its span."""
        return {
            "purpose": self.purpose,
            "source": self.source,
            "replica": self.target,
            "tokens": self.blocks * BLOCK_TOKENS,
            "bytes": self.nbytes,
            **({"failure": self.failure} if self.failure else {}),
        }
