"""The ops as Triton kernels."""

from torch import Tensor

from engine.core.planes import fuses
from engine.core.quantisation import fuses_quantised
from engine.core.spec import Activation
from engine.device.batch import Batch, SamplingMetadata
from engine.device.delta import DeltaLayer
from engine.device.experts import ExpertMatrices, ExpertSlotTable, Routing
from engine.device.kernels import (
    attention,
    delta,
    grouped,
    linear,
    mapped,
    planes,
    pointwise,
    quantised,
    rope,
    sampling,
)
from engine.device.kernels import routing as router
from engine.device.packed import Packed
from engine.device.quantised import Quantised
from engine.device.reference import Ops


class FusedOps(Ops):
    def __init__(self, multiprocessors: int) -> None:
        self._multiprocessors = multiprocessors

    def move(self, source: Tensor, out: Tensor) -> None:
        mapped.move(source, out)

    def gather_rows(self, table: Tensor, rows: Tensor, out: Tensor) -> None:
        mapped.gather_rows(table, rows, out)

    def ignores_tiling(self, x: Tensor) -> bool:
        return linear.serves(x)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if linear.serves(x):
            linear.linear(x, weight, bias, out)
        else:
            super().linear(x, weight, bias, out)

    def unpack(self, weight: Packed | Quantised, out: Tensor) -> None:
        if isinstance(weight, Packed):
            planes.unpack(weight, out)
        else:
            quantised.unpack(weight, out)

    def linear_packed(
        self,
        x: Tensor,
        weight: Packed | Quantised,
        bias: Tensor | None,
        out: Tensor,
        scratch: Tensor,
        cut_rows: int,
    ) -> None:
        if isinstance(weight, Packed) and fuses(len(x), x.shape[1], x.element_size()):
            planes.multiply(x, weight, bias, out, self._multiprocessors)
        elif isinstance(weight, Quantised) and fuses_quantised(len(x), x.element_size()):
            quantised.multiply(x, weight, bias, out)
        else:
            super().linear_packed(x, weight, bias, out, scratch, cut_rows)

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, scale: Tensor, epsilon: float, out: Tensor
    ) -> None:
        pointwise.add_norm(residual, branch, scale, epsilon, out)

    def gate(self, gate_up: Tensor, activation: Activation) -> None:
        pointwise.gate(gate_up, activation)

    def norm_and_gate(self, x: Tensor, gates: Tensor, scale: Tensor, epsilon: float) -> None:
        pointwise.norm_and_gate(x, gates, scale, epsilon)

    def rotate_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: Tensor | None, epsilon: float, slots: Tensor, kv: Tensor
    ) -> None:
        rope.rotate_and_store(qkv, rotations, norms, epsilon, slots, kv)

    def attend(
        self, qkv: Tensor, kv: Tensor, batch: Batch, window: int | None, scale: float, out: Tensor
    ) -> None:
        attention.attend(qkv, kv, batch, window, scale, out, self._multiprocessors)

    def gated_delta_rule(self, inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
        delta.gated_delta_rule(inputs, layer, batch, out)

    def route(self, scores: Tensor, slots: Tensor, normalised: bool, routing: Routing) -> None:
        router.route(scores, slots, normalised, routing)

    def admit(self, ledger: ExpertSlotTable, layer: int, counts: Tensor | None, passing: bool) -> None:
        router.admit(ledger, layer, counts, passing)

    def fetch(self, records: Tensor, slots: Tensor, places: Tensor, missed: Tensor) -> None:
        router.fetch(records, slots, places, missed)

    def linear_experts(self, x: Tensor, matrices: ExpertMatrices, routing: Routing, out: Tensor) -> None:
        grouped.multiply(x, matrices, routing, out)

    def combine(self, results: Tensor, routing: Routing, gates: Tensor | None, out: Tensor) -> None:
        router.combine(results, routing, gates, out)

    def apply_grammar_mask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        sampling.apply_grammar_mask(logits, rows, masks)

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> Tensor:
        return sampling.sample(logits, draws)
