"""Runs steps on the device: memory moves, any drafting, the forward pass, and sampling."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter, time
from typing import cast

from engine.core.errors import GenerationError
from engine.core.events import ExpertUse, Move, MoveKind, PassTimes
from engine.core.hashing import kv_fingerprint, model_digest
from engine.core.plan import BLOCK_TOKENS, Plan
from engine.core.progress import Progress
from engine.core.step import Copy, Resize, Step, StepResult
from engine.device.base import Device, Event, seconds_between
from engine.forward.pending_pass import PendingPass
from engine.runner.block_copier import BlockCopier
from engine.runner.levels import load_levels
from engine.runner.warm_up import warm_up
from engine.weights.cache.weight_cache import WeightCache
from engine.weights.experts import start_cpu
from engine.weights.loader import WeightLoader
from engine.weights.shared import Record, SharedWeights
from engine.weights.source import WeightSource


@dataclass(frozen=True, slots=True)
class _StepInFlight:
    step: Step
    forward_pass: PendingPass
    submitted_s: float
    """By `perf_counter`."""
    start_event: Event


class Runner:
    """For each step, call `move`, `submit` and `collect`.

    If `can_run_ahead`, the next step may be submitted before this one is collected.
    """

    def __init__(
        self,
        plan: Plan,
        devices: Sequence[Device],
        source: WeightSource,
        progress: Progress,
        draft_model_source: WeightSource | None = None,
        cache: WeightCache | None = None,
        warm_up_all_levels: bool = True,
        shared: SharedWeights | None = None,
    ) -> None:
        """`devices` has one for each stage. `draft_model_source` has any draft model's weights.

        Only the base level's kernels are needed to begin, if something else compiles the others'.
        """
        # The last stage has the logits, and samples.
        device = devices[-1]
        self._device = device
        self._block_bytes = plan.block_bytes
        self._in_flight: deque[_StepInFlight] = deque()
        self._last_pass_s = 0.0
        self._failure: str | None = None
        self._needs_reset = False

        # The loader checks afterwards that the files have not changed.
        stamp = source.take_stamp() if shared else None
        loader = WeightLoader(source, progress, cache)
        draft_model_loader = WeightLoader(draft_model_source, progress) if draft_model_source else None
        with device.active():
            self._loaded = load_levels(plan, devices, loader, draft_model_loader, shared)
            self.levels = self._loaded.levels
            self.level = self.levels[0]
            # Drafts and other stages run on other streams, which do not wait for the loading.
            self.level.synchronize()
            if shared and not shared.is_filled:
                shared.publish(Record(plan, source.revision, stamp))
            self.level.enter()
            self._expert_stores = {
                index: stage.weights.experts
                for index, stage in enumerate(self.level.model.stages)
                if stage.weights.experts
            }
            start_cpu(list(self._expert_stores.values()), plan.spec.activation, plan.hardware.cpu_threads)
            self.level.synchronize()

        kv_blocks = [stage.kv_blocks for stage in self._loaded.stages]
        self._copier = BlockCopier(devices, kv_blocks, plan.num_host_blocks)
        self.host_memory = self._copier.host_memory

        self.model_digest = model_digest(plan.spec, source.revision)
        digests = [self.model_digest]
        if plan.base_level.draft and draft_model_source:
            digests.append(model_digest(plan.base_level.draft.spec, draft_model_source.revision))
        self.kv_fingerprint = kv_fingerprint(plan, digests)

        device.release()
        if plan.hardware.fused:
            warm_up(self.levels if warm_up_all_levels else self.levels[:1], progress)

    @property
    def submits_quickly(self) -> bool:
        """Whether submitting a step of up to 64 decodes takes just one graph's launch for each turn."""
        level = self.level
        streams_weights = level.plan.num_ring_slots > 0
        return level.plan.uses_cuda_graphs and not streams_weights and level.draft_forward is None

    @property
    def can_run_ahead(self) -> bool:
        """Whether a step of decodes can be queued before the tokens that it takes are sampled."""
        has_expert_cache = any(not store.is_resident for store in self._expert_stores.values())
        return self.submits_quickly and self.level.speculator is None and not has_expert_cache

    def move(self, step: Step) -> list[Move]:
        """Makes the step's moves. Only "save_ahead" copies may still be running when it returns."""
        if self._needs_reset:
            self._reset()
        self._copier.wait()
        made = []
        for _, group in groupby(step.moves, key=_batch_key):
            moves = list(group)
            last = moves[-1]
            move = (
                self._resize(last.level_index)
                if isinstance(last, Resize)
                else self._copy(cast(list[Copy], moves))
            )
            if move.nbytes:
                made.append(move)
        return made

    def submit(self, step: Step) -> None:
        """Drafts if the level speculates, and then queues the step's forward pass."""
        speculator = self.level.speculator
        model = self.level.model
        with self._remembering_failure():
            chunks = speculator.propose(step) if speculator else step.chunks
            with self._device.active():
                input_tokens = None
                if step.is_ahead:
                    previous = self._in_flight[-1].forward_pass
                    input_tokens = previous.queue_sampling()

                submitted_s = perf_counter()
                start_event = self._device.record_event()
                model.begin_streaming(speculator.draft_overlapped if speculator else None)
                for store in self._expert_stores.values():
                    store.begin_pass()
                forward_pass = PendingPass(model, chunks, self._last_pass_s, input_tokens)
        self._in_flight.append(_StepInFlight(step, forward_pass, submitted_s, start_event))

    def collect(self) -> StepResult:
        """Waits for the oldest step in flight, and returns its tokens."""
        in_flight = self._in_flight.popleft()
        forward_pass = in_flight.forward_pass
        with self._remembering_failure(), self._device.active():
            transfers = []
            # If a step runs ahead, submitting it has already queued this one's sampling.
            if not self._in_flight:
                forward_pass.queue_sampling()
                transfers = self.level.model.end_streaming()
            experts_by_stage = self._end_pass_of_experts()
            tokens = forward_pass.wait_for_tokens()
            prompt_logprobs = forward_pass.wait_for_prompt_logprobs()

        if in_flight.step.is_ahead:
            # The step waited behind the previous one, so only the device knows when it started.
            duration_s = seconds_between(in_flight.start_event, forward_pass.end_event)
        else:
            duration_s = perf_counter() - in_flight.submitted_s
        self._last_pass_s = duration_s
        times = PassTimes(time() - duration_s, duration_s, transfers, experts_by_stage)
        result = StepResult(tokens, times, prompt_logprobs=prompt_logprobs)
        if speculator := self.level.speculator:
            return speculator.verify(in_flight.step, result)
        return result

    def discard_in_flight(self) -> None:
        """Forgets the steps in flight, after an error or an interrupt."""
        self._in_flight.clear()
        # The reset waits for the next step, because the device may be what has failed.
        self._needs_reset = self._failure is None

    def close(self) -> None:
        """Frees the memory on the device and the host now, even if something still refers to this."""
        self._loaded.close()
        self._copier.close()
        del self.level, self.levels, self._loaded, self._copier, self.host_memory, self._in_flight
        del self._expert_stores
        self._device.release()

    @contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        """After a GenerationError, every later step raises it too, because the ring stopped in mid-pass."""
        if self._failure is not None:
            raise GenerationError(self._failure)
        try:
            yield
        except GenerationError as error:
            self._failure = str(error)
            raise

    def _end_pass_of_experts(self) -> dict[int, ExpertUse]:
        uses = {}
        for index, store in self._expert_stores.items():
            with self.level.model.stages[index].device.active():
                uses[index] = store.end_pass(self._last_pass_s)
        return uses

    def _reset(self) -> None:
        if self.level.speculator:
            self.level.speculator.reset()
        with self._remembering_failure(), self._device.active():
            self.level.synchronize()
            self.level.reset_experts()
            self.level.enter()
        self._needs_reset = False

    def _copy(self, copies: list[Copy]) -> Move:
        start_s = time()
        start_perf_s = perf_counter()
        kind = copies[0].kind
        self._copier.start(copies)
        if kind != "save_ahead":
            self._copier.wait()
        return Move(
            kind=kind,
            nbytes=len(copies) * self._block_bytes,
            tokens=len(copies) * BLOCK_TOKENS // self.level.plan.windows.blocks_per_position,
            start_s=start_s,
            duration_s=perf_counter() - start_perf_s,
            request_id=copies[0].request_id,
        )

    def _resize(self, level_index: int) -> Move:
        start_s = time()
        start_perf_s = perf_counter()
        old = self.level.plan
        new = self.levels[level_index].plan
        returning_weight_bytes = new.memory.weight_bytes - old.memory.weight_bytes
        with self._device.active():
            self.level.leave()
            self._device.release()
            if returning_weight_bytes > 0:
                self._loaded.restore_planes(old, new)
            self.level = self.levels[level_index]
            self.level.enter()
        kind: MoveKind = "shrink" if returning_weight_bytes > 0 else "grow"
        return Move(
            kind=kind,
            nbytes=abs(returning_weight_bytes),
            tokens=new.kv_tokens,
            start_s=start_s,
            duration_s=perf_counter() - start_perf_s,
        )


def _batch_key(move: Copy | Resize) -> tuple[str, str | None] | None:
    """Consecutive moves with the same key are made as one. Of several resizes, only the last counts."""
    if isinstance(move, Resize):
        return None
    return move.kind, move.request_id
