"""Runs one step on the device: a forward pass, then sampling."""

from functools import partial
from time import perf_counter, time

from torch import Tensor

from engine.core.events import PassTimes, Transfer
from engine.core.plan import BLOCK_TOKENS, Buffer, PassShape, Plan, blocks_for
from engine.core.request import Request, SamplingParams
from engine.core.step import Chunk, Step, StepResult
from engine.device.base import Device, Work
from engine.models.decoder import Decoder
from engine.runner.inputs import StepInputs
from engine.runner.sampler import sample
from engine.weights.arena import DeviceArena
from engine.weights.loader import Progress, WeightSource, load_weights


class Runner:
    def __init__(self, plan: Plan, device: Device, source: WeightSource, progress: Progress) -> None:
        self._plan = plan
        self._device = device
        self._replays: dict[PassShape, Work] = {}
        spec = plan.spec
        with device.active():
            # KV comes last, next to the weights, so that the boundary between them is one offset.
            arena = DeviceArena(device, plan.memory.arena_bytes)
            buffers = {name: arena.take(buffer) for name, buffer in plan.buffers.items()}
            self._weights = load_weights(plan, source, device, arena, progress)
            kv_shape = (plan.kv_blocks, len(spec.layers), 2, spec.kv_heads, BLOCK_TOKENS, spec.head_size)
            kv = arena.take(Buffer(kv_shape, plan.dtype))
            assert arena.free_bytes == 0, "the plan and the runner disagree about the arena"
            self._decoder = Decoder(plan, device.ops, self._weights, buffers, kv)
            self._inputs = StepInputs(plan, device, buffers["inputs"])
            self._logits = buffers["logits"]
        device.release()
        if plan.hardware.fused:
            self._warm_up()

    def run(self, step: Step, meanwhile: Work = lambda: None) -> StepResult:
        """Calls `meanwhile` once: while the device works if launching is quick, and otherwise first."""
        ring, transfers = self._weights.ring, list[Transfer]()
        with self._device.active():
            start_s, began_s = time(), perf_counter()
            ring.begin_pass()
            try:
                logits = self._forward(step.chunks, meanwhile)
                tokens = sample(self._device, logits, step.chunks, lambda: transfers.extend(ring.end_pass()))
            except KeyboardInterrupt:
                ring.rewind()  # in a notebook, the engine outlives Ctrl-C
                raise
        times = PassTimes(start_s, perf_counter() - began_s, transfers)
        return StepResult(tokens, sum(transfer.nbytes for transfer in transfers), times)

    def last_logits(self, rows: int) -> Tensor:
        """A host copy of the model's logits for the latest step's first chunks."""
        return self._logits[:rows].to("cpu", copy=True)

    def close(self) -> None:
        """Free the device's and the host's memory now, whoever still refers to this runner."""
        self._weights.host.close()
        self._replays.clear()
        del self._weights, self._decoder, self._inputs, self._logits
        self._device.release()

    def _forward(self, chunks: list[Chunk], meanwhile: Work) -> Tensor:
        counts = [len(chunk.tokens) for chunk in chunks]
        decodes = counts.count(1)
        exact = PassShape(sum(counts), decodes, len(chunks) - decodes)
        shape = next((each for each in self._plan.shapes if each.holds(exact)), exact)
        self._inputs.upload(chunks, shape)
        if shape in self._replays:
            self._replays[shape]()
            meanwhile()
        else:
            meanwhile()
            self._decoder.forward(self._inputs.batch(shape, max(counts)))
        if exact.prefills and shape.decodes > decodes:
            # Close the gap that the padded decodes left, so that row i belongs to chunk i.
            for offset in range(exact.prefills):
                self._device.ops.move(self._logits[shape.decodes + offset], self._logits[decodes + offset])
        return self._logits[: len(chunks)]

    def _warm_up(self) -> None:
        """Compile every kernel and capture every graph now, so that no request waits for that."""
        plan = self._plan

        def chunk(length: int, params: SamplingParams) -> Chunk:
            prompt = [0] * length
            return Chunk(
                Request("warm-up", prompt, params, 0), 0, prompt, list(range(blocks_for(length))), []
            )

        everything = SamplingParams(top_k=2, top_p=0.5, repetition_penalty=2, logprobs=1)
        self.run(Step([chunk(min(plan.step_tokens, plan.max_model_len), everything)]))
        for length, count in ((2, 1), (1, 1), (1, min(2, plan.max_sequences))):
            self.run(Step([chunk(length, SamplingParams())] * count))
        for shape in plan.shapes if plan.graphs else ():
            self._capture(shape)

    def _capture(self, shape: PassShape) -> None:
        forward = partial(
            self._decoder.forward, self._inputs.batch(shape, max(shape.tokens - shape.decodes, 1))
        )
        with self._device.active():
            # First a pass of nothing but padding, since nothing may be compiled during a capture.
            self._inputs.upload([], shape)
            self._weights.ring.begin_pass()
            forward()
            self._weights.ring.end_pass()
            self._device.mark().synchronize()
            self._replays[shape] = self._device.capture(forward)
