"""Raw weights: plain values in the compute type."""

from dataclasses import dataclass

from engine.core.formats.base import WeightFormat


@dataclass(frozen=True)
class RawFormat(WeightFormat):
    item_bytes: int
    """The size of the compute type."""

    is_raw = True

    @property
    def plane_bits(self) -> tuple[int, ...]:
        return (8 * self.item_bytes,)

    def plane_row_bytes(self, columns: int) -> tuple[int, ...]:
        return (columns * self.item_bytes,)

    def plane_dtype(self, compute_dtype: str) -> str:
        return compute_dtype
