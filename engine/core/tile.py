"""A tile: the rows of a matrix that are placed and copied together."""

from dataclasses import dataclass

from engine.core.quantisation import QuantScheme


@dataclass(frozen=True, slots=True)
class Tile:
    """Consecutive rows of a matrix: the unit that is placed and copied."""

    matrix: str
    layer: int | None
    first_row: int
    rows: int
    columns: int
    cut_rows: int
    """How many rows cuBLAS multiplies by at a time. A tile starts at a multiple of this."""
    widths: tuple[int, ...]
    """The bits that each plane holds of a weight, from the top. A raw or quantised tile is one plane."""
    resident_planes: int
    """The rest stream, in one copy."""
    scheme: QuantScheme | None = None

    @property
    def weights(self) -> int:
        return self.rows * self.columns

    @property
    def bits(self) -> int:
        return sum(self.widths)

    @property
    def resident_bits(self) -> int:
        return sum(self.widths[: self.resident_planes])

    @property
    def cut_weights(self) -> int:
        return self.cut_rows * self.columns

    @property
    def packed(self) -> bool:
        return len(self.widths) > 1

    @property
    def raw(self) -> bool:
        return not (self.packed or self.scheme)

    @property
    def streamed(self) -> bool:
        return self.resident_planes < len(self.widths)

    @property
    def plane_bytes(self) -> list[int]:
        if self.scheme:
            return [self.nbytes]
        return [self.weights * width // 8 for width in self.widths]

    @property
    def nbytes(self) -> int:
        return (
            self.rows * self.scheme.row_bytes(self.columns) if self.scheme else self.weights * self.bits // 8
        )

    @property
    def streamed_bytes(self) -> int:
        if self.scheme:
            return self.streamed * self.nbytes
        return self.weights * sum(self.widths[self.resident_planes :]) // 8

    @property
    def name(self) -> str:
        return f"{self.matrix}[{self.first_row}:{self.first_row + self.rows}]"
