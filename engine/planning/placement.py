"""Cuts matrices into tiles, and chooses which of their planes stream."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from engine.core.formats.packed import PackedFormat
from engine.core.formats.raw import RawFormat
from engine.core.planes import MAX_DRAFT_BITS, MIN_DRAFT_BITS, NARROW_BITS
from engine.core.sizes import MiB, round_up
from engine.core.spec import HEAD, ModelSpec, Weight
from engine.core.tile import Tile

TILE_BYTES = 64 * MiB
"""The smallest copy that runs at the link's full speed."""

# Keeps tiles aligned for tensor cores, and adjacent in the device arena without padding.
_ROW_MULTIPLE = 128


def cut_tiles(spec: ModelSpec, item_bytes: int, tile_bytes: int) -> tuple[Tile, ...]:
    """Near-equal tiles of each matrix, all resident and none packed.

    The cuts depend on the model alone. cuBLAS rounds differently for different shapes, so only then do
    streamed and resident weights give the same bits.
    """
    largest_bytes = max(matrix.rows * matrix.columns for matrix in spec.matrices[:-1]) * item_bytes
    limit_bytes = min(tile_bytes, largest_bytes)
    return tuple(tile for matrix in spec.matrices for tile in cut(matrix, item_bytes, limit_bytes))


def cut(matrix: Weight, item_bytes: int, limit_bytes: int) -> Iterator[Tile]:
    """The limit is for a tile's values, even if it is quantised."""
    row_bytes, rows, scheme = matrix.columns * item_bytes, matrix.rows, matrix.scheme
    if rows * row_bytes > limit_bytes:
        max_rows = max(limit_bytes // row_bytes // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
        pieces = -(-rows // max_rows)
        rows = round_up(-(-rows // pieces), _ROW_MULTIPLE)
    for first in range(0, matrix.rows, rows):
        shape = min(rows, matrix.rows - first), matrix.columns
        yield Tile(matrix.name, matrix.layer, first, *shape, rows, scheme or RawFormat(item_bytes), 1)


def pack_tiles(tiles: tuple[Tile, ...], bits: Mapping[str, int]) -> tuple[Tile, ...]:
    """Pack the raw tiles of these matrices into so many bits, where they are."""

    def packed(tile: Tile) -> Tile:
        return tile.with_format(PackedFormat(bits[tile.matrix]))

    return tuple(packed(tile) if tile.matrix in bits else tile for tile in tiles)


def stream_layers(tiles: tuple[Tile, ...], layers: int, streamed: int) -> tuple[Tile, ...]:
    """Stream whole layers, evenly spaced."""
    chosen = {(2 * index + 1) * layers // (2 * streamed) for index in range(streamed)}
    return tuple(replace(tile, num_resident_planes=0) if tile.layer in chosen else tile for tile in tiles)


def stream_planes(tiles: tuple[Tile, ...], among: Collection[str], nbytes: int) -> tuple[Tile, ...]:
    """Stream at least `nbytes` of the named matrices, or all of them."""
    return _join(_lower(tiles, among, nbytes, by_matrix=False))


def evict_planes(tiles: tuple[Tile, ...], nbytes: int) -> tuple[Tile, ...]:
    """Stream at least `nbytes` more of the same tiles, or all.

    What is resident of a matrix's plane is one byte range, so it goes as a whole.
    """
    return tuple(_lower(tiles, {tile.matrix for tile in tiles}, nbytes, by_matrix=True))


def _lower(tiles: tuple[Tile, ...], among: Collection[str], nbytes: int, by_matrix: bool) -> list[Tile]:
    """The lowest planes go first. A raw tile is one plane, so it goes last, and until then serves a draft."""
    placed = list(tiles)
    while nbytes > 0:
        left = {i: t for i, t in enumerate(placed) if t.matrix in among and t.resident_planes}
        if not left:
            break
        # A quantised model has planes only in its head, whose copies would all come at the end of a pass.
        left = {index: tile for index, tile in left.items() if tile.scheme} or left
        bits = max(map(_bits_without_lowest, left.values()))
        due = {index: tile for index, tile in left.items() if _bits_without_lowest(tile) == bits}
        narrows_draft = MIN_DRAFT_BITS <= bits < MAX_DRAFT_BITS
        for index in _fewest_matrices(due, nbytes) if narrows_draft else _evenly(due, nbytes, by_matrix):
            nbytes -= _lowest_bytes(placed[index])
            placed[index] = replace(placed[index], num_resident_planes=placed[index].resident_planes - 1)
    return placed


def _bits_without_lowest(tile: Tile) -> int:
    return sum(tile.widths[: tile.resident_planes - 1])


def _lowest_bytes(tile: Tile) -> int:
    return tile.plane_bytes[tile.resident_planes - 1]


def _evenly(tiles: Mapping[int, Tile], nbytes: int, by_matrix: bool) -> Iterator[int]:
    """A steady share of the bytes passed so far, so that the link never runs dry."""
    total_bytes = sum(map(_lowest_bytes, tiles.values()))
    passed_bytes = chosen_bytes = 0
    for _, group in groupby(tiles, key=lambda index: tiles[index].matrix if by_matrix else index):
        indices = list(group)
        own_bytes = sum(_lowest_bytes(tiles[index]) for index in indices)
        passed_bytes += own_bytes
        if chosen_bytes * total_bytes < nbytes * passed_bytes:
            chosen_bytes += own_bytes
            yield from indices


def _fewest_matrices(tiles: Mapping[int, Tile], nbytes: int) -> Iterator[int]:
    """A draft reads a matrix at one width, so whole ones give way: the largest first, and the head last."""
    matrices = [list(group) for _, group in groupby(tiles, key=lambda index: tiles[index].matrix)]
    matrices.sort(key=lambda each: (tiles[each[0]].matrix == HEAD, -sum(tiles[i].weights for i in each)))
    for indices in matrices:
        if nbytes > 0:
            nbytes -= sum(_lowest_bytes(tiles[index]) for index in indices)
            yield from indices


def _join(tiles: Iterable[Tile]) -> tuple[Tile, ...]:
    """Make one tile of neighbours that stream only a few planes, since each copy has a fixed cost."""
    joined: list[Tile] = []
    for tile in tiles:
        last = joined[-1] if joined else None
        if (
            last is not None
            and tile.streamed
            and (last.matrix, last.resident_planes) == (tile.matrix, tile.resident_planes)
            and last.streamed_bytes + tile.streamed_bytes <= tile.cut_weights * NARROW_BITS // 8
        ):
            joined[-1] = replace(last, rows=last.rows + tile.rows)
        else:
            joined.append(tile)
    return tuple(joined)


def top_planes(tiles: tuple[Tile, ...]) -> tuple[Tile, ...] | None:
    """Each matrix as a draft reads it, in one tile. None if too little of some matrix is resident."""
    drafts = []
    for _, group in groupby(tiles, key=lambda tile: tile.matrix):
        each = list(group)
        draft = each[0].format.draft_format(min(tile.num_resident_planes for tile in each))
        if draft is None:
            return None
        rows = sum(tile.rows for tile in each)
        drafts.append(replace(each[0], rows=rows, format=draft, num_resident_planes=draft.num_planes))
    return tuple(drafts) if any(tile.packed for tile in drafts) else None
