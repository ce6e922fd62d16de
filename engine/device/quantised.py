"""The lossy formats, and their conversions in plain torch.

Layout. A row is its codes in column order, the lower half of a byte first, then a 32-bit word for each group.
So rows can be cut, copied and cached like raw ones. An fp8 weight is its e4m3 code times the word, which is a
float32. An integer weight is (code - zero) * scale: the word's low nine bits are the zero, and the rest the
top of a float32 scale. That holds the 16-bit scales of published checkpoints exactly.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.core.quantisation import LARGEST_FP8, QuantScheme
from engine.device.packed import row_slices

ZERO_MASK = 0x1FF
# With 16 levels, it often pays to clip a group's extremes.
_INT4_RANGES = (1, 0.95, 0.9, 0.85, 0.8)


@dataclass(frozen=True, slots=True)
class Quantised:
    """Rows of a matrix."""

    lines: Tensor
    """uint8 [row, its bytes]."""
    scheme: QuantScheme
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.lines.shape[-2], self.columns

    def rows(self, part: slice) -> "Quantised":
        return replace(self, lines=self.lines[part])


@dataclass(frozen=True, slots=True)
class Codes:
    """Rows with a byte for each weight."""

    codes: Tensor
    """uint8 [row, group, column in it]."""
    scales: Tensor
    """float32 [row, group, 1]."""
    zeros: Tensor | None
    """int32, like the scales. None means that the codes are fp8."""

    def values(self) -> Tensor:
        """float32 [row, column]."""
        if self.zeros is None:
            return self.codes.view(torch.float8_e4m3fn).float().mul_(self.scales).flatten(1)
        return self.codes.float().sub_(self.zeros).mul_(self.scales).flatten(1)


def quantise(values: Tensor, scheme: QuantScheme) -> Codes:
    """Rounds to the nearest level. It needs no calibration text."""
    groups = values.float().view(len(values), -1, scheme.group)
    if scheme.kind == "fp8":
        scales = (groups.abs().amax(2, keepdim=True) / LARGEST_FP8).clamp_(min=torch.finfo().tiny)
        scaled = (groups / scales).clamp_(-LARGEST_FP8, LARGEST_FP8)
        return Codes(scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales, None)
    top = 2**scheme.bits - 1
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)

    def within(share: Tensor | float) -> Codes:
        scales = ((high - low) * share / top).clamp_(min=torch.finfo().tiny)
        scales = (scales.view(torch.int32) & ~ZERO_MASK).view(torch.float32)
        zeros = (-low * share / scales).round_()
        codes = (groups / scales).round_().add_(zeros).clamp_(0, top)
        return Codes(codes.to(torch.uint8), scales, zeros.int())

    if scheme.kind == "int8":
        return within(1)
    errors = [(within(share).values().view_as(groups) - groups).norm(dim=2) for share in _INT4_RANGES]
    return within(groups.new_tensor(_INT4_RANGES)[torch.stack(errors, dim=2).argmin(2, keepdim=True)])


def lay_out(rows: Codes, scheme: QuantScheme) -> Tensor:
    """The rows' bytes. Their groups must be the scheme's."""
    codes, words = rows.codes.flatten(1), rows.scales.flatten(1).contiguous().view(torch.int32)
    if rows.zeros is not None:
        words = words & ~ZERO_MASK | rows.zeros.flatten(1)
    lines = codes.new_zeros(len(codes), scheme.row_bytes(codes.shape[1]))
    parts = [codes[:, ::2] | codes[:, 1::2] << 4 if scheme.bits == 4 else codes, words.view(torch.uint8)]
    lines[:, : sum(part.shape[1] for part in parts)] = torch.cat(parts, dim=1)
    return lines


def dequantise(weight: Quantised, out: Tensor) -> None:
    scheme, code_bytes = weight.scheme, weight.columns * weight.scheme.bits // 8
    for part in row_slices(out):
        codes, rest = weight.lines[part].tensor_split([code_bytes], dim=1)
        if scheme.bits == 4:
            codes = torch.stack([codes & 0xF, codes >> 4], dim=2)
        words = rest.view(torch.int32)[:, : weight.columns // scheme.group, None]
        zeros = None if scheme.kind == "fp8" else words & ZERO_MASK
        scales = (words if zeros is None else words & ~ZERO_MASK).view(torch.float32)
        out[part] = Codes(codes.reshape(len(codes), -1, scheme.group), scales, zeros).values()
