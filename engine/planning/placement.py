"""Cuts matrices into tiles, chooses which of them stream, and lays those out in host RAM."""

from collections.abc import Collection
from dataclasses import replace

from engine.core.plan import Manifest, Tile
from engine.core.sizes import PAGE_BYTES, GiB, MiB, round_up
from engine.core.spec import EMBEDDING, HEAD, ModelSpec

TILE_BYTES = 64 * MiB
"""The smallest copy that runs at the link's full speed."""

# Keeps tiles aligned for tensor cores, and adjacent in the device arena without padding.
_ROW_MULTIPLE = 128
_REGION_BYTES = GiB


def cut_tiles(spec: ModelSpec, item_bytes: int, tile_bytes: int) -> tuple[Tile, ...]:
    """Near-equal tiles of each matrix, all resident.

    The cuts depend on the model alone. cuBLAS rounds differently for different shapes, so only then do
    streamed and resident weights give the same bits.
    """
    largest_bytes = max(matrix.rows * matrix.columns for matrix in spec.matrices[:-1]) * item_bytes
    limit_bytes = min(tile_bytes, largest_bytes)
    tiles = []
    for matrix in spec.matrices:
        row_bytes = matrix.columns * item_bytes
        rows = matrix.rows
        if rows * row_bytes > limit_bytes:
            most_rows = max(limit_bytes // row_bytes // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
            pieces = -(-rows // most_rows)
            rows = round_up(-(-rows // pieces), _ROW_MULTIPLE)
        for first in range(0, matrix.rows, rows):
            count = min(rows, matrix.rows - first)
            tiles.append(Tile(matrix.name, matrix.layer, first, count, count * row_bytes))
    return tuple(tiles)


def stream_layers(tiles: tuple[Tile, ...], layers: int, streamed: int) -> tuple[Tile, ...]:
    """Stream whole layers, evenly spaced."""
    chosen = {(2 * index + 1) * layers // (2 * streamed) for index in range(streamed)}
    return tuple(replace(tile, streamed=tile.layer in chosen) for tile in tiles)


def stream_evenly(tiles: tuple[Tile, ...], among: Collection[str], nbytes: int) -> tuple[Tile, ...]:
    """Stream at least `nbytes` of the named matrices, at a steady share of the bytes passed so far."""
    total_bytes = sum(tile.nbytes for tile in tiles if tile.matrix in among)
    passed_bytes = chosen_bytes = 0
    placed = []
    for tile in tiles:
        if tile.matrix in among:
            passed_bytes += tile.nbytes
            if chosen_bytes * total_bytes < nbytes * passed_bytes:
                chosen_bytes += tile.nbytes
                tile = replace(tile, streamed=True)
        placed.append(tile)
    return tuple(placed)


def lay_out_host(spec: ModelSpec, item_bytes: int, tiles: tuple[Tile, ...]) -> Manifest:
    row_bytes = spec.hidden * item_bytes
    offsets = {EMBEDDING: 0}
    end = round_up(spec.vocabulary * row_bytes, PAGE_BYTES)
    starts = [0]
    for tile in tiles:
        if not tile.streamed:
            continue
        if tile.matrix == HEAD and spec.tied:
            offsets[tile.name] = tile.first_row * row_bytes  # a tied head streams out of the embedding
            continue
        if len(starts) == 1 or end - starts[-1] >= _REGION_BYTES:
            starts.append(end)
        offsets[tile.name] = end
        end += round_up(tile.nbytes, PAGE_BYTES)
    return Manifest(offsets, tuple(map(range, starts, [*starts[1:], end])))
