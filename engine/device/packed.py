"""Lossless bit planes: the format, and its conversions in plain torch.

Values. A row is scaled by a power of two that puts its largest weight in [1, 2). A weight's code is then
its float16 form without the top exponent bit, which is zero. Outliers therefore set the scale and stay in
the planes. The few weights that no code equals, nearly all of them tiny, have code zero and an escape.

Layout. A plane of width w is int16 [band of 16 rows, group of columns, w strips, row in band, lane], so a
kernel reads long runs, and one lane of every strip serves the same 16 weights of a row. Those lie in
columns slot * lanes + lane of the group. Slots 2j and 2j + 1 use a lane's low and high byte. Each byte holds
8 / w fields, and j counts through them from the top, strip by strip.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.core.planes import BAND_ROWS, PLANE_WIDTHS, group_columns, slice_weights, widths_of

_SIGN = -0x8000
# The upper bound lets a kernel build the scaled weight in bfloat16.
_MIN_POWER, _MAX_POWER = -126, 15
_FLOAT32_BIAS = 127


@dataclass(frozen=True, slots=True)
class Packed:
    """Rows of a matrix, starting at a band."""

    planes: tuple[Tensor, ...]
    """The top planes or all of them, each seen as [row, columns * width / 16] so that bands can be sliced."""
    index: Tensor
    """int32 [row + 1]: where the row's escapes start, above a byte with its scale's float32 exponent."""
    escapes: Tensor | None
    """int32: a weight's 16 bits above its column. None reads a draft, with missing bits at their midpoint."""
    stored: torch.dtype
    """The type of those 16 bits."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, lanes = self.planes[0].shape[-2:]
        return rows, lanes * 16 // PLANE_WIDTHS[0]

    def rows(self, part: slice) -> "Packed":
        planes = tuple(plane[part] for plane in self.planes)
        return replace(self, planes=planes, index=self.index[part.start : part.stop + 1])


def row_slices(values: Tensor) -> Iterator[slice]:
    rows, columns = values.shape
    step = max(slice_weights(values.is_cpu) // columns // BAND_ROWS, 1) * BAND_ROWS
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def count_escapes(values: Tensor, bits: int) -> int:
    return int(_encode(values, bits)[2].sum())


def pack(values: Tensor, bits: int, stored: torch.dtype, first_escape: int = 0) -> Packed:
    """`stored` must hold the values exactly. The index counts escapes from `first_escape`."""
    halves, exponents, missed = _encode(values, bits)
    codes = ((halves & _SIGN) | (halves << 1)).masked_fill_(missed, 0)
    rows, columns = missed.nonzero(as_tuple=True)
    escapes = (values[rows, columns].to(stored).view(torch.int16).int() << 16) | columns.int()
    index = torch.full((len(values) + 1,), first_escape << 8, dtype=torch.int32, device=values.device)
    index[1:] += missed.sum(1).cumsum(0) << 8
    index[:-1] |= exponents[:, 0]
    return Packed(_split_planes(codes, widths_of(bits)), index, escapes, stored)


def unpack(packed: Packed, out: Tensor) -> None:
    for part in row_slices(out):
        piece = packed.rows(part)
        codes = _join_planes(piece)
        if packed.escapes is None:
            codes |= 0x8000 >> sum(PLANE_WIDTHS[: len(packed.planes)])
        codes >>= 1
        codes &= ~0x4000  # where the shift copied the sign
        target, scales = out[part], _scales(piece.index[:-1, None] & 0xFF)
        if out.dtype == torch.float32:
            target.copy_(codes.view(torch.float16)).mul_(scales)
        else:
            target.copy_(codes.view(torch.float16).float().mul_(scales))
    if packed.escapes is not None:
        starts = packed.index >> 8
        entries = packed.escapes[int(starts[0]) : int(starts[-1])]
        values = (entries >> 16).short().view(packed.stored).to(out.dtype)
        rows = torch.repeat_interleave(starts.diff())
        _bits(out)[rows, entries & 0xFFFF] = _bits(values)


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int16 if values.element_size() == 2 else torch.int32)


def _scales(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)


def _encode(values: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each weight's scaled float16 bits, each row's exponent, and which weights those fail to give back."""
    largest = values.abs().nan_to_num_(0, 0).amax(1, keepdim=True).float()
    exponents = (_bits(largest) >> 23).clamp_(_FLOAT32_BIAS + _MIN_POWER, _FLOAT32_BIAS + _MAX_POWER)
    halves = _bits((values * _scales(2 * _FLOAT32_BIAS - exponents)).half())
    halves &= ~0x4000 & -(1 << (15 - bits))
    decoded = (halves.view(torch.float16) * _scales(exponents)).to(values.dtype)
    return halves, exponents, _bits(decoded) != _bits(values)


def _fields(count: int) -> Iterator[tuple[int, int, int]]:
    """For each of the first planes: which byte of the code it is part of, its bits above, and its width."""
    above = 0
    for width in PLANE_WIDTHS[:count]:
        yield above // 8, above % 8, width
        above += width


def _in_both_bytes(byte: int) -> int:
    return int.from_bytes([byte, byte], signed=True)


def _shifts(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int16, device=like.device)[:, None]


def _split_planes(codes: Tensor, widths: tuple[int, ...]) -> tuple[Tensor, ...]:
    rows, columns = codes.shape
    lanes = group_columns(columns) // 16
    slots = codes.view(rows // BAND_ROWS, BAND_ROWS, -1, 8, 2, lanes).permute(4, 0, 2, 3, 1, 5).contiguous()
    low, high = slots.view(2, -1, 8, BAND_ROWS * lanes)
    pairs = (((low >> 8) & 0xFF) | (high & -0x100), (low & 0xFF) | (high << 8))
    planes = []
    for byte, above, width in _fields(len(widths)):
        fields = (pairs[byte] >> (8 - above - width)) & _in_both_bytes((1 << width) - 1)
        fields = fields.view(-1, 8 // width, BAND_ROWS * lanes) << (8 - width - _shifts(width, codes))
        planes.append(fields.sum(1, dtype=torch.int16).view(rows, -1))
    return tuple(planes)


def _join_planes(packed: Packed) -> Tensor:
    rows, columns = packed.shape
    lanes = group_columns(columns) // 16
    pairs: dict[int, Tensor] = {}
    for plane, (byte, above, width) in zip(packed.planes, _fields(len(packed.planes)), strict=True):
        # A product is a left shift that torch's CPU kernels vectorise.
        fields = plane.view(-1, 1, BAND_ROWS * lanes) * (1 << _shifts(width, plane))
        if above:
            fields >>= above
        fields = fields.bitwise_and_(_in_both_bytes(((1 << width) - 1) << (8 - above - width))).flatten()
        pairs[byte] = pairs[byte].bitwise_or_(fields) if above else fields
    low, high = pairs[0] << 8, pairs[0] & -0x100
    if 1 in pairs:
        low |= pairs[1] & 0xFF
        high |= (pairs[1] >> 8) & 0xFF
    halves = [each.view(rows // BAND_ROWS, -1, BAND_ROWS, lanes).transpose(1, 2) for each in (low, high)]
    return torch.stack(halves, dim=3).view(rows, columns)
