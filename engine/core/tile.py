"""A tile: the rows of a matrix that are placed and copied together."""

from dataclasses import dataclass, field

from engine.core.formats.base import WeightFormat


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

    # The planner reads these many thousands of times, so they are computed once.
    plane_bytes: tuple[int, ...] = field(init=False, compare=False, repr=False)
    nbytes: int = field(init=False, compare=False, repr=False)
    streamed_bytes: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        plane_bytes = tuple([self.rows * nbytes for nbytes in self.format.plane_row_bytes(self.columns)])
        object.__setattr__(self, "plane_bytes", plane_bytes)
        object.__setattr__(self, "nbytes", sum(plane_bytes))
        object.__setattr__(self, "streamed_bytes", sum(plane_bytes[self.num_resident_planes :]))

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
    def read_bytes(self) -> int:
        """What a matmul reads: all the planes, and any scales that lie outside them."""
        return self.nbytes + self.format.scale_bytes(self.rows, self.columns)

    @property
    def is_streamed(self) -> bool:
        """Whether any of its planes streams."""
        return self.streamed_bytes > 0

    def with_resident_planes(self, num_resident_planes: int) -> "Tile":
        if num_resident_planes == self.num_resident_planes:
            return self
        return self._with(self.format, num_resident_planes)

    def with_format(self, weight_format: WeightFormat) -> "Tile":
        """Returns the same rows in another format: all resident, or all streamed if any were."""
        num_resident_planes = 0 if self.is_streamed else weight_format.num_planes
        return self._with(weight_format, num_resident_planes)

    def _with(self, weight_format: WeightFormat, num_resident_planes: int) -> "Tile":
        # `dataclasses.replace` would take twice as long.
        return Tile(
            matrix=self.matrix,
            layer=self.layer,
            first_row=self.first_row,
            rows=self.rows,
            columns=self.columns,
            matmul_rows=self.matmul_rows,
            format=weight_format,
            num_resident_planes=num_resident_planes,
        )
