"""Writes synthetic weights as a sharded checkpoint, to measure loading at full size without a download."""

import json
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

from engine.device.discovery import find_device
from engine.models.config import read_config, read_spec
from engine.weights.synthetic import SyntheticWeights

_TENSORS_PER_SHARD = 48


def main(model: str, folder: Path) -> None:
    read_config(model).save_pretrained(folder)
    spec, source = read_spec(model), SyntheticWeights(find_device("auto"))
    parts = list({part.name: part for weight in spec.weights for part in weight.parts}.values())
    weight_map = {}
    for first in range(0, len(parts), _TENSORS_PER_SHARD):
        name, tensors = f"model-{first:05}.safetensors", {}
        for part in parts[first : first + _TENSORS_PER_SHARD]:
            tensors[part.name] = torch.empty(part.shape, dtype=torch.bfloat16)
            source.read(part, 0, tensors[part.name])
            weight_map[part.name] = name
        save_file(tensors, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


if __name__ == "__main__":
    typer.run(main)
