"""A tile: the rows of a matrix that are placed and copied together."""

from dataclasses import dataclass, replace

from engine.core.formats.base import WeightFormat
from engine.core.formats.quantised import QuantScheme


@dataclass(frozen=True, slots=True)
class Tile:
    """Consecutive rows of a matrix. Its first planes are resident, and the rest stream."""

    matrix: str
    layer: int | None
    first_row: int
    rows: int
    columns: int
    matmul_rows: int
    """How many rows one cuBLAS call multiplies by. A tile starts at a multiple of this."""
    format: WeightFormat
    num_resident_planes: int
    """The other planes stream together, in one copy."""

    @property
    def name(self) -> str:
        return f"{self.matrix}[{self.first_row}:{self.first_row + self.rows}]"

    @property
    def num_weights(self) -> int:
        return self.rows * self.columns

    @property
    def matmul_weights(self) -> int:
        """How many weights one cuBLAS call multiplies by, and so are unpacked at a time."""
        return self.matmul_rows * self.columns

    @property
    def resident_bits(self) -> int:
        """How many bits of each weight are resident."""
        return sum(self.format.plane_bits[: self.num_resident_planes])

    @property
    def is_streamed(self) -> bool:
        """Whether any of its planes streams."""
        return self.num_resident_planes < len(self.format.plane_bits)

    @property
    def plane_bytes(self) -> list[int]:
        return [self.rows * nbytes for nbytes in self.format.plane_row_bytes(self.columns)]

    @property
    def nbytes(self) -> int:
        return self.rows * sum(self.format.plane_row_bytes(self.columns))

    @property
    def streamed_bytes(self) -> int:
        row_bytes = self.format.plane_row_bytes(self.columns)
        return self.rows * sum(row_bytes[self.num_resident_planes :])

    def with_format(self, weight_format: WeightFormat) -> "Tile":
        """Returns the same rows in another format: all resident, or all streamed if any were."""
        num_resident_planes = 0 if self.is_streamed else weight_format.num_planes
        return replace(self, format=weight_format, num_resident_planes=num_resident_planes)

    # Callers are moving away from the names below.

    weights = num_weights
    cut_weights = matmul_weights
    streamed = is_streamed

    @property
    def cut_rows(self) -> int:
        return self.matmul_rows

    @property
    def resident_planes(self) -> int:
        return self.num_resident_planes

    @property
    def widths(self) -> tuple[int, ...]:
        return self.format.plane_bits

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def packed(self) -> bool:
        return self.format.is_packed

    @property
    def raw(self) -> bool:
        return self.format.is_raw

    @property
    def scheme(self) -> QuantScheme | None:
        return self.format if isinstance(self.format, QuantScheme) else None
