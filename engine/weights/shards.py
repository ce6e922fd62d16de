"""Finds a model's safetensors files, and refuses a folder whose files disagree about them."""

import json
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from engine.core.errors import ModelError
from engine.core.progress import NoProgress, Progress
from engine.weights.files import fetch, is_fetched, read_json, require
from engine.weights.model_errors import missing_checkpoint_error
from engine.weights.stamp import FileVersion

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HEADER_LENGTH_BYTES = 8
# Vision and audio towers, and RoPE tables that the config determines.
_UNUSED = re.compile(
    r"^(model\.)?(language_model\.)*"
    r"(visual|vision_(tower|model|embedder)|audio_tower|embed_(vision|audio)|multi_modal_projector)\."
    r"|\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
)
_MTP_HEAD = re.compile(r"(model\.)?(language_model\.)*mtp\.")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    file_bytes: range
    """Where the whole tensor of that key lies in the file."""
    expert: int | None = None
    """If the key's tensor stacks all of a layer's experts, the one that this describes."""
    first_row: int = 0
    """Where this matrix starts among that expert's rows."""
    row_step: int = 1
    """It is 2 where the rows of the gate and up matrices alternate."""
    is_transposed: bool = False
    """Whether the expert's rows are the stored tensor's columns."""

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"


class Shards:
    """A model's safetensors files. Opening them downloads what is missing, and reads every header."""

    def __init__(self, model: str, progress: Progress = NoProgress, mtp_head: bool = False) -> None:
        """It has the tensors of the text model, or else only those of its MTP head."""

        def is_wanted(key: str) -> bool:
            return not _UNUSED.search(key) and bool(_MTP_HEAD.match(key)) == mtp_head

        index = fetch(model, _INDEX)
        weight_map = _read_weight_map(index) if index else {}
        paths = _find_shards(model, weight_map, progress)
        self.versions = {path: FileVersion.of(path) for path in paths.values()}
        self.tensors = [stored for path in paths.values() for stored in _read_header(path, is_wanted)]
        if index and set(paths) == set(weight_map.values()):
            listed = {key: paths[name] for key, name in weight_map.items() if is_wanted(key)}
            _check_index(index, listed, self.tensors)

    def check_unchanged(self) -> None:
        for path, version in self.versions.items():
            if FileVersion.of(path) != version:
                raise ModelError(f"{path} changed while the model was loading. Start again.")


def open_shard(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"The checkpoint's file {path} is cut off or damaged: {error}") from error


def _read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map.")
    return {key: str(name) for key, name in weight_map.items()}


def _find_shards(model: str, weight_map: dict[str, str], progress: Progress) -> dict[str, Path]:
    """Returns the paths by file name. No other file is fetched, as some repositories have two copies."""
    names = sorted(set(weight_map.values()))
    single = fetch(model, _SINGLE)
    if single and _SINGLE not in names:
        # An index that was left behind without any of its shards describes no other model.
        if any(fetch(model, name) for name in names):
            raise ModelError(
                f"{model} holds both {_SINGLE} and the shards of {_INDEX}. Remove the stale ones."
            )
        return {_SINGLE: single}
    if not names:
        raise missing_checkpoint_error(model, f"has neither {_SINGLE} nor {_INDEX}")
    if missing := [name for name in names if not is_fetched(model, name)]:
        with closing(progress(desc="Downloading the checkpoint", total=len(missing), unit="files")) as bar:
            for name in missing:
                require(model, name)
                bar.update(1)
    return {name: require(model, name) for name in names}


def _read_header(path: Path, is_wanted: Callable[[str], bool]) -> list[TensorInfo]:
    """safetensors validates the header, but does not tell where each tensor lies."""
    keys = open_shard(path).offset_keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        data_start = file.tell()
    tensors = []
    for key in keys:
        if is_wanted(key):
            entry = header[key]
            start, stop = entry["data_offsets"]
            file_bytes = range(data_start + start, data_start + stop)
            tensors.append(TensorInfo(path, key, entry["dtype"], tuple(entry["shape"]), file_bytes))
    return tensors


def _check_index(index: Path, listed: dict[str, Path], tensors: list[TensorInfo]) -> None:
    for stored in tensors:
        if stored.key not in listed:
            raise ModelError(f"{index} does not list {stored}.")
        if listed[stored.key] != stored.path:
            raise ModelError(f"Found {stored}, but {index} puts it in {listed[stored.key].name}.")
    found = {stored.key for stored in tensors}
    for key, path in listed.items():
        if key not in found:
            raise ModelError(f"{index} lists {key}, but {path.name} lacks it.")
