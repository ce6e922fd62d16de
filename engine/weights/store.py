"""The decoder's view of the weights. It hides their format, and whether they are resident or stream."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from torch import Tensor

from engine.core.sizes import DType
from engine.core.spec import EMBEDDING
from engine.core.tile import Tile
from engine.device.base import Device
from engine.device.encoded import EncodedWeight
from engine.weights.arena import HostArena, view_planes
from engine.weights.experts import ExpertStore
from engine.weights.formats.base import WeightMethod
from engine.weights.ring import Ring


@dataclass(frozen=True, slots=True)
class PlacedTile:
    tile: Tile
    resident_planes: tuple[Tensor, ...]
    views: dict[int | None, Tensor | EncodedWeight] = field(default_factory=dict, init=False)
    """The tile as the ops take it, by the address of its ring slot. Making one takes as long as a launch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrix:
    method: WeightMethod
    planes: tuple[Tensor, ...]
    """The planes that are resident for every row."""
    tiles: list[PlacedTile]
    bias: Tensor | None

    @property
    def is_resident(self) -> bool:
        return len(self.planes) == self.tiles[0].tile.format.num_planes

    @property
    def matmul_rows(self) -> int:
        return self.tiles[0].tile.matmul_rows


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightStore:
    device: Device
    host: HostArena
    ring: Ring
    dtype: DType
    """The compute type."""
    embedding: Tensor
    """It stays in host RAM, since a pass reads only a row for each token."""
    matrices: Mapping[str, Matrix]
    vectors: Mapping[str, Tensor]
    experts: ExpertStore | None
    unpack_buffer: Tensor
    """Where packed or quantised rows are unpacked, if no kernel multiplies by them directly."""

    def for_draft(self, draft_tiles: Iterable[Tile], device: Device, unpack_buffer: Tensor) -> Self:
        """Returns a store over the same memory that reads only each matrix's top planes.

        `draft_tiles` has one tile for each matrix, whose format says how many planes to read.
        """
        matrices = {}
        for tile in draft_tiles:
            matrix = self.matrices[tile.matrix]
            planes = matrix.planes[: tile.format.num_planes]
            matrices[tile.matrix] = replace(
                matrix,
                method=matrix.method.for_draft(tile.format),
                planes=planes,
                tiles=[PlacedTile(tile, planes)],
            )
        return replace(
            self, device=device, ring=Ring(device, self.host), matrices=matrices, unpack_buffer=unpack_buffer
        )

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        ops = self.device.ops
        if self.host.is_pinned(EMBEDDING):
            ops.gather_rows(self.embedding, tokens, out)
        else:
            self.device.outside_graph(partial(ops.gather_on_host, self.embedding, tokens, out))

    def linear(self, name: str, x: Tensor, out: Tensor) -> None:
        """Writes `x @ matrix.T + bias` to `out`."""
        matrix = self.matrices[name]
        if matrix.is_resident:
            self._linear_rows(matrix, 0, matrix.method.view(matrix.planes), x, out)
        else:
            # A CUDA graph cannot capture the ring, whose slots differ from one pass to the next.
            self.device.outside_graph(partial(self._linear_by_tiles, matrix, x, out))

    def unpacked_rows(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Yields a matrix's values in slices, each with its first row. A slice is valid until the next."""
        matrix = self.matrices[name]
        tiles = (
            [(0, matrix.method.view(matrix.planes))] if matrix.is_resident else self._acquire_tiles(matrix)
        )
        for first_row, weight in tiles:
            slices = self.device.ops.unpacked_slices(weight, self.unpack_buffer, matrix.matmul_rows)
            for rows, values in slices:
                yield first_row + rows.start, values

    def _linear_by_tiles(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        for first_row, weight in self._acquire_tiles(matrix):
            self._linear_rows(matrix, first_row, weight, x, out)

    def _acquire_tiles(self, matrix: Matrix) -> Iterator[tuple[int, Tensor | EncodedWeight]]:
        """Yields each tile's first row and its weights. Queue its compute before taking the next."""
        for placed in matrix.tiles:
            if placed.tile.is_streamed:
                with self.ring.acquire(placed.tile) as slot:
                    yield placed.tile.first_row, self._view(matrix, placed, slot)
            else:
                yield placed.tile.first_row, self._view(matrix, placed, slot=None)

    def _view(self, matrix: Matrix, placed: PlacedTile, slot: Tensor | None) -> Tensor | EncodedWeight:
        tile = placed.tile
        address = None if slot is None else slot.data_ptr()
        if address not in placed.views:
            planes = placed.resident_planes
            if slot is not None:
                planes += view_planes(tile, slot, self.dtype, tile.num_resident_planes)
            placed.views[address] = matrix.method.view(planes, tile.first_row)
        return placed.views[address]

    def _linear_rows(
        self, matrix: Matrix, first_row: int, weight: Tensor | EncodedWeight, x: Tensor, out: Tensor
    ) -> None:
        """Computes the columns of `out` that belong to the rows in `weight`."""
        ops = self.device.ops
        num_rows = weight.shape[0]
        bias = matrix.bias
        if num_rows < out.shape[1]:
            out = out.narrow(1, first_row, num_rows)
            bias = None if bias is None else bias.narrow(0, first_row, num_rows)

        if isinstance(weight, EncodedWeight):
            ops.linear_encoded(x, weight, bias, out, self.unpack_buffer, matrix.matmul_rows)
        elif num_rows <= matrix.matmul_rows or ops.is_tile_invariant(x):
            ops.linear(x, weight, bias, out)
        else:
            # cuBLAS rounds differently for each shape. Giving it the same shapes whether a matrix is
            # resident or streams keeps the results independent of where the weights are.
            ops.linear_in_slices(x, weight, bias, out, matrix.matmul_rows)
