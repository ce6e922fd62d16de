"""How a checkpoint was quantised by its makers."""

from dataclasses import dataclass
from typing import Literal

from engine.core.formats.quantised import Quantisation

ZeroPoints = Literal["stored", "symmetric", "field_minus_one", "word_minus_ones"]
"""How a checkpoint's `qzeros` give its zero points.

- `stored`: each field is a zero point.
- `symmetric`: every zero point is the middle code, whichever convention wrote the fields.
- `field_minus_one`: each field is one less than its zero point, as AutoGPTQ writes it.
- `word_minus_ones`: GPTQModel up to 7.7 subtracts those ones from the packed word, so a zero
  point of 0 borrows from the next field.
"""


@dataclass(frozen=True, slots=True)
class QuantConfig:
    """How a checkpoint was quantised by its makers."""

    method: Literal["fp8", "awq", "gptq"]
    kind: Quantisation
    group: int
    """The number of columns that share a scale, or 0 for a whole row."""
    block_rows: int = 1
    """The number of rows that share a scale."""
    zeros: ZeroPoints = "stored"
    exponent_scales: bool = False
    """Whether each scale is a byte that holds a power of two, as in MXFP8."""
