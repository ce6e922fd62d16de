"""Reads FP8 and FP4 matrices. Their makers' tools agree on the layout, and differ in the tensors' names."""

import torch
from torch import Tensor

from engine.core.formats.quantised import CODE_BITS
from engine.core.spec import Part
from engine.device.quantised import QuantCodes, split_nibbles
from engine.weights.codes.base import FLOAT_TYPES, CodeReader

_SCALE_TYPES = {
    "fp8": (*FLOAT_TYPES, "F8_E8M0"),
    "mxfp8": ("U8", "F8_E8M0"),
    "mxfp4": ("U8", "F8_E8M0"),
    "nvfp4": ("F8_E4M3",),
}


class FloatReader(CodeReader):
    def holds(self, part: Part) -> bool:
        return self._has(self._codes_name(part), self._codes_dtype)

    def check(self, part: Part) -> list[str]:
        rows, columns = part.shape
        codes = self._codes_name(part)
        scales = self._scales_name(part)
        self._tensors.check(codes, [self._codes_dtype], (rows, columns * CODE_BITS[self.format.kind] // 8))
        self._check_scales(part, scales, _SCALE_TYPES[self.format.kind])
        if self.format.kind != "nvfp4":
            return [codes, scales]
        tensor_scale = self._tensor_scale_name(part)
        self._tensors.check(tensor_scale, FLOAT_TYPES, (), (1,))
        return [codes, scales, tensor_scale]

    def read(self, part: Part, rows: range, group: int, where: torch.device) -> QuantCodes:
        kind = self.format.kind
        codes = self._tensors.rows(self._codes_name(part), rows).view(torch.uint8).to(where)
        if CODE_BITS[kind] == 4:
            codes = split_nibbles(codes)
        scales = self._read_scales(part, self._scales_name(part), rows, where)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        tensor_scales = None
        if kind == "nvfp4":
            tensor_scales = self._tensor_scale(part).to(where).repeat(len(rows), 1)
        return QuantCodes(
            kind=kind,
            codes=codes.view(len(rows), -1, group),
            scales=self._for_each_group(scales.float(), part, group),
            tensor_scales=tensor_scales,
        )

    @property
    def _codes_dtype(self) -> str:
        return "U8" if CODE_BITS[self.format.kind] == 4 else "F8_E4M3"

    def _codes_name(self, part: Part) -> str:
        return self._stored_name(part, "_packed", otherwise="")

    def _scales_name(self, part: Part) -> str:
        # Despite its name, `weight_scale_inv` is a multiplier too.
        return self._stored_name(part, "_scale_inv", otherwise="_scale")

    def _tensor_scale_name(self, part: Part) -> str:
        return self._stored_name(part, "_scale_2", otherwise="_global_scale")

    def _stored_name(self, part: Part, suffix: str, otherwise: str) -> str:
        return part.name + (suffix if part.name + suffix in self._tensors.stored else otherwise)

    def _tensor_scale(self, part: Part) -> Tensor:
        """ModelOpt stores a multiplier, and compressed-tensors a divisor."""
        name = self._tensor_scale_name(part)
        scale = self._tensors.whole(name).float()
        return scale if name.endswith("_scale_2") else 1 / scale
