"""The sizes of the lossy formats. `engine.device.quantised` has their layout."""

from dataclasses import dataclass
from math import gcd
from typing import Literal

from engine.core.sizes import round_up

Quantisation = Literal["int8", "fp8", "int4"]

GROUP_COLUMNS: dict[Quantisation, int] = {"int8": 128, "fp8": 128, "int4": 64}
"""How many weights share a scale, when they are quantised at load."""
LARGEST_FP8 = 448

_MIN_GROUP_COLUMNS, _MAX_GROUP_COLUMNS = 32, 128
_ROW_ALIGNMENT_BYTES = 16
_FUSED_TOKENS = 64


@dataclass(frozen=True, slots=True)
class QuantScheme:
    kind: Quantisation
    group: int
    """How many consecutive weights of a row share a scale."""

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    def row_bytes(self, columns: int) -> int:
        return round_up(columns * self.bits // 8 + 4 * columns // self.group, _ROW_ALIGNMENT_BYTES)


def scheme_for(kind: Quantisation, group: int, columns: int) -> QuantScheme | None:
    """Its groups divide both the row and the group given. None if they would be too short for the kernels."""
    group = gcd(group, columns, _MAX_GROUP_COLUMNS)
    return QuantScheme(kind, group) if group >= _MIN_GROUP_COLUMNS else None


def fuses_quantised(tokens: int, item_bytes: int) -> bool:
    """Whether the kernels multiply straight from the codes. Otherwise the weights are unpacked first."""
    return tokens <= _FUSED_TOKENS and item_bytes == 2
