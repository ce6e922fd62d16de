"""How a checkpoint was quantised by its makers."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from engine.core.formats.quantised import CodeType

Packing = Literal["floats", "awq", "gptq", "pack-quantized", "int-quantized"]
"""Which tensors hold a matrix's codes and scales, and in what order. The last two are compressed-tensors'."""

ZeroPoints = Literal["stored", "symmetric", "field_minus_one", "word_minus_ones"]
"""How a checkpoint's `qzeros` give its zero points.

- `stored`: each field is a zero point.
- `symmetric`: every zero point is the middle code, whichever convention wrote the fields.
- `field_minus_one`: each field is one less than its zero point, as AutoGPTQ writes it.
- `word_minus_ones`: GPTQModel up to 7.7 subtracts those ones from the packed word, so a zero
  point of 0 borrows from the next field.
"""


@dataclass(frozen=True, slots=True)
class StoredFormat:
    """How the checkpoint holds one quantised matrix."""

    packing: Packing
    kind: CodeType
    group: int
    """The number of columns that share a scale, or 0 for a whole row."""
    block_rows: int = 1
    """The number of rows that share a scale."""
    zeros: ZeroPoints = "stored"
    has_scattered_groups: bool = False
    """Whether a tensor names each column's group, as with GPTQ's `desc_act`."""


class QuantRule(NamedTuple):
    pattern: str
    """A regular expression for the start of a module's name."""
    format: StoredFormat | None
    """None leaves the module unquantised."""


@dataclass(frozen=True, slots=True)
class QuantConfig:
    method: str
    rules: tuple[QuantRule, ...]
    """The first that matches a module applies. A module that none matches is unquantised."""

    @property
    def formats(self) -> list[StoredFormat]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format))

    def format_of(self, tensor_name: str) -> StoredFormat | None:
        module = tensor_name.removesuffix(".weight")
        # These are the module's names in a text model, and in the two layouts of multimodal ones.
        names = (module, module.replace("model.", "model.language_model.", 1), f"language_model.{module}")
        for rule in self.rules:
            if any(re.match(rule.pattern, name) for name in names):
                return rule.format
        return None
