"""The tensors in a model's safetensors files, under the names that a text-only checkpoint would use."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod

from torch import Tensor

from engine.core.errors import ModelError
from engine.weights.names import standard_name
from engine.weights.shards import Shards, TensorInfo, open_shard

# Only a few shards are mapped at a time, so that pages already read can leave the process.
_OPEN_SHARDS = 4
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_bias|_blocks|_scales|_scale_inv)")
_MODULES_OF_STACK = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# By a stack's suffix: the name of one module's tensor, and the number of the stack's axes.
_TENSOR_OF_STACK = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_packed", 4),
    "_scales": ("weight_scale", 3),
    "_scale_inv": ("weight_scale_inv", 3),
}

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of all stored tensors, by name."""


class TensorReader:
    def __init__(self, shards: Shards) -> None:
        self.stored: dict[str, TensorInfo] = {}
        self._open = lru_cache(_OPEN_SHARDS)(open_shard)
        shapes = {standard_name(tensor.key): tensor.shape for tensor in shards.tensors}
        for tensor in shards.tensors:
            for name, stored in _standard_names(tensor, shapes):
                if name in self.stored:
                    raise ModelError(f"{name} is stored twice: as {self.stored[name]}, and as {stored}.")
                self.stored[name] = stored

    def check(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        """Raises ModelError if the tensor is missing, or has none of these types or none of these shapes."""
        stored = self.stored.get(name)
        if stored is None:
            raise ModelError(f"The checkpoint lacks the tensor {name}.")
        if stored.dtype not in dtypes:
            raise ModelError(f"{stored} is {stored.dtype}, but config.json implies {' or '.join(dtypes)}.")
        if stored.shape not in shapes:
            raise ModelError(
                f"{stored} has shape {list(stored.shape)}, but config.json implies {list(shapes[0])}."
            )

    def rows(self, name: str, rows: range) -> Tensor:
        stored = self.stored[name]
        view = self._open(stored.path).get_slice(stored.key)
        if stored.expert is None:
            values: Tensor = view[rows.start : rows.stop]
        else:
            expert = slice(stored.expert, stored.expert + 1)
            start = stored.first_row + rows.start * stored.row_step
            stop = start + (len(rows) - 1) * stored.row_step + 1
            values = view[expert, :, start:stop].mT if stored.is_transposed else view[expert, start:stop]
            values = values[0, :: stored.row_step].contiguous()
        return values.reshape(len(rows), *stored.shape[1:])

    def columns(self, name: str, columns: range) -> Tensor:
        stored = self.stored[name]
        values: Tensor = self._open(stored.path).get_slice(stored.key)[:, columns.start : columns.stop]
        return values

    def whole(self, name: str) -> Tensor:
        stored = self.stored[name]
        if stored.expert is not None:
            return self.rows(name, range(stored.shape[0]))
        values: Tensor = self._open(stored.path).get_tensor(stored.key)
        return values


def _standard_names(stored: TensorInfo, shapes: Shapes) -> Iterator[tuple[str, TensorInfo]]:
    """Yields each matrix or vector that the tensor holds, with its name."""
    name = standard_name(stored.key)
    shape = stored.shape
    stack = _STACKED_EXPERTS.fullmatch(name)
    if stack and len(shape) == _TENSOR_OF_STACK[stack[3]][1]:
        yield from _unstack_experts(stored, shapes, *stack.groups())
    elif len(shape) == 3 and shape[1] == 1:
        # A depthwise convolution is [channel, 1, tap].
        yield name, replace(stored, shape=(shape[0], shape[2]))
    else:
        yield name, stored


def _unstack_experts(
    stored: TensorInfo, shapes: Shapes, prefix: str, stack: str, suffix: str
) -> Iterator[tuple[str, TensorInfo]]:
    modules = _MODULES_OF_STACK[stack]
    tensor_name, _ = _TENSOR_OF_STACK[suffix]
    is_transposed = suffix in ("", "_scale_inv") and _are_experts_transposed(prefix, shapes)
    # Only gpt-oss has stacked biases, and only its gate and up rows alternate.
    is_interleaved = f"{prefix}.gate_up_proj_bias" in shapes

    num_experts, *matrix_shape = stored.shape
    if is_transposed:
        matrix_shape.reverse()
    stacked_rows, *row_shape = matrix_shape
    if stacked_rows % len(modules):
        raise ModelError(f"{stored} has shape {list(stored.shape)}, which does not split into gate and up.")
    num_rows = stacked_rows // len(modules)
    # A row of MXFP4 codes is stored as [block, byte].
    shape = (num_rows, prod(row_shape)) if row_shape else (num_rows,)

    for expert in range(num_experts):
        for index, module in enumerate(modules):
            tensor = replace(
                stored,
                shape=shape,
                expert=expert,
                first_row=index if is_interleaved else index * num_rows,
                row_step=len(modules) if is_interleaved else 1,
                is_transposed=is_transposed,
            )
            yield f"{prefix}.{expert}.{module}.{tensor_name}", tensor


def _are_experts_transposed(prefix: str, shapes: Shapes) -> bool:
    """Returns whether the stacks are [expert, input, output], as gpt-oss's and Qwen3-VL's are.

    Either stack alone may be square, but no pair of shapes fits both layouts.
    """
    match shapes.get(f"{prefix}.gate_up_proj"), shapes.get(f"{prefix}.down_proj"):
        case (_, hidden, gate_up_width), (_, mlp, down_width):
            return bool(gate_up_width == 2 * mlp and down_width == hidden)
    return False
