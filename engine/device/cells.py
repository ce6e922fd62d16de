"""The lossless cell format: its layout, and its conversions in plain torch.

Cells. A group's grid is one byte. Its low five bits are a tiny float, the step, and its high three
bits say where zero lies. The group's range is 32 units long, and a unit is

    step * the row's scale * the column's scale

Zero is 9, 11, ... or 23 units from the range's start, which is the middle of a 4-bit cell. With
all planes, zero is an edge, so a weight's code gives its sign and the edges of its magnitude.

Indexes. The magnitudes that a type can hold are numbered from zero up, and those numbers are called
ordinals. A weight's index is its ordinal less the first in its cell. The cell's edges say how many
bits that takes, so no length is stored. Edges are products of a few bits each, and so are exact in
float32 on any device.

A group that no grid fits, such as one with NaN, is open. Its step is zero, and its indexes are ordinals.

Layout. A group is one word of each plane of codes, with its even columns in the low half and its odd
columns in the high half. The grids and those planes are [band, run, row in the band, group in the run],
where a band is 16 rows and a run is up to 16 groups, which lets a kernel read long stretches.

A row's indexes follow one another from a word's lowest bit up, and the next
row's start at the next word. Rows differ in length, so each `matmul_rows` rows share their room.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from engine.core.formats.cells import GROUP_COLUMNS, WORD_BITS, CellFormat, ValueType, run_groups
from engine.core.formats.packed import BAND_ROWS
from engine.device.encoded import EncodedWeight, row_slices

RANGE_BITS = 5
"""A group's range is 2**5 units long."""
FIRST_ZERO = 9
STEP_BITS = 5
_STEP_MASK = (1 << STEP_BITS) - 1
STEP_MANTISSA_BITS = 3
OPEN_STEP = 0
NUM_ORDINALS = 0x8000
"""A value's bits are its sign, at this bit, and its ordinal below that."""
FLOAT32_MANTISSA_BITS = 23
FLOAT32_ONE = 0x3F800000
MAX_QUANTISED_UNIT = 2.0**20
"""This keeps a unit finite if a quantised group's scale is zero."""
SHORT_UNIT_MASK = -(1 << 12)
"""A unit that is divided by a quantised group's scale is cut to 12 bits, which keeps the edges exact."""


class OrdinalCode(NamedTuple):
    """A magnitude times `root_scale` squared is a float32 whose bits, shifted right, are its ordinal."""

    root_scale: float
    shift: int


ORDINAL_CODES: dict[ValueType, OrdinalCode] = {
    "bfloat16": OrdinalCode(1.0, 16),
    "float16": OrdinalCode(2.0**-56, 13),
    "fp8": OrdinalCode(2.0**-60, 20),
    # The integers become subnormal, and so are evenly spaced.
    "int8": OrdinalCode(2.0**-68, 13),
}


@dataclass(frozen=True, slots=True)
class Cells(EncodedWeight):
    """Rows of a matrix in cells. The first of them is a multiple of the matrix's `matmul_rows`."""

    cell_format: CellFormat
    planes: tuple[Tensor, ...]
    """int32: the codes, any scales of quantised values, and the indexes. Draft weights have only codes."""
    grids: Tensor
    row_scales: Tensor
    column_scales: Tensor
    """float32 [column in the group, group]."""
    index_starts: Tensor
    """int32 [row]: the word at which the row's indexes start, within the room that it shares."""
    _slices: dict[tuple[int, int], Self] = field(default_factory=dict, init=False)

    @property
    def format(self) -> CellFormat:
        return self.cell_format

    @property
    def shape(self) -> tuple[int, int]:
        return self.planes[0].shape[0], self.column_scales.numel()

    @property
    def code_planes(self) -> tuple[Tensor, ...]:
        return self.planes[: self.cell_format.code_bits]

    @property
    def value_scales(self) -> Tensor | None:
        """float32 [row, scale]: what quantised values are multiplied by."""
        return self.planes[-2].view(torch.float32) if self.cell_format.scale_columns else None

    def rows(self, rows: slice) -> Self:
        # Every pass asks for the same slices, and slicing a dozen tensors takes as long as a launch.
        if (rows.start, rows.stop) not in self._slices:
            self._slices[rows.start, rows.stop] = replace(
                self,
                planes=tuple(plane[rows] for plane in self.planes),
                grids=self.grids[rows],
                row_scales=self.row_scales[rows],
                index_starts=self.index_starts[rows],
            )
        return self._slices[rows.start, rows.stop]

    def expert(self, expert: int, slot: int) -> Self:
        raise TypeError("experts are never held in cells")

    def unpack(self, out: Tensor) -> None:
        """Unless these are draft weights, they must not have more than `matmul_rows` rows."""
        for rows in row_slices(out):
            part = self.rows(rows)
            if self.cell_format.is_draft:
                values = _cell_middles(part)
            else:
                values = _rebuild(part, index_words=self.planes[-1].view(-1))
            out[rows] = values.flatten(1)


def by_group(matrix: Tensor) -> Tensor:
    """Views [row, column] as [row, group, column in the group]."""
    return matrix.view(len(matrix), -1, GROUP_COLUMNS)


def to_bands(by_row: Tensor) -> Tensor:
    """Puts [row, group] into the layout's order. The shape stays."""
    num_rows, num_groups = by_row.shape
    runs = by_row.view(num_rows // BAND_ROWS, BAND_ROWS, -1, run_groups(num_groups))
    return runs.transpose(1, 2).reshape(num_rows, num_groups)


def from_bands(banded: Tensor) -> Tensor:
    """Undoes `to_bands`, and returns [row, group, 1]."""
    num_rows, num_groups = banded.shape
    runs = banded.view(num_rows // BAND_ROWS, -1, BAND_ROWS, run_groups(num_groups))
    return runs.transpose(1, 2).contiguous().view(num_rows, num_groups, 1)


def scales_by_group(value_scales: Tensor, num_groups: int) -> Tensor:
    """Turns [row, scale] into [row, group, 1]."""
    return value_scales.repeat_interleave(num_groups // value_scales.shape[1], dim=1)[:, :, None]


def zeros_of(grids: Tensor) -> Tensor:
    """Returns how many units from the start of each group's range zero lies."""
    return FIRST_ZERO + 2 * (grids >> STEP_BITS)


def is_open(grids: Tensor) -> Tensor:
    return (grids & _STEP_MASK) == OPEN_STEP


def units_of(grids: Tensor, row_scales: Tensor, column_scales: Tensor, value_scales: Tensor | None) -> Tensor:
    """Returns each weight's unit. `grids` is int32 [row, group, 1]."""
    step_bits = (grids & _STEP_MASK) << (FLOAT32_MANTISSA_BITS - STEP_MANTISSA_BITS)
    steps = (step_bits + FLOAT32_ONE).view(torch.float32)
    units = steps * row_scales.view(-1, 1, 1)
    if value_scales is not None:
        units = units.div_(scales_by_group(value_scales, grids.shape[1]).abs()).clamp_(max=MAX_QUANTISED_UNIT)
        units = (units.view(torch.int32) & SHORT_UNIT_MASK).view(torch.float32)
    return units * column_scales.reshape(-1, GROUP_COLUMNS)


def ordinal_ranges(
    cells: Tensor, cell_widths: Tensor, grids: Tensor, value_type: ValueType
) -> tuple[Tensor, Tensor]:
    """Returns the first ordinal in each cell, and the first after it. `cells` counts outward from zero."""
    root_scale, shift = ORDINAL_CODES[value_type]

    def first_ordinals_from(edges: Tensor) -> Tensor:
        if root_scale != 1:
            edges.mul_(root_scale).mul_(root_scale)
        return edges.view(torch.int32).add_((1 << shift) - 1).bitwise_right_shift_(shift)

    inner_edges = cells * cell_widths
    outer_edges = inner_edges + cell_widths
    starts = first_ordinals_from(inner_edges)
    ends = first_ordinals_from(outer_edges).clamp_(max=NUM_ORDINALS)
    if (open_groups := is_open(grids)).any():
        starts.masked_fill_(open_groups, 0)
        ends.masked_fill_(open_groups, NUM_ORDINALS)
    return starts, ends


def index_lengths(starts: Tensor, ends: Tensor) -> Tensor:
    """Returns how many bits tell so many ordinals apart. It is the exponent of `2 * count - 1`."""
    as_floats = (ends - starts).mul_(2).sub_(1).float()
    return as_floats.view(torch.int32).sub_(FLOAT32_ONE).bitwise_right_shift_(FLOAT32_MANTISSA_BITS)


def values_of(bits: Tensor, value_type: ValueType) -> Tensor:
    """Returns the values whose signs and ordinals these int16 hold."""
    if value_type in ("bfloat16", "float16"):
        return bits.view(getattr(torch, value_type))
    root_scale, shift = ORDINAL_CODES[value_type]
    magnitudes = ((bits.int() & (NUM_ORDINALS - 1)) << shift).view(torch.float32) / root_scale / root_scale
    return torch.where(bits < 0, -magnitudes, magnitudes)


def bit_of_each_column(device: torch.device) -> Tensor:
    """Returns which bit of a plane's word belongs to each column of the group."""
    columns = torch.arange(GROUP_COLUMNS, dtype=torch.int32, device=device)
    return columns // 2 + columns % 2 * (WORD_BITS // 2)


def _join_planes(weight: Cells) -> Tensor:
    """Returns the codes as int32 [row, group, column in the group]."""
    # A word of `code_bytes` holds four codes, so each operation serves four weights.
    shifts = torch.arange(8, dtype=torch.int32, device=weight.grids.device)
    first, *others = map(from_bands, weight.code_planes)
    code_bytes = (first >> shifts) & 0x01010101
    for words in others:
        code_bytes.mul_(2).bitwise_or_((words >> shifts).bitwise_and_(0x01010101))
    # From [shift, half of the word, byte of the half] to [byte of the half, shift, half of the word].
    codes = code_bytes.view(torch.uint8).view(-1, 8, 2, 2).permute(0, 3, 1, 2)
    return codes.to(torch.int32, memory_format=torch.contiguous_format).view(*first.shape[:-1], -1)


def _cell_middles(weight: Cells) -> Tensor:
    grids = from_bands(weight.grids).int()
    units_per_cell = 2.0 ** (RANGE_BITS - weight.format.code_bits)
    middles = (_join_planes(weight) + 0.5).mul_(units_per_cell).sub_(zeros_of(grids))
    return middles.mul_(units_of(grids, weight.row_scales, weight.column_scales.T, None))


def _rebuild(weight: Cells, index_words: Tensor) -> Tensor:
    cell_format = weight.format
    value_scales = weight.value_scales
    cells_per_unit = 2 ** (cell_format.code_bits - RANGE_BITS)
    grids = from_bands(weight.grids).int()
    units = units_of(grids, weight.row_scales, weight.column_scales.T, value_scales)

    # The cells on either side of zero are 0 and -1, so inverting a negative one counts it outward.
    signed_cells = _join_planes(weight).sub_(zeros_of(grids) * cells_per_unit)
    signs = signed_cells >> 31
    cells = signed_cells.bitwise_xor_(signs)
    starts, ends = ordinal_ranges(cells, units.div_(cells_per_unit), grids, cell_format.value_type)

    lengths = index_lengths(starts, ends).flatten(1)
    indexes = _read_fields(index_words, WORD_BITS * weight.index_starts[:, None], lengths)
    bits = starts.add_(indexes.view_as(starts)).bitwise_or_(signs.bitwise_and_(NUM_ORDINALS))
    values = values_of(bits.short(), cell_format.value_type)
    if value_scales is not None:
        values *= scales_by_group(value_scales, grids.shape[1])
    return values


def _read_fields(words: Tensor, row_starts: Tensor, lengths: Tensor) -> Tensor:
    """Returns consecutive fields of these lengths, as [row, field]. None is longer than 15 bits."""
    offsets = lengths.cumsum(1, dtype=torch.int32).sub_(lengths).add_(row_starts)
    first_half = int(offsets[0, 0]) // 16
    end_half = int(offsets[-1, -1]) // 16 + 1
    # A window holds 16 bits and the 16 after them, so each field lies within one.
    halves = functional.pad(words.view(torch.int16)[first_half : end_half + 1].int(), (0, 2))
    windows = (halves[:-1] & 0xFFFF) | (halves[1:] << 16)
    fields = windows.index_select(0, (offsets >> 4).sub_(first_half).flatten()).view_as(offsets)
    return fields.bitwise_right_shift_(offsets & 15).bitwise_and_((1 << lengths).sub_(1))
