"""Runs one step on the device: its moves of memory, drafting if any, an exact pass, then sampling."""

from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from time import perf_counter, time
from typing import cast

from torch import Tensor

from engine.core.errors import GenerationError
from engine.core.events import ExpertUse, Move, MoveKind, PassTimes
from engine.core.hashing import kv_fingerprint, model_digest
from engine.core.plan import BLOCK_TOKENS, Plan, blocks_for
from engine.core.request import Request, SamplingParams
from engine.core.step import Chunk, Copy, Resize, Step, StepResult
from engine.device.base import Device, Work
from engine.runner.copier import Copier
from engine.runner.forward import Forward
from engine.runner.levels import load_levels
from engine.runner.logprobs import PromptScorer
from engine.runner.masks import run_with_masks
from engine.runner.sampler import begin_sampling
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
        self._block_bytes = plan.block_bytes
        self._last_pass_s = 0.0
        with device.active():
            loaded = load_levels(plan, device, source, draft_source, progress)
            self.levels, self._weights = loaded.levels, loaded.weights
            self.level = self.levels[0]
            self.level.enter()
            device.download()  # the draft's queue does not wait for this one
        self._copier = Copier(device, loaded.blocks, plan.num_host_blocks)
        self.host_memory = self._copier.host_memory
        self._failure: str | None = None
        self.model_digest = model_digest(plan.spec, source.revision)
        digests = [self.model_digest]
        if plan.base_level.draft and draft_source:
            digests.append(model_digest(plan.base_level.draft.spec, draft_source.revision))
        self.kv_fingerprint = kv_fingerprint(plan, digests)
        device.release()
        if plan.hardware.fused:
            self._warm_up()

    def move(self, step: Step) -> list[Move]:
        """Make the step's moves. Only saves ahead are still under way afterwards."""
        self._copier.finish()
        made = []
        for _, run in groupby(step.moves, lambda m: (m.kind, m.request_id) if isinstance(m, Copy) else None):
            start_s, began_s, moves = time(), perf_counter(), list(run)
            if isinstance(last := moves[-1], Resize):
                kind, nbytes, tokens = self._resize(last.level)
            else:
                kind, nbytes, tokens = self._copy(cast(list[Copy], moves))
            request_id = last.request_id if isinstance(last, Copy) else None
            made += [Move(kind, nbytes, tokens, start_s, perf_counter() - began_s, request_id)] * bool(nbytes)
        return made

    def run(self, step: Step, meanwhile: Work = lambda: None) -> StepResult:
        """Calls `meanwhile` once: while the device works if launching is quick, and otherwise first."""
        if self._failure is not None:
            raise GenerationError(self._failure)
        speculator = self.level.speculator
        try:
            if speculator is None:
                return self._pass(step.chunks, meanwhile)
            meanwhile = cache(meanwhile)
            chunks = speculator.propose(step, meanwhile)
            result = self._pass(chunks, meanwhile)
            return replace(speculator.settle(step, result.tokens, result.times), scores=result.scores)
        except GenerationError as error:  # the ring stopped in mid-pass, so no later pass would be right
            self._failure = str(error)
            raise
        except KeyboardInterrupt:  # in a notebook, the engine outlives Ctrl-C
            with self._device.active():
                self.level.enter()
            if speculator is not None:
                speculator.forget()
            raise

    def last_logits(self, rows: int) -> Tensor:
        """A host copy of the model's logits for the latest pass's first chunks."""
        return self.level.exact.logits[:rows].to("cpu", copy=True)

    def close(self) -> None:
        """Free the device's and the host's memory now, whoever still refers to this runner."""
        for weights in self._weights:
            weights.close()
        self._copier.close()
        del self.level, self.levels, self._weights, self._copier, self.host_memory
        self._device.release()

    def _copy(self, copies: list[Copy]) -> tuple[MoveKind, int, int]:
        self._copier.begin(copies)
        if (kind := copies[0].kind) != "save_ahead":
            self._copier.finish()
        return kind, len(copies) * self._block_bytes, len(copies) * BLOCK_TOKENS

    def _resize(self, level: int) -> tuple[MoveKind, int, int]:
        old, new = self.level.plan, self.levels[level].plan
        gained_bytes = new.memory.weight_bytes - old.memory.weight_bytes
        with self._device.active():
            self.level.leave()
            self._device.release()
            if gained_bytes > 0:
                self._weights[0].bring_back(old, new)
            self.level = self.levels[level]
            self.level.enter()
        return "shrink" if gained_bytes > 0 else "grow", abs(gained_bytes), new.kv_tokens

    def _warm_up(self) -> None:
        """Compile every level's kernels and capture this one's graphs, so that no request waits for that.

        Only drafts have kernels that differ by level. They read planes that are resident here too.
        """
        _warm_up(self.level.exact, capture=True)
        compiled: set[object] = set()
        for level in self.levels:
            draft = level.drafter.model if level.drafter else None
            kinds = {(t.columns, t.rows, t.widths) for t in draft.plan.tiles} if draft else compiled
            if draft and not kinds <= compiled:
                _warm_up(draft, capture=level is self.level)
                compiled |= kinds

    def _pass(self, chunks: list[Chunk], meanwhile: Work) -> StepResult:
        device, exact, speculator = self._device, self.level.exact, self.level.speculator
        ring, experts = exact.weights.ring, exact.weights.experts
        with device.active():
            start_s, began_s = time(), perf_counter()
            ring.begin_pass(speculator.draft_ahead if speculator else None)
            scorer = PromptScorer(device, chunks) if any(chunk.scores for chunk in chunks) else None
            forward = partial(exact.run, scorer=scorer.take if scorer else None)
            logits, masks = run_with_masks(device, forward, chunks, meanwhile, self._last_pass_s)
            tokens = begin_sampling(device, logits, chunks, masks)
            transfers = ring.end_pass()
            sampled, scored = tokens(), scorer.collect() if scorer else {}
            used = experts.take_use() if experts else ExpertUse()
            self._last_pass_s = perf_counter() - began_s
            return StepResult(sampled, PassTimes(start_s, self._last_pass_s, transfers, used), scores=scored)


def _warm_up(model: Forward, capture: bool) -> None:
    plan, ring = model.plan, model.weights.ring
    everything = SamplingParams(top_k=2, top_p=0.5, repetition_penalty=2, logprobs=1)
    longest = min(plan.max_step_tokens, plan.max_model_len)
    with model.device.active():
        model.prepare_shapes(capture)
        for length, params in (
            (longest, everything),
            (min(2, longest), SamplingParams()),
            (1, SamplingParams()),
        ):
            request, blocks = Request("warm-up", [0] * length, params, 0), list(range(blocks_for(length)))
            state = range(len(blocks), len(blocks) + plan.num_state_blocks)
            boundary = (length - 1) // BLOCK_TOKENS * BLOCK_TOKENS
            chunks = [Chunk(request, 0, request.prompt, blocks, [], state=state, boundary=boundary)]
            ring.begin_pass()
            collect = begin_sampling(model.device, model.run(chunks), chunks, masks={0: b"\xff" * 4})
            ring.end_pass()
            collect()
        if experts := model.weights.experts:
            experts.open()
        if not capture:
            model.forget_graphs()
