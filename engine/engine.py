"""The engine: it joins the scheduler, which chooses each step, to the runner, which runs it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import numpy as np
from llguidance import LLTokenizer

from engine.core.errors import StepLost
from engine.core.events import CacheChanges, Move, PassTimes, SchedulerStats, StepReport
from engine.core.interrupts import uninterrupted
from engine.core.plan import Plan
from engine.core.request import Limits, Request
from engine.core.step import Step, StepResult
from engine.grammar.matcher import GrammarCompiler, GrammarMatcher
from engine.planning.capacity import capacity_of
from engine.scheduling.admission import Refusal
from engine.scheduling.payload_layout import PayloadLayout
from engine.scheduling.pinned_blocks import PinnedBlocks
from engine.scheduling.scheduler import Scheduler


class StepRunner(Protocol):
    """What the engine needs of `engine.runner.runner.Runner`. The simulator has its own."""

    model_digest: str
    kv_fingerprint: str
    host_memory: np.ndarray
    """One row of bytes for each KV block in host RAM."""

    @property
    def submits_quickly(self) -> bool: ...

    @property
    def can_run_ahead(self) -> bool: ...

    def move(self, step: Step) -> list[Move]: ...

    def submit(self, step: Step) -> None: ...

    def collect(self) -> StepResult: ...

    def discard_in_flight(self) -> None: ...

    def close(self) -> None: ...


class _SubmittedStep(NamedTuple):
    step: Step
    moves: list[Move]
    level_index: int


class Engine:
    """Takes requests as token ids, and advances all of them a step at a time. Use it from one thread.

    Call `submit` and `collect` in turn, or `step`, which calls both. Between any two calls, the
    caller may add and abort requests, or do other work while the device runs.
    """

    def __init__(self, plan: Plan, runner: StepRunner, grammar_tokenizer: LLTokenizer | None = None) -> None:
        """Requests can have grammars only if there is a `grammar_tokenizer`."""
        self.plan = plan
        self.runner = runner
        self.limits = Limits(plan.max_model_len, plan.spec.vocabulary)
        self.capacity = capacity_of(plan)
        self.scheduler = Scheduler(plan.spec.name, self.capacity)
        layout = PayloadLayout(plan.base_level) if plan.base_level.stages else None
        self.pinned_blocks = PinnedBlocks(
            self.scheduler.kv_cache.pool, runner.kv_fingerprint, runner.host_memory, layout
        )
        self.runs_ahead = True
        """Turn this off to read the runner's logits, which a step that runs ahead overwrites."""
        self._in_flight: deque[_SubmittedStep] = deque()
        self._grammar_compiler = None
        if grammar_tokenizer is not None:
            self._grammar_compiler = GrammarCompiler(grammar_tokenizer, plan.max_sequences)

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight) or self.scheduler.has_work or self.pinned_blocks.has_pending

    @property
    def submits_quickly(self) -> bool:
        """Whether the next `submit` is likely to return long before the device has run the step."""
        return self.runner.submits_quickly and self.scheduler.has_only_decodes

    def add(self, request: Request) -> None:
        """Takes a request, which waits in the scheduler until there is room for it."""
        self.limits.check(request)
        self.scheduler.add(request, self._new_grammar_matcher(request))

    def try_add(self, request: Request) -> Refusal | None:
        """Takes a request if it can start now. Otherwise it returns the reason."""
        self.limits.check(request)
        return self.scheduler.try_add(request, self._new_grammar_matcher(request))

    def abort(self, request_id: str) -> None:
        self.scheduler.remove(request_id)

    def submit(self, token_budget: int | None = None, max_step_s: float | None = None) -> None:
        """Makes sure that a step is running. If it can, it also queues the step after that one.

        `token_budget` limits the size of the step. Restores from host RAM and drafting must not make
        it take longer than `max_step_s`.
        """
        with self._discard_in_flight_on_error():
            if not self._in_flight:
                # The pool's accounting is wrong from scheduling until the moves are made.
                with uninterrupted():
                    step = self.scheduler.schedule(token_budget, max_step_s)
                    self._start_step(step)
                if not step.chunks:
                    return
                self.runner.submit(step)

            if self.runs_ahead and self.runner.can_run_ahead:
                with uninterrupted():
                    next_step = self.scheduler.schedule_ahead()
                    if next_step is None:
                        return
                    self._start_step(next_step)
                self.runner.submit(next_step)

    def collect(self) -> StepReport:
        """Waits for the oldest step in flight, commits it, and returns its report."""
        step, moves, level_index = self._in_flight[0]
        if not step.chunks:
            self._in_flight.popleft()
        else:
            # Like an interrupted step, a lost one is scheduled again.
            with suppress(StepLost):
                return self._commit(step, moves, level_index)
        return StepReport(level_index, moves, times=PassTimes(start_s=0, duration_s=0, transfers=[]))

    def step(self) -> StepReport:
        self.submit()
        return self.collect()

    def stats(self) -> SchedulerStats:
        return self.scheduler.stats()

    def take_cache_changes(self) -> CacheChanges:
        """Returns how the prefix cache changed since the last call."""
        pool = self.scheduler.kv_cache.pool
        return CacheChanges(vram=pool.take_changes(), host=pool.host.take_changes())

    def close(self) -> None:
        # This drops a reference to the runner's host memory, so that the runner can free it.
        del self.pinned_blocks
        self.runner.close()

    def _commit(self, step: Step, moves: list[Move], level_index: int) -> StepReport:
        with self._discard_in_flight_on_error():
            result = self.runner.collect()
            prefills = {
                chunk.request.id: range(chunk.start, chunk.end)
                for chunk in step.chunks
                if not chunk.is_decode
            }
            with uninterrupted():
                self._in_flight.popleft()
                outputs = self.scheduler.commit(step, result)
        num_draft_tokens = result.draft_stats.verified_tokens if result.draft_stats else 0
        return StepReport(
            level_index,
            moves,
            times=result.times,
            outputs=outputs,
            num_tokens=step.num_tokens + num_draft_tokens,
            prefills=prefills,
            draft_stats=result.draft_stats,
        )

    def _start_step(self, step: Step) -> None:
        """Makes the step's moves, and adds it to the steps in flight."""
        moves = self.runner.move(step)
        self.pinned_blocks.mark_ready()
        level_index = self.scheduler.kv_cache.level_policy.level_index
        self._in_flight.append(_SubmittedStep(step, moves, level_index))

    @contextmanager
    def _discard_in_flight_on_error(self) -> Iterator[None]:
        """Keeps the engine usable after Ctrl-C, which it outlives in a notebook."""
        try:
            yield
        except BaseException:
            with uninterrupted():
                self._in_flight.clear()
                self.scheduler.discard_in_flight()
                self.runner.discard_in_flight()
            raise

    def _new_grammar_matcher(self, request: Request) -> GrammarMatcher | None:
        if request.grammar is None:
            return None
        assert self._grammar_compiler is not None, "a grammar needs a grammar tokenizer"
        return self._grammar_compiler.new_matcher(request.grammar, request.cache_salt)
