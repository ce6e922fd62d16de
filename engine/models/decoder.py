"""The one decoder. It holds names, never weights, and writes only into the plan's buffers."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from engine.core.plan import PassPlan
from engine.core.spec import HEAD
from engine.device.batch import Batch
from engine.device.delta import DeltaLayer
from engine.device.experts import Routing
from engine.device.reference import Ops
from engine.models.rope import rope_frequencies
from engine.weights.store import WeightStore

Scorer = Callable[[int, Tensor], None]
"""Takes every token's logits, a slice of the vocabulary at a time, after the slice's first id."""


class Decoder:
    def __init__(
        self,
        plan: PassPlan,
        ops: Ops,
        weights: WeightStore,
        buffers: Mapping[str, Tensor],
        kv: Tensor,
        blocks: Tensor,
    ) -> None:
        """`kv` is [block, layer, key or value, KV head, token, head size]: a block is one range of bytes.

        `blocks` has those bytes, in which recurrent states lie too.
        """
        spec = self._spec = plan.spec
        self._ops = ops
        self._weights = weights
        self._buffers = buffers
        attending = [index for index, layer in enumerate(spec.layers) if not layer.recurrent]
        self._kv = dict(zip(attending, kv.unbind(1), strict=True))
        recurring = [index for index, layer in enumerate(spec.layers) if layer.recurrent]
        self._deltas = {
            index: DeltaLayer(
                *(blocks, plan.state, plan.state.offset_bytes(nth)),
                *(weights.vectors[f"{index}.delta_taps"], weights.vectors[f"{index}.delta_decay"]),
            )
            for nth, index in enumerate(recurring)
            if plan.state
        }
        self._ropes = []
        for rope, memory in zip(spec.ropes, buffers["frequencies"], strict=True):
            frequencies, factor = rope_frequencies(spec, rope, plan.max_model_len)
            self._ropes.append((memory.copy_(frequencies), factor))
        # Rounded, as the model was trained with it.
        self._embedding_scale = torch.tensor(spec.embedding_scale).to(getattr(torch, plan.dtype)).item()

    def forward(self, batch: Batch, scorer: Scorer | None = None) -> None:
        """Store the batch's KV, and leave the logits of each chunk's last token in the `logits` buffer."""
        ops, weights, epsilon = self._ops, self._weights, self._spec.norm_epsilon
        residual, branch, normed = self._rows(len(batch.tokens), "residual", "branch", "normed")
        last, logits = self._rows(len(batch.counts), "last", "logits")

        weights.embed(batch.tokens, out=residual)
        if self._embedding_scale != 1:
            ops.scale(residual, self._embedding_scale)
        for (frequencies, factor), rotations in zip(self._ropes, self._buffers["rotations"], strict=True):
            ops.rotations(batch.positions, frequencies, factor, out=rotations[: len(normed)])
        for index, layer in enumerate(self._spec.layers):
            scale = weights.vectors[f"{index}.attention_norm"]
            ops.add_norm(residual, branch if index else None, scale, epsilon, out=normed)
            (self._recall if layer.recurrent else self._attend)(index, batch, normed, out=branch)
            self._norm_if_it_has(f"{index}.attended_norm", branch)

            ops.add_norm(residual, branch, weights.vectors[f"{index}.mlp_norm"], epsilon, out=normed)
            if f"{index}.gate_up" in weights.matrices:
                self._mlp(index, normed, out=branch)
            if f"{index}.router" in weights.matrices:
                self._mix_experts(index, batch, normed, out=branch)
            self._norm_if_it_has(f"{index}.down_norm", branch)

        ops.add_norm(residual, branch, weights.vectors["final_norm"], epsilon, out=normed)
        ops.gather_rows(normed, batch.last_rows, out=last)
        if scorer is None:
            weights.multiply(HEAD, last, out=logits)
        else:
            self._head_in_slices(normed, last, logits, scorer)

    def _attend(self, index: int, batch: Batch, x: Tensor, out: Tensor) -> None:
        ops, weights, spec, layer = self._ops, self._weights, self._spec, self._spec.layers[index]
        projected, attended = self._rows(len(x), "qkv", "attended")
        qkv, gates = projected.tensor_split([(spec.heads + 2 * spec.kv_heads) * spec.head_size], dim=1)
        rotations, kv = self._buffers["rotations"][layer.rope, : len(x)], self._kv[index]

        weights.multiply(f"{index}.qkv", x, out=projected)
        head_norms = weights.vectors.get(f"{index}.head_norms")
        ops.rotate_and_store(qkv, rotations, head_norms, spec.norm_epsilon, batch.slots, kv)
        ops.attend(qkv, kv, batch, layer.window, spec.attention_scale, out=attended)
        if spec.gated:
            ops.gate_by_sigmoid(attended, gates)
        weights.multiply(f"{index}.out", attended, out=out)

    def _recall(self, index: int, batch: Batch, x: Tensor, out: Tensor) -> None:
        ops, weights, delta = self._ops, self._weights, self._deltas[index]
        shape = delta.layout.shape
        projected, recalled = self._rows(len(x), "delta_in", "recalled")
        gates, inputs = projected.tensor_split([shape.values], dim=1)

        weights.multiply(f"{index}.delta_in", x, out=projected[:, : shape.values + shape.channels])
        weights.multiply(
            f"{index}.delta_rates", x, out=inputs.narrow(1, shape.channels, 2 * shape.value_heads)
        )
        ops.gated_delta_rule(inputs, delta, batch, out=recalled)
        ops.norm_and_gate(recalled, gates, weights.vectors[f"{index}.delta_norm"], self._spec.norm_epsilon)
        weights.multiply(f"{index}.delta_out", recalled, out=out)

    def _mlp(self, index: int, x: Tensor, out: Tensor) -> None:
        (gate_up,) = self._rows(len(x), "gate_up")
        self._weights.multiply(f"{index}.gate_up", x, out=gate_up)
        self._ops.gate(gate_up, self._spec.activation)
        self._weights.multiply(f"{index}.down", gate_up[:, : self._spec.mlp], out=out)

    def _mix_experts(self, index: int, batch: Batch, x: Tensor, out: Tensor) -> None:
        """With a shared expert, `out` has its result already."""
        ops, weights, mixture = self._ops, self._weights, self._spec.moe
        assert mixture and weights.experts
        scores, chosen, shares = self._rows(len(x), "scores", "chosen", "shares")
        gate_up, results = self._rows(chosen.numel(), "expert_gate_up", "expert_results")
        routing = Routing(chosen, shares, self._buffers["member_counts"], self._buffers["members"])

        weights.multiply(f"{index}.router", x, out=scores)
        ops.route(scores, batch.slots, mixture.normalised, routing)
        with weights.experts.lease(index, routing) as (first, second):
            ops.linear_experts(x, first, routing, out=gate_up)
            ops.gate(gate_up, self._spec.activation)
            ops.linear_experts(gate_up[:, : mixture.mlp], second, routing, out=results)
        ops.combine(results, routing, scores[:, -1] if mixture.shared else None, out=out)

    def _norm_if_it_has(self, name: str, branch: Tensor) -> None:
        if (scale := self._weights.vectors.get(name)) is not None:
            self._ops.add_norm(branch, None, scale, self._spec.norm_epsilon, out=branch)

    def _rows(self, count: int, *names: str) -> list[Tensor]:
        return [self._buffers[name][:count] for name in names]

    def _head_in_slices(self, normed: Tensor, last: Tensor, logits: Tensor, scorer: Scorer) -> None:
        """The slices lie where the residual was. Their shapes vary, so they use no kernel that compiles."""
        linear, memory = Ops().linear, self._buffers["residual"].view(-1)
        width = len(memory) // len(normed) // 8 * 8
        for first_id, rows in self._weights.plain_rows(HEAD):
            linear(last, rows, None, logits.narrow(1, first_id, len(rows)))
            for offset, part in zip(range(0, len(rows), width), rows.split(width), strict=True):
                out = memory[: len(normed) * len(part)].view(len(normed), -1)
                linear(normed, part, None, out)
                scorer(first_id + offset, out)
