"""Reads the codes and scales of FP8, AWQ and GPTQ checkpoints, and changes none of them.

FP8 keeps a matrix's shape, with a scale for the whole, for each row or for each block. AWQ and GPTQ store it
transposed, as `qweight`, with a row of `qzeros` and of `scales` for each group of inputs. AWQ packs its
outputs into 32-bit words, in an order of its own. GPTQ packs its inputs, and the zeros of its outputs.
"""

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.spec import Part, Published
from engine.device.quantised import Codes
from engine.weights.tensors import Tensors

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight outputs lies."""


class PublishedCodes:
    def __init__(self, tensors: Tensors, published: Published) -> None:
        self._tensors, self._published = tensors, published
        self.group = published.group
        self._bits = 4 if published.kind == "int4" else 8

    def names(self, part: Part) -> list[str]:
        """The tensors that hold the part, its codes first. None do if it is not quantised."""
        stem, stored = part.name.removesuffix("weight"), self._tensors.stored
        if len(part.shape) != 2:
            return []
        if self._published.method != "fp8":
            return [f"{stem}{last}" for last in ("qweight", "qzeros", "scales")] * (
                f"{stem}qweight" in stored
            )
        if part.name not in stored or stored[part.name].dtype != "F8_E4M3":
            return []
        return [part.name, f"{part.name}_scale{'_inv' * (f'{part.name}_scale_inv' in stored)}"]

    def check(self, part: Part) -> None:
        (rows, columns), method, fields = part.shape, self._published.method, 32 // self._bits
        groups, names = -(-columns // (self._published.group or columns)), self.names(part)
        blocks = -(-rows // self._published.block_rows)
        allowed: list[list[tuple[int, ...]]] = [[part.shape], [(blocks, groups), (), (1,), (1, 1)]]
        if method != "fp8":
            codes = (columns, rows // fields) if method == "awq" else (columns // fields, rows)
            allowed = [[codes], [(groups, rows // fields)], [(groups, rows)]]
        for name, shapes in zip(names, allowed, strict=True):
            if (stored := self._tensors.stored.get(name)) is None:
                raise ModelError(f"The checkpoint lacks {name}, which goes with {names[0]}.")
            if stored.shape not in shapes:
                raise ModelError(
                    f"{stored} has shape {list(stored.shape)}, but config.json implies {list(shapes[0])}."
                )
            if name.endswith(("qweight", "qzeros")) and stored.dtype != "I32":
                raise ModelError(f"{stored} is {stored.dtype}, but {method} packs its codes into I32.")
        order = part.name.removesuffix("weight") + "g_idx"
        if order in self._tensors.stored and (self._tensors.whole(order).diff() < 0).any():
            raise ModelError(
                f"{order} scatters each group's columns (desc_act). Use an AWQ checkpoint instead."
            )

    def read(self, part: Part, rows: range, group: int, where: torch.device) -> Codes:
        """`group` divides the published one."""
        published, tensors, columns = self._published, self._tensors, part.shape[1]
        of_group = torch.arange(0, columns, group, device=where) // (published.group or columns)
        if published.method == "fp8":
            weight, scale = self.names(part)
            scales = torch.atleast_2d(tensors.whole(scale)).to(where, torch.float32)
            of_row = torch.arange(rows.start, rows.stop, device=where) // published.block_rows
            scales = scales[of_row % scales.shape[0]][:, of_group % scales.shape[1], None]
            codes = tensors.rows(weight, rows).view(torch.uint8).to(where)
            return Codes(codes.view(len(rows), -1, group), scales, None)

        weight, zero, scale = self.names(part)
        if published.method == "awq":
            codes = self._of_outputs(weight, rows, where)
        else:
            codes = self._fields(tensors.columns(weight, rows).to(where).T)
        zeros = (self._of_outputs(zero, rows, where) + published.zero_offset) & (1 << self._bits) - 1
        scales = tensors.columns(scale, rows).to(where, torch.float32).T
        codes = codes.to(torch.uint8).reshape(len(rows), -1, group)
        return Codes(codes, scales[:, of_group, None], zeros[:, of_group, None])

    def _of_outputs(self, name: str, rows: range, where: torch.device) -> Tensor:
        """A row for each output, from a tensor that packs those."""
        fields = 32 // self._bits
        words = self._tensors.columns(name, range(rows.start // fields, -(-rows.stop // fields)))
        return self._fields(words.to(where)).T[rows.start % fields :][: len(rows)]

    def _fields(self, words: Tensor) -> Tensor:
        order = _AWQ_FIELDS if self._published.method == "awq" else range(32 // self._bits)
        return (words[:, :, None] >> words.new_tensor(order) * self._bits & (1 << self._bits) - 1).flatten(1)
