"""The interface between the ops and any weight format other than raw."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from engine.core.formats.base import WeightFormat, max_slice_weights
from engine.core.formats.packed import BAND_ROWS


class EncodedWeight(ABC):
    """Some rows of a matrix that must be unpacked, by a kernel or by torch, to be multiplied.

    This is only a view of memory. In a view of the expert cache, each plane has a first axis
    over the cache's slots.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def format(self) -> WeightFormat: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns."""

    @abstractmethod
    def rows(self, rows: slice) -> Self:
        """Returns a view of some of the rows."""

    @abstractmethod
    def expert(self, expert: int, slot: int) -> Self:
        """Returns one expert's matrix, from a view of the expert cache."""

    @abstractmethod
    def unpack(self, out: Tensor) -> None:
        """Writes the weights' values to `out`, in plain torch."""


def rows_per_slice(num_columns: int, on_cpu: bool) -> int:
    """Returns how many rows torch can convert with small temporaries, in whole bands."""
    num_bands = max_slice_weights(on_cpu) // num_columns // BAND_ROWS
    return max(num_bands, 1) * BAND_ROWS


def row_slices(values: Tensor) -> Iterator[slice]:
    """Divides a matrix into slices that torch can convert with small temporaries."""
    num_rows, num_columns = values.shape
    slice_rows = rows_per_slice(num_columns, on_cpu=values.is_cpu)
    for start in range(0, num_rows, slice_rows):
        yield slice(start, min(start + slice_rows, num_rows))
