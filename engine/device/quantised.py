"""The quantised formats: their layout, and their conversions in plain torch.

A row holds its codes in column order, and then a 32-bit scale word for each group. So rows can be
sliced, copied and cached like raw ones. Of two 4-bit codes, the first is in the low half of a byte.

An FP8 weight is its e4m3 code times the scale word, which is a float32.

An integer weight is `(code - zero_point) * scale`. The word's low nine bits are the zero point, and
the others are the top of a float32 scale. That holds a checkpoint's 16-bit scales exactly.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engine.core.formats.quantised import FP8_MAX, QuantScheme
from engine.device.encoded import EncodedWeight, row_slices

ZERO_POINT_MASK = 0x1FF
# With only 16 levels, clipping a group's extremes often lowers its error.
_INT4_CLIP_RATIOS = (1, 0.95, 0.9, 0.85, 0.8)
_MIN_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, slots=True)
class QuantCodes:
    """Quantised rows with a byte for each weight, which is the form that checkpoints are read into."""

    codes: Tensor
    """uint8 [row, group, column in the group]."""
    scales: Tensor
    """float32 [row, group, 1]."""
    zero_points: Tensor | None
    """int32 [row, group, 1], or None if the codes are FP8."""

    def dequantise(self) -> Tensor:
        """Returns the weights as float32 [row, column]."""
        if self.zero_points is None:
            unscaled = self.codes.view(torch.float8_e4m3fn).float()
        else:
            unscaled = self.codes.float().sub_(self.zero_points)
        return unscaled.mul_(self.scales).flatten(1)

    def to_bytes(self, scheme: QuantScheme) -> Tensor:
        """Returns the rows in this module's layout. Their group size must be the scheme's."""
        codes = self.codes.flatten(1)
        num_rows, num_columns = codes.shape
        if scheme.bits == 4:
            codes = codes[:, ::2] | (codes[:, 1::2] << 4)

        scale_words = self.scales.flatten(1).contiguous().view(torch.int32)
        if self.zero_points is not None:
            scale_words = (scale_words & ~ZERO_POINT_MASK) | self.zero_points.flatten(1)

        unpadded = torch.cat([codes, scale_words.view(torch.uint8)], dim=1)
        data = codes.new_zeros(num_rows, scheme.row_bytes(num_columns))
        data[:, : unpadded.shape[1]] = unpadded
        return data


@dataclass(frozen=True, slots=True)
class Quantised(EncodedWeight):
    """Rows of a quantised matrix."""

    data: Tensor
    """uint8 [row, byte]."""
    scheme: QuantScheme
    columns: int

    @property
    def format(self) -> QuantScheme:
        return self.scheme

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[-2], self.columns

    def rows(self, rows: slice) -> Self:
        return replace(self, data=self.data[rows])

    def expert(self, expert: int, slot: int) -> Self:
        return replace(self, data=self.data[slot])

    def unpack(self, out: Tensor) -> None:
        for rows in row_slices(out):
            out[rows] = self.rows(rows)._codes().dequantise()

    def _codes(self) -> QuantCodes:
        scheme = self.scheme
        code_bytes = self.columns * scheme.bits // 8
        num_groups = self.columns // scheme.group

        codes = self.data[:, :code_bytes]
        if scheme.bits == 4:
            codes = torch.stack([codes & 0xF, codes >> 4], dim=2)
        codes = codes.reshape(len(codes), num_groups, scheme.group)

        scale_words = self.data[:, code_bytes:].view(torch.int32)[:, :num_groups, None]
        if scheme.kind == "fp8":
            return QuantCodes(codes, scales=scale_words.view(torch.float32), zero_points=None)
        scales = (scale_words & ~ZERO_POINT_MASK).view(torch.float32)
        return QuantCodes(codes, scales, zero_points=scale_words & ZERO_POINT_MASK)


def quantise(values: Tensor, scheme: QuantScheme) -> QuantCodes:
    """Rounds each weight to the nearest level, which needs no calibration data."""
    groups = values.float().view(len(values), -1, scheme.group)
    if scheme.kind == "fp8":
        return _quantise_to_fp8(groups)
    if scheme.kind == "int8":
        return _quantise_to_integers(groups, scheme.bits, clip_ratio=1)

    errors = []
    for clip_ratio in _INT4_CLIP_RATIOS:
        rounded = _quantise_to_integers(groups, scheme.bits, clip_ratio).dequantise()
        errors.append((rounded.view_as(groups) - groups).norm(dim=2))
    best = torch.stack(errors, dim=2).argmin(2, keepdim=True)
    return _quantise_to_integers(groups, scheme.bits, groups.new_tensor(_INT4_CLIP_RATIOS)[best])


def _quantise_to_fp8(groups: Tensor) -> QuantCodes:
    scales = (groups.abs().amax(2, keepdim=True) / FP8_MAX).clamp_(min=_MIN_SCALE)
    codes = (groups / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return QuantCodes(codes.view(torch.uint8), scales, zero_points=None)


def _quantise_to_integers(groups: Tensor, bits: int, clip_ratio: Tensor | float) -> QuantCodes:
    """The levels cover `clip_ratio` of each group's range, which always includes zero."""
    max_code = 2**bits - 1
    low = groups.amin(2, keepdim=True).clamp_(max=0)
    high = groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) * clip_ratio / max_code).clamp_(min=_MIN_SCALE)
    # The scale gives up its low bits to the zero point, so the codes are rounded with what is left.
    scales = (scales.view(torch.int32) & ~ZERO_POINT_MASK).view(torch.float32)
    zero_points = (-low * clip_ratio / scales).round_()
    codes = (groups / scales).round_().add_(zero_points).clamp_(0, max_code)
    return QuantCodes(codes.to(torch.uint8), scales, zero_points.int())
