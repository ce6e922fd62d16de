"""One model's forward pass over any chunks: padded, uploaded, and replayed from a graph if it has one."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, SHARING_BUFFERS, Buffer, PassShape, Plan
from engine.core.step import Chunk
from engine.device.base import Device, Work
from engine.models.decoder import Decoder, Scorer
from engine.runner.inputs import StepInputs
from engine.weights.arena import DeviceArena, view_as
from engine.weights.loader import load_weights
from engine.weights.source import Progress, WeightSource
from engine.weights.store import WeightStore


class Forward:
    """Use it while its device is active."""

    def __init__(self, plan: Plan, weights: WeightStore, buffers: Mapping[str, Tensor], kv: Tensor) -> None:
        self.plan = plan
        self.weights = weights
        self.device = weights.device
        self.logits = buffers["logits"]
        self._kv = kv
        self._decoder = Decoder(plan, self.device.ops, weights, buffers, kv)
        self._inputs = StepInputs(plan, self.device, buffers["inputs"])
        self._replays: dict[PassShape, Work] = {}

    @classmethod
    def load(
        cls, plan: Plan, device: Device, arena: DeviceArena, source: WeightSource, progress: Progress
    ) -> "Forward":
        # KV comes last, next to the weights, so that the boundary between them is one offset.
        spec, buffers = plan.spec, _take_buffers(plan, arena)
        weights = load_weights(plan, source, device, arena, buffers["unpacked"], progress)
        kv_shape = (plan.kv_blocks, len(spec.layers), 2, spec.kv_heads, BLOCK_TOKENS, spec.head_size)
        return cls(plan, weights, buffers, arena.take(Buffer(kv_shape, plan.dtype)))

    def top_planes(self, draft: Plan, device: Device, arena: DeviceArena) -> "Forward":
        """The draft that this model's resident planes make. It reads and writes the same KV."""
        buffers = _take_buffers(draft, arena)
        return Forward(
            draft, self.weights.top_planes(draft.tiles, device, buffers["unpacked"]), buffers, self._kv
        )

    def run(
        self, chunks: Sequence[Chunk], meanwhile: Work = lambda: None, scorer: Scorer | None = None
    ) -> Tensor:
        """Queue a pass, and return the logits that it will leave, a row for each chunk.

        Calls `meanwhile` once: while the device works if launching is quick, and otherwise first.
        """
        counts = [len(chunk.tokens) for chunk in chunks]
        decodes = counts.count(1)
        exact = PassShape(sum(counts), decodes, len(chunks) - decodes)
        shape = next((each for each in self.plan.shapes if each.holds(exact) and not scorer), exact)
        self._inputs.upload(chunks, shape)
        if shape in self._replays and not scorer:
            self._replays[shape]()
            meanwhile()
        else:
            meanwhile()
            self._decoder.forward(self._inputs.batch(shape, max(counts)), scorer)
        if exact.prefills and shape.decodes > decodes:
            # Close the gap that the padded decodes left, so that row i belongs to chunk i.
            for offset in range(exact.prefills):
                self.device.ops.move(self.logits[shape.decodes + offset], self.logits[decodes + offset])
        return self.logits[: len(chunks)]

    def prepare_shapes(self) -> None:
        """Compile what each padded shape needs, and capture it if the plan has graphs."""
        plan, ring = self.plan, self.weights.ring
        # Kernels choose their variant by a pass's size, which among decodes stops mattering at 32.
        for shape in (
            plan.shapes if plan.graphs else [each for each in plan.shapes if each.tokens in (2, 16, 32)]
        ):
            batch = self._inputs.batch(shape, max(shape.tokens - shape.decodes, 1))
            forward = partial(self._decoder.forward, batch)
            # First a pass of nothing but padding, since nothing may be compiled during a capture.
            self._inputs.upload([], shape)
            ring.begin_pass()
            forward()
            ring.end_pass()
            self.device.download()
            if plan.graphs:
                self._replays[shape] = self.device.capture(forward)


def _take_buffers(plan: Plan, arena: DeviceArena) -> dict[str, Tensor]:
    shared = arena.take_bytes(max(plan.buffers[name].nbytes for name in SHARING_BUFFERS))
    return {
        name: view_as(shared, buffer) if name in SHARING_BUFFERS else arena.take(buffer)
        for name, buffer in plan.buffers.items()
    }
