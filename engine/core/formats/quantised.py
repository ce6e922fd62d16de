"""The sizes of the quantised formats. `engine.device.quantised` has their layout."""

from dataclasses import dataclass
from math import gcd
from typing import Literal

from engine.core.formats.base import WeightFormat
from engine.core.sizes import round_up

Quantisation = Literal["int8", "fp8", "int4"]
"""What weights can be rounded to at load."""
CodeType = Quantisation | Literal["mxfp4", "nvfp4"]
"""What a checkpoint's codes can be."""

GROUP_COLUMNS: dict[Quantisation, int] = {"int8": 128, "fp8": 128, "int4": 64}
"""The group size of weights that are quantised at load."""
FP8_MAX = 448
"""The largest value of float8 e4m3."""

_MIN_GROUP_COLUMNS = 32
_MAX_GROUP_COLUMNS = 128
_SCALE_BYTES = 4
_ROW_ALIGNMENT_BYTES = 16

_MAX_FUSED_TOKENS = 64
# Fitted to a resident 14B in int4: the fused matmul takes this many clocks to dequantise a
# weight, and takes them again for every `_TOKENS_PER_UNPACK` tokens.
_UNPACK_CLOCKS_PER_WEIGHT = 0.12
_TOKENS_PER_UNPACK = 64


@dataclass(frozen=True)
class QuantScheme(WeightFormat):
    """Integer or FP8 codes with a scale for each group of weights, all in one plane."""

    kind: Quantisation
    group: int
    """The group size: how many consecutive weights of a row share a scale."""

    is_lossy = True

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def plane_bits(self) -> tuple[int, ...]:
        return (self.bits,)

    def row_bytes(self, columns: int) -> int:
        code_bytes = columns * self.bits // 8
        scale_bytes = _SCALE_BYTES * columns // self.group
        return round_up(code_bytes + scale_bytes, _ROW_ALIGNMENT_BYTES)

    def plane_row_bytes(self, columns: int) -> tuple[int, ...]:
        return (self.row_bytes(columns),)

    def plane_dtype(self, compute_dtype: str) -> str:
        return "uint8"

    def has_fused_matmul(self, num_tokens: int, columns: int, item_bytes: int) -> bool:
        return num_tokens <= _MAX_FUSED_TOKENS and item_bytes == 2

    def unpack_clocks(self, rows: int, columns: int, num_tokens: int) -> float:
        return rows * columns * _UNPACK_CLOCKS_PER_WEIGHT * (1 + num_tokens / _TOKENS_PER_UNPACK)


def scheme_for(kind: Quantisation, group: int, columns: int) -> QuantScheme | None:
    """Returns a scheme whose group size divides both `group` and `columns`.

    Returns None if such groups would be too short for the kernels.
    """
    group = gcd(group, columns, _MAX_GROUP_COLUMNS)
    if group < _MIN_GROUP_COLUMNS:
        return None
    return QuantScheme(kind, group)
