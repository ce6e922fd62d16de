"""The one decoder. It holds names, never weights, and writes only into the plan's buffers."""

from collections.abc import Mapping

from torch import Tensor

from engine.core.plan import Plan
from engine.core.spec import HEAD
from engine.device.batch import Batch
from engine.device.reference import Ops
from engine.models.rope import rope_frequencies
from engine.weights.store import WeightStore


class Decoder:
    def __init__(
        self, plan: Plan, ops: Ops, weights: WeightStore, buffers: Mapping[str, Tensor], kv: Tensor
    ) -> None:
        """`kv` is [block, layer, key or value, KV head, token, head size]: a block is one range of bytes."""
        self._spec = plan.spec
        self._ops = ops
        self._weights = weights
        self._buffers = buffers
        self._layer_kv = kv.unbind(1)
        frequencies, self._rope_factor = rope_frequencies(plan.spec, plan.max_model_len)
        self._frequencies = buffers["frequencies"].copy_(frequencies)

    def forward(self, batch: Batch, rows: Tensor | None = None) -> None:
        """Store the batch's KV, and fill the `logits` buffer: for these rows, or for each chunk's last."""
        rows = batch.last_rows if rows is None else rows
        ops, weights, epsilon = self._ops, self._weights, self._spec.norm_epsilon
        residual, branch, normed, qkv, attended, gate_up, rotations = (
            self._buffers[name][: len(batch.tokens)]
            for name in ("residual", "branch", "normed", "qkv", "attended", "gate_up", "rotations")
        )
        last, logits = (self._buffers[name][: len(rows)] for name in ("last", "logits"))
        activated = gate_up[:, : self._spec.mlp]

        weights.embed(batch.tokens, out=residual)
        ops.rotations(batch.positions, self._frequencies, self._rope_factor, out=rotations)
        for index, (layer, kv) in enumerate(zip(self._spec.layers, self._layer_kv, strict=True)):
            scale = weights.vectors[f"{index}.attention_norm"]
            ops.add_norm(residual, branch if index else None, scale, epsilon, out=normed)
            weights.multiply(f"{index}.qkv", normed, out=qkv)
            head_norms = weights.vectors.get(f"{index}.head_norms")
            ops.rotate_and_store(qkv, rotations, head_norms, epsilon, batch.slots, kv)
            ops.attend(qkv, kv, batch, layer.window, out=attended)
            weights.multiply(f"{index}.out", attended, out=branch)

            ops.add_norm(residual, branch, weights.vectors[f"{index}.mlp_norm"], epsilon, out=normed)
            weights.multiply(f"{index}.gate_up", normed, out=gate_up)
            ops.gate(gate_up)
            weights.multiply(f"{index}.down", activated, out=branch)

        ops.add_norm(residual, branch, weights.vectors["final_norm"], epsilon, out=normed)
        ops.gather_rows(normed, rows, out=last)
        weights.multiply(HEAD, last, out=logits)
