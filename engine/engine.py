"""The step loop."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from llguidance import LLTokenizer

from engine.core.events import CacheChanges, Move, PassTimes, SchedulerStats, StepReport
from engine.core.interrupts import uninterrupted
from engine.core.plan import Plan
from engine.core.request import Limits, Request
from engine.core.step import Step, StepResult
from engine.grammar.matcher import GrammarCompiler, GrammarMatcher
from engine.planning.levels import capacity_of
from engine.scheduling.admission import Refusal
from engine.scheduling.pinned_blocks import PinnedBlocks
from engine.scheduling.scheduler import Scheduler


class StepRunner(Protocol):
    """`engine.runner.runner.Runner`, or a simulation of it."""

    model_digest: str
    kv_fingerprint: str
    host_memory: np.ndarray
    """The bytes of each block of the host tier."""

    def move(self, step: Step) -> list[Move]: ...

    def run(self, step: Step, meanwhile: Callable[[], None]) -> StepResult: ...

    def close(self) -> None: ...


class Engine:
    """Takes requests as token ids and advances all of them a pass at a time. Use it from one thread."""

    def __init__(self, plan: Plan, runner: StepRunner, grammar_tokenizer: LLTokenizer | None = None) -> None:
        """Requests can have grammars only if there is a `grammar_tokenizer`."""
        self._guides = GrammarCompiler(grammar_tokenizer, plan.max_sequences) if grammar_tokenizer else None
        self.plan = plan
        self.runner = runner
        self.limits = Limits(plan.max_model_len, plan.spec.vocabulary)
        self.capacity = capacity_of(plan)
        self.scheduler = Scheduler(plan.spec.name, self.capacity)
        self.leases = PinnedBlocks(self.scheduler.pool, runner.kv_fingerprint, runner.host_memory)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self.leases.are_waiting

    def add(self, request: Request) -> None:
        """Take a request, which waits here until there is room for it."""
        self.limits.check(request)
        self.scheduler.add(request, self._guide(request))

    def offer(self, request: Request) -> Refusal | None:
        """Take a request only if it can start now."""
        self.limits.check(request)
        return self.scheduler.offer(request, self._guide(request))

    def abort(self, request_id: str) -> None:
        self.scheduler.remove(request_id)

    def step(
        self,
        max_tokens: int | None = None,
        meanwhile: Callable[[], None] = lambda: None,
        target_s: float | None = None,
    ) -> StepReport:
        """Move memory and run one pass, which `max_tokens` may keep below the plan's size.

        `meanwhile` is called early in the step, at the moment when other Python work delays it least.
        Restores and drafting do not stretch the step beyond `target_s`. With no request, there is no pass.
        """
        with uninterrupted():  # the scheduler's books are true only once the moves are made
            step = self.scheduler.schedule(max_tokens, target_s)
            moves = self.runner.move(step)
        self.leases.grant()
        if not step.chunks:
            meanwhile()
            return StepReport([], 0, {}, PassTimes(0, 0, []), None, moves)
        result = self.runner.run(step, meanwhile)
        prefills = {c.request.id: range(c.start, c.end) for c in step.chunks if not c.is_decode}
        updates = self.scheduler.commit(step, result)
        token_count = step.token_count + (result.drafting.verified_tokens if result.drafting else 0)
        return StepReport(updates, token_count, prefills, result.times, result.drafting, moves)

    def stats(self) -> SchedulerStats:
        return self.scheduler.stats()

    def take_cache_changes(self) -> CacheChanges:
        """Since the last call."""
        return CacheChanges(self.scheduler.pool.take_changes(), self.scheduler.pool.host.take_changes())

    def close(self) -> None:
        del self.leases
        self.runner.close()

    def _guide(self, request: Request) -> GrammarMatcher | None:
        if request.grammar is None:
            return None
        assert self._guides is not None, "a grammar needs a lexicon"
        return self._guides.begin(request.grammar, request.cache_salt)
