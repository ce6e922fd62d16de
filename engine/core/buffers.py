"""Describes the tensors in the device arena. The planner sizes them, and the runner allocates them."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, round_up

if TYPE_CHECKING:
    from engine.core.spec import Weight


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor in the device arena."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return round_up(prod(self.shape) * ITEM_BYTES[self.dtype], DEVICE_ALIGNMENT_BYTES)


OVERLAPPING_BUFFERS = ("delta_in", "gate_up", "expert_gate_up", "logits")
"""The largest buffers share their memory, since no two are in use at once."""


def vector_buffer(vector: "Weight", dtype: DType) -> Buffer:
    return Buffer(vector.shape, "float32" if vector.sensitive else dtype)
