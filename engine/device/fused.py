"""The ops as Triton kernels."""

from torch import Tensor

from engine.core.planes import fuses
from engine.device.batch import Batch, Draws
from engine.device.kernels import attention, linear, mapped, planes, pointwise, rope, sampling
from engine.device.packed import Packed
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

    def unpack(self, weight: Packed, out: Tensor) -> None:
        planes.unpack(weight, out)

    def linear_packed(
        self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, scratch: Tensor, cut_rows: int
    ) -> None:
        if fuses(len(x), x.shape[1], x.element_size()):
            planes.multiply(x, weight, bias, out)
        else:
            super().linear_packed(x, weight, bias, out, scratch, cut_rows)

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, scale: Tensor, epsilon: float, out: Tensor
    ) -> None:
        pointwise.add_norm(residual, branch, scale, epsilon, out)

    def gate(self, gate_up: Tensor) -> None:
        pointwise.gate(gate_up)

    def rotate_and_store(
        self, qkv: Tensor, rotations: Tensor, norms: Tensor | None, epsilon: float, slots: Tensor, kv: Tensor
    ) -> None:
        rope.rotate_and_store(qkv, rotations, norms, epsilon, slots, kv)

    def attend(self, qkv: Tensor, kv: Tensor, batch: Batch, window: int | None, out: Tensor) -> None:
        attention.attend(qkv, kv, batch, window, out, self._multiprocessors)

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        sampling.forbid(logits, rows, masks)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)
