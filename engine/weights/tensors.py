"""The tensors in a model's safetensors files, under the names that a text-only checkpoint would use."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from engine.core.errors import ModelError
from engine.weights.shards import Shards, Stored, open_shard

# Only a few are mapped at a time, so pages already read can leave the process.
_OPEN_SHARDS = 4
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Tensors:
    def __init__(self, shards: Shards) -> None:
        self.stored: dict[str, Stored] = {}
        self._open = lru_cache(_OPEN_SHARDS)(open_shard)
        for tensor in shards.tensors:
            for name, stored in _named(tensor):
                if name in self.stored:
                    raise ModelError(f"{name} is stored twice: as {self.stored[name]}, and as {stored}.")
                self.stored[name] = stored

    def check(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        """Refuses a tensor that is missing, or that has none of these types or none of these shapes."""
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
        if stored.within is None:
            values: Tensor = view[rows.start : rows.stop]
        else:
            expert, first = stored.within
            values = view[expert : expert + 1, first + rows.start : first + rows.stop]
        return values.reshape(len(rows), *stored.shape[1:])

    def columns(self, name: str, columns: range) -> Tensor:
        stored = self.stored[name]
        values: Tensor = self._open(stored.path).get_slice(stored.key)[:, columns.start : columns.stop]
        return values

    def whole(self, name: str) -> Tensor:
        values: Tensor = self._open(self.stored[name].path).get_tensor(self.stored[name].key)
        return values


def _named(stored: Stored) -> Iterator[tuple[str, Stored]]:
    name = stored.key.replace("language_model.", "")
    shape = stored.shape
    stem, _, last = name.rpartition(".")
    if len(shape) != 3:
        yield name, stored
    elif stem.endswith(".experts") and (modules := _STACKED_EXPERTS.get(last)):
        rows, spare_rows = divmod(shape[1], len(modules))
        if spare_rows:
            raise ModelError(f"{stored} has shape {list(shape)}, which does not split into gate and up.")
        for expert in range(shape[0]):
            for nth, module in enumerate(modules):
                own = replace(stored, shape=(rows, shape[2]), within=(expert, nth * rows))
                yield f"{stem}.{expert}.{module}.weight", own
    else:  # a convolution has one input for each channel
        yield name, replace(stored, shape=shape[::2]) if shape[1] == 1 else stored
