"""One model's forward pass over any chunks: padded, uploaded, and replayed from a graph if it has one."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from engine.core.plan import PassPlan, PassShape
from engine.core.step import Chunk
from engine.device.base import Work
from engine.device.batch import Batch
from engine.models.decoder import Decoder, Scorer
from engine.runner.inputs import StepInputs
from engine.weights.store import WeightStore


class Forward:
    """Use it while its device is active."""

    def __init__(
        self, plan: PassPlan, weights: WeightStore, buffers: Mapping[str, Tensor], kv: Tensor, blocks: Tensor
    ) -> None:
        self.plan = plan
        self.weights = weights
        self.device = weights.device
        self.logits = buffers["logits"]
        self._decoder = Decoder(plan, self.device.ops, weights, buffers, kv, blocks)
        self._inputs = StepInputs(plan, self.device, buffers["inputs"])
        self._replays: dict[PassShape, Work] = {}
        self._compiled: set[PassShape] = set()

    def run(
        self, chunks: Sequence[Chunk], meanwhile: Work = lambda: None, scorer: Scorer | None = None
    ) -> Tensor:
        """Queue a pass, and return the logits that it will leave, a row for each chunk.

        Calls `meanwhile` once: while the device works if launching is quick, and otherwise first.
        """
        counts = [len(chunk.tokens) for chunk in chunks]
        decodes = counts.count(1)
        exact = PassShape(sum(counts), decodes, len(chunks) - decodes)
        shape = next((each for each in self.plan.padded_shapes if each.can_hold(exact) and not scorer), exact)
        self._inputs.upload(chunks, shape)
        if shape in self._compiled and not scorer:
            self._replay(shape)()
            meanwhile()
        else:
            meanwhile()
            padded = self.plan.uses_cuda_graphs and shape in self.plan.padded_shapes and not scorer
            self._decoder.forward(
                self._batch(shape) if padded else self._inputs.batch(shape, max(counts)), scorer
            )
            self._compiled.update([shape] * padded)
        if exact.num_prefills and shape.num_decodes > decodes:
            # Close the gap that the padded decodes left, so that row i belongs to chunk i.
            for offset in range(exact.num_prefills):
                self.device.ops.move(self.logits[shape.num_decodes + offset], self.logits[decodes + offset])
        return self.logits[: len(chunks)]

    def prepare_shapes(self, capture: bool) -> None:
        """Compile what each padded shape needs. Graphs that are not captured now are when next needed."""
        plan, ring, capture = self.plan, self.weights.ring, capture and self.plan.uses_cuda_graphs
        # Kernels choose their variant by a pass's size. These sizes of decode meet every variant.
        sizes = (1, 2, 16, 32, max((shape.num_decodes for shape in plan.padded_shapes), default=0))
        for shape in (
            plan.padded_shapes if capture else [s for s in plan.padded_shapes if s.num_tokens in sizes]
        ):
            # First a pass of nothing but padding, since nothing may be compiled during a capture.
            self._inputs.upload([], shape)
            ring.begin_pass()
            self._decoder.forward(self._batch(shape))
            ring.end_pass()
            self.device.download()
            if capture:
                self._compiled.add(shape)
                self._replay(shape)

    def forget_graphs(self) -> None:
        self._replays.clear()
        self.device.forget_captures()

    def _replay(self, shape: PassShape) -> Work:
        if shape not in self._replays:
            self._replays[shape] = self.device.capture(partial(self._decoder.forward, self._batch(shape)))
        return self._replays[shape]

    def _batch(self, shape: PassShape) -> Batch:
        """For any chunks that the shape holds."""
        return self._inputs.batch(shape, max(shape.num_tokens - shape.num_decodes, 1))
