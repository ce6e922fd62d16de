"""Weights by name. Callers never learn whether one is resident or streams, nor how it is stored."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from engine.core.quantisation import QuantScheme
from engine.core.spec import EMBEDDING
from engine.core.tile import Tile
from engine.device.base import Device
from engine.device.packed import Packed
from engine.device.quantised import Quantised
from engine.weights.arena import HostArena, planes_in
from engine.weights.experts import Experts
from engine.weights.ring import Ring


@dataclass(frozen=True, slots=True)
class Matrix:
    """A raw or quantised matrix is one plane, and has no index or escapes."""

    planes: tuple[Tensor, ...]
    """Those that are resident for every row."""
    tiles: list[tuple[Tile, tuple[Tensor, ...]]]
    """If any of it streams: each tile, with its resident planes."""
    cut_rows: int
    index: Tensor | None
    escapes: Tensor | None
    bias: Tensor | None
    scheme: QuantScheme | None
    columns: int


@dataclass(frozen=True, slots=True)
class WeightStore:
    device: Device
    host: HostArena
    ring: Ring
    embedding: Tensor
    matrices: Mapping[str, Matrix]
    vectors: Mapping[str, Tensor]
    unpacked: Tensor
    """Where packed or quantised rows are unpacked for a product that cannot read planes."""
    stored: torch.dtype
    experts: Experts | None

    def top_planes(self, tiles: Iterable[Tile], device: Device, unpacked: Tensor) -> "WeightStore":
        """The draft: the same memory, with each matrix read only as far as its one tile here says."""
        matrices = {}
        for tile in tiles:
            matrix = self.matrices[tile.matrix]
            planes = matrix.planes[: len(tile.widths)]
            matrices[tile.matrix] = replace(matrix, planes=planes, tiles=[], escapes=None)
        ring = Ring(device, self.host, [], [])
        return replace(self, device=device, ring=ring, matrices=matrices, unpacked=unpacked)

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        if self.host.is_pinned(EMBEDDING):
            self.device.ops.gather_rows(self.embedding, tokens, out)
        else:
            self.device.outside_graph(partial(self.device.ops.gather_on_host, self.embedding, tokens, out))

    def multiply(self, name: str, x: Tensor, out: Tensor) -> None:
        """out = x @ matrix.T + bias"""
        matrix = self.matrices[name]
        if matrix.tiles:
            self.device.outside_graph(partial(self._multiply_tiles, matrix, x, out))
        else:
            self._multiply_rows(matrix, 0, matrix.planes, x, out)

    def plain_rows(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """An exact matrix's values, a cut at a time with its first row. Each lasts until the next."""
        matrix = self.matrices[name]
        for first_row, planes in self._leased(matrix) if matrix.tiles else [(0, matrix.planes)]:
            for first in range(0, len(planes[0]), matrix.cut_rows):
                cut = slice(first, min(first + matrix.cut_rows, len(planes[0])))
                if matrix.index is None:
                    yield first_row + first, planes[0][cut]
                    continue
                weight = Packed(planes, matrix.index[first_row:], matrix.escapes, self.stored).rows(cut)
                values = self.unpacked[: prod(weight.shape)].view(weight.shape)
                self.device.ops.unpack(weight, values)
                yield first_row + first, values

    def _multiply_tiles(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        for first_row, planes in self._leased(matrix):
            self._multiply_rows(matrix, first_row, planes, x, out)

    def _leased(self, matrix: Matrix) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        """Each tile's first row and all its planes, for compute queued before the next is asked for."""
        for tile, planes in matrix.tiles:
            if not tile.streamed:
                yield tile.first_row, planes
                continue
            with self.ring.lease(tile) as slot:
                yield (
                    tile.first_row,
                    planes + planes_in(tile, slot, self.unpacked.dtype, tile.resident_planes),
                )

    def _multiply_rows(
        self, matrix: Matrix, first_row: int, planes: tuple[Tensor, ...], x: Tensor, out: Tensor
    ) -> None:
        ops, rows, bias, index = self.device.ops, len(planes[0]), matrix.bias, matrix.index
        if rows < out.shape[1]:
            out = out.narrow(1, first_row, rows)
            bias = None if bias is None else bias.narrow(0, first_row, rows)
            index = None if index is None else index.narrow(0, first_row, rows + 1)
        if index is not None:
            weight = Packed(planes, index, matrix.escapes, self.stored)
            ops.linear_packed(x, weight, bias, out, self.unpacked, matrix.cut_rows)
        elif matrix.scheme:
            quantised = Quantised(planes[0], matrix.scheme, matrix.columns)
            ops.linear_packed(x, quantised, bias, out, self.unpacked, matrix.cut_rows)
        elif rows <= matrix.cut_rows or ops.ignores_tiling(x):
            ops.linear(x, planes[0], bias, out)
        else:
            for first in range(0, rows, matrix.cut_rows):
                cut = slice(first, first + matrix.cut_rows)
                ops.linear(x, planes[0][cut], None if bias is None else bias[cut], out[:, cut])
