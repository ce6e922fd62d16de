"""Reads rows of tensors from safetensors files."""

import logging
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.spec import ModelSpec, Part
from engine.weights.files import fetch, read_json, require

logger = logging.getLogger(__name__)

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Checkpoint:
    """Opening downloads what is missing and checks every header, so a bad file is refused before loading."""

    def __init__(self, model: str, spec: ModelSpec) -> None:
        self._path_of: dict[str, Path] = {}
        self._used: dict[str, tuple[int, ...]] = {}
        self._opened: tuple[Path, Any] | None = None
        headers = {}
        for path in _shards(model):
            shard = self._open(path)
            for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                self._path_of[name] = path
                view = shard.get_slice(name)
                headers[name] = (view.get_dtype(), tuple(view.get_shape()))

        for weight in (spec.embedding, *spec.matrices, *spec.vectors):
            for part in weight.parts:
                if part.name not in headers:
                    raise ModelError(f"The checkpoint of {model} lacks the tensor {part.name}.")
                self._check_header(part, *headers[part.name])
                self._used[part.name] = part.shape
        stored = _DTYPES[headers[spec.matrices[0].parts[0].name][0]]
        if spec.dtype not in (None, stored, "float32"):
            logger.warning(
                "The config of %s says %s, but its tensors are %s. Only --dtype %s keeps them exact.",
                *(model, spec.dtype, stored, stored),
            )
        if spec.tied and "lm_head.weight" in headers:
            self._check_tied(model, spec.embedding.parts[0])

    @cached_property
    def revision(self) -> str:
        """A digest of the hub's commit, if the files are from there, and of every tensor's first values.

        A folder has no revision of its own, and to hash all of it would double the time to load.
        """
        commits = {p.parent.name for p in self._path_of.values() if p.parent.parent.name == "snapshots"}
        digest = blake2b(repr(sorted(commits)).encode(), digest_size=8)
        for name in sorted(self._used):
            rows = 1 if len(self._used[name]) > 1 else self._used[name][0]
            digest.update(self._rows(name, 0, rows).contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        rows = self._rows(part.name, first_row, len(out))
        if out.dtype == torch.float16 != rows.dtype and rows.abs().max().item() > torch.finfo(out.dtype).max:
            raise ModelError(
                f"{part.name} holds values too large for float16. Use --dtype bfloat16 or float32."
            )
        out.copy_(rows)

    def _rows(self, name: str, first_row: int, count: int) -> Tensor:
        rows: Tensor = self._open(self._path_of[name]).get_slice(name)[first_row : first_row + count]
        return rows

    def _open(self, path: Path) -> Any:
        """One shard is mapped at a time, so pages already read can leave the process."""
        if self._opened is None or self._opened[0] != path:
            try:
                self._opened = (path, safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise ModelError(f"The checkpoint's file {path} is cut off or damaged: {error}") from error
        return self._opened[1]

    def _check_header(self, part: Part, dtype: str, shape: tuple[int, ...]) -> None:
        where = f"{part.name} in {self._path_of[part.name]}"
        if dtype not in _DTYPES:
            raise ModelError(f"{where} is {dtype}; only unquantised bf16, fp16 and fp32 weights load.")
        if shape != part.shape:
            raise ModelError(f"{where} has shape {list(shape)}, but config.json implies {list(part.shape)}.")

    def _check_tied(self, model: str, embedding: Part) -> None:
        count = min(embedding.shape[0], 256)
        if not torch.equal(self._rows(embedding.name, 0, count), self._rows("lm_head.weight", 0, count)):
            raise ModelError(
                f"The config of {model} ties the embeddings, but its checkpoint has a different "
                "lm_head.weight. Set tie_word_embeddings to false in config.json."
            )


def _shards(model: str) -> list[Path]:
    if single := fetch(model, _SINGLE):
        return [single]
    index = fetch(model, _INDEX)
    if index is None:
        raise ModelError(
            f"Found neither {_SINGLE} nor {_INDEX} for {model}; only safetensors checkpoints load."
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} has no weight_map.")
    # Some repositories hold their weights twice, so only the files that the index names are fetched.
    return [require(model, name) for name in sorted(set(map(str, weight_map.values())))]
