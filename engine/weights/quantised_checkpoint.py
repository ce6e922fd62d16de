"""Checks and reads the codes and scales of FP8, AWQ and GPTQ checkpoints, and changes none of them."""

from typing import Protocol

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.quant_config import QuantConfig
from engine.core.spec import Part
from engine.device.quantised import QuantCodes
from engine.weights.tensors import TensorReader

_FLOAT_TYPES = ("F16", "BF16", "F32")
_WORD_BITS = 32
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""For each of the eight output channels in an AWQ word, which 4-bit field holds it."""


class CodeReader(Protocol):
    def names(self, part: Part) -> list[str]:
        """Returns the names of the tensors that hold the part, or none if it is not quantised."""

    def check(self, part: Part) -> None:
        """Raises ModelError if a quantised part's tensors do not match its format."""

    def read(self, part: Part, rows: range, group: int, where: torch.device) -> QuantCodes:
        """Returns the rows with a scale for every `group` columns, which divides the checkpoint's group."""


def create_code_reader(tensors: TensorReader, config: QuantConfig) -> CodeReader:
    if config.method == "fp8":
        return Fp8Reader(tensors, config)
    return AwqGptqReader(tensors, config)


class Fp8Reader:
    """Reads FP8 matrices, which have a scale for the whole tensor, for each row, or for each block."""

    def __init__(self, tensors: TensorReader, config: QuantConfig) -> None:
        self._tensors = tensors
        self._config = config

    def names(self, part: Part) -> list[str]:
        stored = self._tensors.stored
        if len(part.shape) != 2 or part.name not in stored or stored[part.name].dtype != "F8_E4M3":
            return []
        # Despite its name, `weight_scale_inv` is a multiplier too.
        if f"{part.name}_scale_inv" in stored:
            return [part.name, f"{part.name}_scale_inv"]
        return [part.name, f"{part.name}_scale"]

    def check(self, part: Part) -> None:
        config = self._config
        weight, scale = self.names(part)
        blocks = -(-part.shape[0] // config.block_rows)
        shapes: list[tuple[int, ...]] = [(blocks, _count_groups(part, config))]
        if not config.group:
            shapes += [(), (1,), (1, 1)]
        dtypes = ("U8",) if config.exponent_scales else _FLOAT_TYPES
        self._tensors.check(weight, ["F8_E4M3"], part.shape)
        self._tensors.check(scale, (*dtypes, "F8_E8M0"), *shapes)

    def read(self, part: Part, rows: range, group: int, where: torch.device) -> QuantCodes:
        config = self._config
        weight, scale = self.names(part)
        scales = torch.atleast_2d(self._tensors.whole(scale))
        if len(scales) == 1:
            block_of_row = torch.zeros(len(rows), dtype=torch.int64)
        else:
            first_block = rows.start // config.block_rows
            scales = scales[first_block : (rows.stop - 1) // config.block_rows + 1]
            block_of_row = torch.arange(rows.start, rows.stop) // config.block_rows - first_block
        if config.exponent_scales:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float().to(where)[block_of_row.to(where)]
        scales = scales[:, _checkpoint_groups(part, config, group, where), None]
        codes = self._tensors.rows(weight, rows).view(torch.uint8).to(where)
        return QuantCodes(codes.view(len(rows), -1, group), scales, None)


class AwqGptqReader:
    """Reads AWQ and GPTQ matrices. `qweight` is transposed, and `qzeros` and `scales` have a row per group.

    AWQ packs output channels into 32-bit words, in an order of its own. GPTQ packs input channels in
    `qweight`, and output channels in `qzeros`.
    """

    def __init__(self, tensors: TensorReader, config: QuantConfig) -> None:
        self._tensors = tensors
        self._config = config
        self._bits = 4 if config.kind == "int4" else 8
        self._fields_per_word = _WORD_BITS // self._bits
        self._middle_code = 1 << (self._bits - 1)
        self._one_in_each_field = sum(1 << shift for shift in range(0, _WORD_BITS, self._bits))

    def names(self, part: Part) -> list[str]:
        stem = part.name.removesuffix("weight")
        if len(part.shape) != 2 or f"{stem}qweight" not in self._tensors.stored:
            return []
        names = [f"{stem}qweight", f"{stem}qzeros", f"{stem}scales"]
        if f"{stem}g_idx" in self._tensors.stored:
            names.append(f"{stem}g_idx")
        return names

    def check(self, part: Part) -> None:
        rows, columns = part.shape
        groups = _count_groups(part, self._config)
        weight, zero, scale, *g_idx = self.names(part)
        if self._config.method == "awq":
            self._tensors.check(weight, ["I32"], (columns, rows // self._fields_per_word))
        else:
            self._tensors.check(weight, ["I32"], (columns // self._fields_per_word, rows))
        self._tensors.check(zero, ["I32"], (groups, rows // self._fields_per_word))
        self._tensors.check(scale, _FLOAT_TYPES, (groups, rows))
        if g_idx:
            self._check_group_order(part, g_idx[0])

    def read(self, part: Part, rows: range, group: int, where: torch.device) -> QuantCodes:
        weight, zero, scale, *_ = self.names(part)
        if self._config.method == "awq":
            codes = self._by_output(self._words_of(weight, rows).to(where), rows)
        else:
            codes = self._unpack(self._tensors.columns(weight, rows).to(where).T)
        codes = codes.to(torch.uint8).reshape(len(rows), -1, group)
        zeros = self._read_zeros(zero, rows, where)
        scales = self._tensors.columns(scale, rows).to(where, torch.float32).T
        groups = _checkpoint_groups(part, self._config, group, where)
        return QuantCodes(codes, scales[:, groups, None], zeros[:, groups, None])

    def _check_group_order(self, part: Part, name: str) -> None:
        columns = part.shape[1]
        self._tensors.check(name, ["I32", "I64"], (columns,))
        in_order = torch.arange(columns) // (self._config.group or columns)
        if not torch.equal(self._tensors.whole(name).long(), in_order):
            raise ModelError(
                f"{name} does not put consecutive columns into groups of group_size, as happens with "
                "desc_act. Use an AWQ checkpoint instead."
            )

    def _read_zeros(self, name: str, rows: range, where: torch.device) -> Tensor:
        convention = self._config.zeros
        words = self._words_of(name, rows).to(where)
        if convention == "word_minus_ones":
            words = words + self._one_in_each_field
        zeros = self._by_output(words, rows)
        if convention == "field_minus_one":
            return (zeros + 1) % (1 << self._bits)
        if convention == "symmetric":
            if ((zeros != self._middle_code) & (zeros != self._middle_code - 1)).any():
                raise ModelError(f"config.json says sym, but {name} holds asymmetric zero points.")
            return torch.full_like(zeros, self._middle_code)
        return zeros

    def _words_of(self, name: str, rows: range) -> Tensor:
        """Returns the words that hold these rows, from a tensor that packs output channels."""
        count = self._fields_per_word
        return self._tensors.columns(name, range(rows.start // count, -(-rows.stop // count)))

    def _by_output(self, words: Tensor, rows: range) -> Tensor:
        """Unpacks the result of `_words_of` to a row for each output channel."""
        first = rows.start % self._fields_per_word
        return self._unpack(words).T[first : first + len(rows)]

    def _unpack(self, words: Tensor) -> Tensor:
        order = _AWQ_FIELDS if self._config.method == "awq" else range(self._fields_per_word)
        shifts = words.new_tensor(order) * self._bits
        mask = (1 << self._bits) - 1
        return ((words[:, :, None] >> shifts) & mask).flatten(1)


def _count_groups(part: Part, config: QuantConfig) -> int:
    columns = part.shape[1]
    return -(-columns // (config.group or columns))


def _checkpoint_groups(part: Part, config: QuantConfig, group: int, where: torch.device) -> Tensor:
    """Returns the checkpoint's group for each run of `group` columns."""
    columns = part.shape[1]
    return torch.arange(0, columns, group, device=where) // (config.group or columns)
