"""The tensors in a model's safetensors files, under the names that a text-only checkpoint would use."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from engine.core.errors import ModelError
from engine.weights.shards import Shards, TensorInfo, open_shard

# Only a few shards are mapped at a time, so that pages already read can leave the process.
_OPEN_SHARDS = 4
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class TensorReader:
    def __init__(self, shards: Shards) -> None:
        self.stored: dict[str, TensorInfo] = {}
        self._open = lru_cache(_OPEN_SHARDS)(open_shard)
        for tensor in shards.tensors:
            for name, stored in _standard_names(tensor):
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
            start = stored.first_row + rows.start
            values = view[stored.expert : stored.expert + 1, start : start + len(rows)]
        return values.reshape(len(rows), *stored.shape[1:])

    def columns(self, name: str, columns: range) -> Tensor:
        stored = self.stored[name]
        values: Tensor = self._open(stored.path).get_slice(stored.key)[:, columns.start : columns.stop]
        return values

    def whole(self, name: str) -> Tensor:
        values: Tensor = self._open(self.stored[name].path).get_tensor(self.stored[name].key)
        return values


def _standard_names(stored: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    """Yields each matrix or vector that the tensor holds, with its name."""
    name = stored.key.replace("language_model.", "")
    shape = stored.shape
    prefix, _, last_word = name.rpartition(".")
    if len(shape) == 3 and prefix.endswith(".experts") and last_word in _STACKED_EXPERTS:
        yield from _unstack_experts(stored, prefix, _STACKED_EXPERTS[last_word])
    elif len(shape) == 3 and shape[1] == 1:
        # A depthwise convolution is [channel, 1, tap].
        yield name, replace(stored, shape=(shape[0], shape[2]))
    else:
        yield name, stored


def _unstack_experts(
    stored: TensorInfo, prefix: str, modules: tuple[str, ...]
) -> Iterator[tuple[str, TensorInfo]]:
    num_experts, stacked_rows, num_columns = stored.shape
    if stacked_rows % len(modules):
        raise ModelError(f"{stored} has shape {list(stored.shape)}, which does not split into gate and up.")
    num_rows = stacked_rows // len(modules)
    for expert in range(num_experts):
        for index, module in enumerate(modules):
            matrix = replace(stored, shape=(num_rows, num_columns), expert=expert, first_row=index * num_rows)
            yield f"{prefix}.{expert}.{module}.weight", matrix
