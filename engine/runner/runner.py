"""Runs one step on the device: drafting if any, an exact pass, then sampling."""

from dataclasses import replace
from functools import cache, partial
from time import perf_counter, time

from torch import Tensor

from engine.core.events import PassTimes
from engine.core.plan import Plan, blocks_for
from engine.core.request import Request, SamplingParams
from engine.core.step import Chunk, Step, StepResult
from engine.device.base import Device, Work
from engine.runner.drafter import Drafter
from engine.runner.forward import Forward
from engine.runner.logprobs import PromptScorer
from engine.runner.masks import run_with_masks
from engine.runner.sampler import begin_sampling
from engine.runner.speculator import Speculator
from engine.weights.arena import DeviceArena
from engine.weights.source import Progress, WeightSource


class Runner:
    def __init__(
        self,
        plan: Plan,
        device: Device,
        source: WeightSource,
        progress: Progress,
        draft_source: WeightSource | None = None,
    ) -> None:
        """`draft_source` has the draft model's weights, if the plan uses one."""
        self._device = device
        self._last_pass_s = 0.0
        draft = None
        with device.active():
            arena = DeviceArena(device.allocate(plan.memory.arena_bytes))
            draft_arena = DeviceArena(arena.take_bytes(plan.memory.draft_bytes))
            self._exact = Forward.load(plan, device, arena, source, progress)
            if plan.draft and draft_source:
                draft = Forward.load(plan.draft, device.beside(), draft_arena, draft_source, progress)
            elif plan.draft:
                draft = self._exact.top_planes(plan.draft, device.beside(), draft_arena)
            assert arena.free_bytes == draft_arena.free_bytes == 0, "the plan and the runner disagree"
            device.download()  # the draft's queue does not wait for this one
        device.release()
        self._models = [self._exact, draft] if draft else [self._exact]
        self.drafter = Drafter(draft, own_kv=draft_source is not None) if draft else None
        self.speculator = Speculator(plan, self.drafter) if plan.speculation else None
        if plan.hardware.fused:
            for model in self._models:
                _warm_up(model)

    def run(self, step: Step, meanwhile: Work = lambda: None) -> StepResult:
        """Calls `meanwhile` once: while the device works if launching is quick, and otherwise first."""
        speculator = self.speculator
        try:
            if speculator is None:
                return self._pass(step.chunks, meanwhile)
            meanwhile = cache(meanwhile)
            chunks = speculator.propose(step, meanwhile)
            result = self._pass(chunks, meanwhile)
            return replace(speculator.settle(step, result.tokens, result.times), scores=result.scores)
        except KeyboardInterrupt:  # in a notebook, the engine outlives Ctrl-C
            with self._device.active():
                self._exact.weights.ring.rewind()
            if speculator is not None:
                speculator.forget()
            raise

    def last_logits(self, rows: int) -> Tensor:
        """A host copy of the model's logits for the latest pass's first chunks."""
        return self._exact.logits[:rows].to("cpu", copy=True)

    def close(self) -> None:
        """Free the device's and the host's memory now, whoever still refers to this runner."""
        while self._models:
            self._models.pop().weights.host.close()
        del self._exact, self.drafter, self.speculator
        self._device.release()

    def _pass(self, chunks: list[Chunk], meanwhile: Work) -> StepResult:
        device, ring = self._device, self._exact.weights.ring
        with device.active():
            start_s, began_s = time(), perf_counter()
            ring.begin_pass(self.speculator.draft_ahead if self.speculator else None)
            scorer = PromptScorer(device, chunks) if any(chunk.scores for chunk in chunks) else None
            forward = partial(self._exact.run, scorer=scorer.take if scorer else None)
            logits, masks = run_with_masks(device, forward, chunks, meanwhile, self._last_pass_s)
            tokens = begin_sampling(device, logits, chunks, masks)
            transfers = ring.end_pass()
            sampled, scored = tokens(), scorer.collect() if scorer else {}
            self._last_pass_s = perf_counter() - began_s
            return StepResult(sampled, PassTimes(start_s, self._last_pass_s, transfers), scores=scored)


def _warm_up(model: Forward) -> None:
    """Compile every kernel and capture every graph now, so that no request waits for that."""
    plan, ring = model.plan, model.weights.ring
    everything = SamplingParams(top_k=2, top_p=0.5, repetition_penalty=2, logprobs=1)
    longest = min(plan.step_tokens, plan.max_model_len)
    with model.device.active():
        for length, params in (
            (longest, everything),
            (min(2, longest), SamplingParams()),
            (1, SamplingParams()),
        ):
            request, blocks = Request("warm-up", [0] * length, params, 0), list(range(blocks_for(length)))
            chunks = [Chunk(request, 0, request.prompt, blocks, [])]
            ring.begin_pass()
            collect = begin_sampling(model.device, model.run(chunks), chunks, masks={0: b"\xff" * 4})
            ring.end_pass()
            collect()
        model.prepare_shapes()
