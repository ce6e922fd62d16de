"""The tensors in a model's safetensors files, under the names that a text-only checkpoint would use."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.core.errors import ModelError
from engine.weights.files import fetch, read_json, require

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# Only a few are mapped at a time, so pages already read can leave the process.
_OPEN_SHARDS = 4
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True, slots=True)
class Stored:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    within: tuple[int, int] | None = None
    """If it is part of a stack of experts: which one, and its first row there."""

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"


class Tensors:
    """Opening downloads what is missing and reads every header."""

    def __init__(self, model: str) -> None:
        self.paths = _shards(model)
        self.stored: dict[str, Stored] = {}
        self._open = lru_cache(_OPEN_SHARDS)(_open)
        for path in self.paths:
            shard = self._open(path)
            for key in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                view = shard.get_slice(key)
                self.stored.update(_named(Stored(path, key, view.get_dtype(), tuple(view.get_shape()))))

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


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"The checkpoint's file {path} is cut off or damaged: {error}") from error


def _named(stored: Stored) -> Iterator[tuple[str, Stored]]:
    name, shape = stored.key.replace("language_model.", ""), stored.shape
    stem, _, last = name.rpartition(".")
    if len(shape) != 3:
        yield name, stored
    elif stem.endswith(".experts") and (modules := _STACKED_EXPERTS.get(last)):
        rows = shape[1] // len(modules)
        for expert in range(shape[0]):
            for nth, module in enumerate(modules):
                own = replace(stored, shape=(rows, shape[2]), within=(expert, nth * rows))
                yield f"{stem}.{expert}.{module}.weight", own
    else:  # a convolution has one input for each channel
        yield name, replace(stored, shape=shape[::2]) if shape[1] == 1 else stored


def _shards(model: str) -> list[Path]:
    if single := fetch(model, _SINGLE):
        return [single]
    index = fetch(model, _INDEX)
    if index is None:
        raise ModelError(
            f"Found neither {_SINGLE} nor {_INDEX} for {model}; only safetensors checkpoints load. "
            "In place of a GGUF file, use the original checkpoint with --quantization."
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} has no weight_map.")
    # Some repositories hold their weights twice, so only the files that the index names are fetched.
    return [require(model, name) for name in sorted(set(map(str, weight_map.values())))]
