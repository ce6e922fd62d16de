"""What weights are read from: a checkpoint, or synthetic ones."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from engine.core.spec import Part, Weight

Progress = Callable[..., Any]
"""Makes a progress bar: `tqdm`, or anything called like it."""


class WeightSource(Protocol):
    @property
    def revision(self) -> str:
        """Differs between versions of a model."""

    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        """Fill `out`, on any device and in any float type, with the part's rows from `first_row` on."""


def read_rows(source: WeightSource, weight: Weight, first_row: int, out: Tensor) -> None:
    """Fill `out` with rows of the weight, which may come from several parts."""
    part_start = 0
    for part in weight.parts:
        low, high = max(first_row, part_start), min(first_row + len(out), part_start + part.shape[0])
        if low < high:
            source.read(part, low - part_start, out[low - first_row : high - first_row])
        part_start += part.shape[0]
