"""Reads integer matrices: AWQ's, GPTQ's and those of compressed-tensors."""

from abc import abstractmethod

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.formats.quantised import CODE_BITS
from engine.core.quant_config import StoredFormat
from engine.core.spec import Part
from engine.device.quantised import QuantCodes
from engine.weights.codes.base import FLOAT_TYPES, CodeReader
from engine.weights.tensors import TensorReader

_WORD_BITS = 32
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""For each of the eight output channels in an AWQ word, which 4-bit field holds it."""


class IntegerReader(CodeReader):
    group_index_suffix: str
    """The end of the name of the tensor that gives each column's group."""

    def __init__(self, tensors: TensorReader, stored_format: StoredFormat) -> None:
        super().__init__(tensors, stored_format)
        self._bits = CODE_BITS[stored_format.kind]
        self._fields_per_word = _WORD_BITS // self._bits
        self._middle_code = 1 << (self._bits - 1)

    def read(self, part: Part, rows: range, group: int, where: torch.device) -> QuantCodes:
        codes, scales, zeros = self._read(part, rows, where)
        order = self.column_order(part)
        if order is not None:
            order = order.to(where)
            codes = codes[:, order]
        return QuantCodes(
            kind=self.format.kind,
            codes=codes.to(torch.uint8).reshape(len(rows), -1, group),
            scales=self._for_each_group(scales.float(), part, group),
            zero_points=self._for_each_group(zeros, part, group),
            column_order=order,
        )

    def column_order(self, part: Part) -> Tensor | None:
        if not self.format.has_scattered_groups:
            return None
        return self._tensors.whole(_name(part, self.group_index_suffix)).argsort(stable=True).int()

    @abstractmethod
    def _read(self, part: Part, rows: range, where: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Returns unsigned codes as [row, column], and then scales and zero points as [row, group]."""

    def _check_group_index(self, part: Part) -> list[str]:
        """Returns the tensor's name, if the part has one."""
        name = _name(part, self.group_index_suffix)
        if name not in self._tensors.stored and not self.format.has_scattered_groups:
            return []
        columns = part.shape[1]
        self._tensors.check(name, ["I32", "I64"], (columns,))
        groups = self._tensors.whole(name).long()
        in_order = torch.arange(columns) // (self.format.group or columns)
        if not torch.equal(groups.sort().values, in_order):
            raise ModelError(f"{name} does not put the columns into groups of group_size.")
        if not self.format.has_scattered_groups and not torch.equal(groups, in_order):
            raise ModelError(
                f"{name} scatters the groups, but config.json sets neither desc_act nor actorder."
            )
        return [name]

    def _words_of(self, rows: range) -> range:
        """Returns the words that hold these rows, in a tensor that packs output channels."""
        return range(rows.start // self._fields_per_word, -(-rows.stop // self._fields_per_word))

    def _by_output(self, words: Tensor, rows: range) -> Tensor:
        """Unpacks [any, word of `_words_of`] to [row, any]."""
        first = rows.start % self._fields_per_word
        return self._unpack(words).T[first : first + len(rows)]

    def _unpack(self, words: Tensor) -> Tensor:
        order = _AWQ_FIELDS if self.format.packing == "awq" else range(self._fields_per_word)
        shifts = words.new_tensor(order) * self._bits
        mask = (1 << self._bits) - 1
        return ((words[:, :, None] >> shifts) & mask).flatten(1)


class AwqGptqReader(IntegerReader):
    """`qweight` is transposed, and `qzeros` and `scales` have a row for each group.

    AWQ packs output channels into 32-bit words, in an order of its own. GPTQ packs input channels in
    `qweight`, and output channels in `qzeros`.
    """

    group_index_suffix = "g_idx"

    def holds(self, part: Part) -> bool:
        return _name(part, "qweight") in self._tensors.stored

    def check(self, part: Part) -> list[str]:
        rows, columns = part.shape
        groups = self._count_groups(part)
        weight, zero, scale = (_name(part, suffix) for suffix in ("qweight", "qzeros", "scales"))
        if self.format.packing == "awq":
            self._tensors.check(weight, ["I32"], (columns, rows // self._fields_per_word))
        else:
            self._tensors.check(weight, ["I32"], (columns // self._fields_per_word, rows))
        self._tensors.check(zero, ["I32"], (groups, rows // self._fields_per_word))
        self._tensors.check(scale, FLOAT_TYPES, (groups, rows))
        return [weight, zero, scale, *self._check_group_index(part)]

    def _read(self, part: Part, rows: range, where: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        weight = _name(part, "qweight")
        if self.format.packing == "awq":
            codes = self._by_output(self._tensors.columns(weight, self._words_of(rows)).to(where), rows)
        else:
            codes = self._unpack(self._tensors.columns(weight, rows).to(where).T)
        scales = self._tensors.columns(_name(part, "scales"), rows).to(where).T
        return codes, scales, self._read_zeros(_name(part, "qzeros"), rows, where)

    def _read_zeros(self, name: str, rows: range, where: torch.device) -> Tensor:
        convention = self.format.zeros
        words = self._tensors.columns(name, self._words_of(rows)).to(where)
        if convention == "word_minus_ones":
            words = words + sum(1 << shift for shift in range(0, _WORD_BITS, self._bits))
        zeros = self._by_output(words, rows)
        if convention == "field_minus_one":
            return (zeros + 1) % (1 << self._bits)
        if convention == "symmetric":
            if ((zeros != self._middle_code) & (zeros != self._middle_code - 1)).any():
                raise ModelError(f"config.json says sym, but {name} holds asymmetric zero points.")
            return torch.full_like(zeros, self._middle_code)
        return zeros


class PackQuantizedReader(IntegerReader):
    """`weight_packed` packs input channels into words, and `weight_zero_point` packs output channels.

    Both hold signed values plus the middle code. Symmetric weights have no zero points.
    """

    group_index_suffix = "weight_g_idx"

    def holds(self, part: Part) -> bool:
        return self._has(_name(part, "weight_packed"), "I32")

    def check(self, part: Part) -> list[str]:
        rows, columns = part.shape
        weight, scale, shape = (_name(part, f"weight_{suffix}") for suffix in ("packed", "scale", "shape"))
        self._tensors.check(weight, ["I32"], (rows, -(-columns // self._fields_per_word)))
        self._check_scales(part, scale, FLOAT_TYPES)
        names = [weight, scale, shape, *self._check_group_index(part)]
        if self.format.zeros == "symmetric":
            return names
        zero = _name(part, "weight_zero_point")
        self._tensors.check(zero, ["I32"], (len(self._words_of(range(rows))), self._count_groups(part)))
        return [*names, zero]

    def _read(self, part: Part, rows: range, where: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        codes = self._unpack(self._tensors.rows(_name(part, "weight_packed"), rows).to(where))
        scales = self._read_scales(part, _name(part, "weight_scale"), rows, where)
        if self.format.zeros == "symmetric":
            zeros = codes.new_full(scales.shape, self._middle_code)
        else:
            words = self._tensors.rows(_name(part, "weight_zero_point"), self._words_of(rows))
            zeros = self._by_output(words.to(where).T, rows)
        return codes[:, : part.shape[1]], scales, zeros


class IntQuantizedReader(IntegerReader):
    """`weight` has a signed byte for each weight."""

    def holds(self, part: Part) -> bool:
        return self._has(part.name, "I8")

    def check(self, part: Part) -> list[str]:
        scale = _name(part, "weight_scale")
        self._tensors.check(part.name, ["I8"], part.shape)
        self._check_scales(part, scale, FLOAT_TYPES)
        return [part.name, scale]

    def _read(self, part: Part, rows: range, where: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        codes = self._tensors.rows(part.name, rows).to(where).int() + self._middle_code
        scales = self._read_scales(part, _name(part, "weight_scale"), rows, where)
        return codes, scales, codes.new_full(scales.shape, self._middle_code)


def _name(part: Part, suffix: str) -> str:
    """Returns the name of another tensor of the part's module."""
    return part.name.removesuffix("weight") + suffix
