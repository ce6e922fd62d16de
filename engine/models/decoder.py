"""The one decoder. It holds names, never weights, and writes only into the plan's buffers."""

from collections.abc import Callable, Mapping

from torch import Tensor

from engine.core.plan import Plan
from engine.core.spec import HEAD
from engine.device.batch import Batch
from engine.device.reference import Ops
from engine.models.rope import rope_frequencies
from engine.weights.store import WeightStore

Scorer = Callable[[int, Tensor], None]
"""Takes every token's logits, a slice of the vocabulary at a time, after the slice's first id."""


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

    def forward(self, batch: Batch, scorer: Scorer | None = None) -> None:
        """Store the batch's KV, and leave the logits of each chunk's last token in the `logits` buffer."""
        ops, weights, epsilon = self._ops, self._weights, self._spec.norm_epsilon
        residual, branch, normed, qkv, attended, gate_up, rotations = (
            self._buffers[name][: len(batch.tokens)]
            for name in ("residual", "branch", "normed", "qkv", "attended", "gate_up", "rotations")
        )
        last, logits = (self._buffers[name][: len(batch.counts)] for name in ("last", "logits"))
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
        ops.gather_rows(normed, batch.last_rows, out=last)
        if scorer is None:
            weights.multiply(HEAD, last, out=logits)
        else:
            self._head_in_slices(normed, last, logits, scorer)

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
