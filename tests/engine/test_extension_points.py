"""A weight format and a KV shape that the engine has never seen."""

from dataclasses import dataclass, replace

import pytest
import torch

from engine.core.formats.base import WeightFormat
from engine.core.spec import LayerSpec
from engine.device.encoded import EncodedWeight
from engine.models.config import read_spec
from engine.weights.formats.base import WeightMethod
from engine.weights.formats.registry import METHODS
from engine.weights.source import read_rows
from tests.support import models
from tests.support.models import load, logits_of_every_step, prompt, request


@dataclass(frozen=True)
class HalvesFormat(WeightFormat):
    """A float32 as two planes: its high 16 bits and its low 16 bits."""

    plane_bits = (16, 16)

    def plane_row_bytes(self, columns):
        return (2 * columns, 2 * columns)

    def plane_dtype(self, compute_dtype):
        return "int16"


@dataclass(frozen=True)
class Halves(EncodedWeight):
    high: torch.Tensor
    low: torch.Tensor
    format = HalvesFormat()

    @property
    def shape(self):
        return self.high.shape[-2:]

    def rows(self, rows):
        return Halves(self.high[rows], self.low[rows])

    def expert(self, expert, slot):
        return Halves(self.high[slot], self.low[slot])

    def unpack(self, out):
        out.copy_(torch.stack([self.low, self.high], dim=2).view(torch.float32).squeeze(2))


class HalvesMethod(WeightMethod):
    def load_tile(self, tile, planes, source, scratch):
        values = torch.empty(tile.rows, tile.columns, 1)
        read_rows(source, self.weight, tile.first_row, values[:, :, 0])
        low, high = values.view(torch.int16).unbind(2)
        planes[0].copy_(high)
        planes[1].copy_(low)

    def view(self, planes, first_row=0):
        return Halves(*planes)


def logits_of(engine):
    return logits_of_every_step(engine, request("a", prompt(40)), request("b", prompt(7, seed=1)))


@pytest.mark.parametrize("resident_layers", [3, 1])
def test_a_new_weight_format_is_planned_loaded_streamed_and_multiplied(tiny, monkeypatch, resident_layers):
    monkeypatch.setitem(METHODS, HalvesFormat, HalvesMethod)
    engine = load(tiny, weight_format=HalvesFormat(), resident_layers=resident_layers)
    assert bool(engine.plan.streamed_bytes) == (resident_layers < 3)
    torch.testing.assert_close(logits_of(engine), logits_of(load(tiny)), atol=1e-4, rtol=0)


def with_kv_heads_repeated(spec, layer):
    """The layer gets a copy of its KV head for each query head, which computes the same."""

    def repeated(weight):
        if not weight.name.startswith(f"{layer}.qkv"):
            return weight
        query, *keys_and_values = weight.parts
        heads = [
            replace(part, span=range(row, row + spec.head_size))
            for part in keys_and_values
            for row in part.rows[:: spec.head_size]
            for _ in range(spec.heads // spec.kv_heads)
        ]
        return replace(weight, parts=(query, *heads))

    layers = list(spec.layers)
    layers[layer] = LayerSpec(kv_heads=spec.heads)
    matrices = tuple(map(repeated, spec.matrices))
    return replace(spec, layers=tuple(layers), matrices=matrices, vectors=tuple(map(repeated, spec.vectors)))


def test_layer_groups_can_differ_in_their_number_of_kv_heads(tiny, monkeypatch):
    uniform = load(tiny)
    monkeypatch.setattr(models, "read_spec", lambda model: with_kv_heads_repeated(read_spec(model), 1))
    mixed = load(tiny)
    assert [group.kv_heads for group in mixed.plan.spec.attention_groups] == [2, 4]
    assert mixed.plan.block_bytes * 3 == uniform.plan.block_bytes * 4
    torch.testing.assert_close(logits_of(mixed), logits_of(uniform), atol=1e-4, rtol=0)
