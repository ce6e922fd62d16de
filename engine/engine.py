"""The step loop."""

from collections.abc import Callable

from engine.core.events import Stats, StepReport
from engine.core.plan import Plan
from engine.core.request import Limits, Request
from engine.runner.runner import Runner
from engine.scheduling.admission import Refusal
from engine.scheduling.scheduler import Scheduler


class Engine:
    """Takes requests as token ids and advances all of them a pass at a time. Use it from one thread."""

    def __init__(self, plan: Plan, runner: Runner) -> None:
        self.plan = plan
        self.runner = runner
        self.limits = Limits(plan.max_model_len, plan.spec.vocabulary)
        self._scheduler = Scheduler(
            plan.spec.name, plan.kv_blocks, plan.max_model_len, plan.step_tokens, plan.max_sequences
        )

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def add(self, request: Request) -> None:
        """Take a request, which waits here until there is room for it."""
        self.limits.check(request)
        self._scheduler.add(request)

    def offer(self, request: Request) -> Refusal | None:
        """Take a request only if it can start now."""
        self.limits.check(request)
        return self._scheduler.offer(request)

    def abort(self, request_id: str) -> None:
        self._scheduler.remove(request_id)

    def step(
        self, most_tokens: int | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> StepReport:
        """Run one pass, which `most_tokens` may keep below the plan's size. The engine must have work.

        `meanwhile` is called early in the pass, at the moment when other Python work delays it least.
        """
        step = self._scheduler.schedule(most_tokens)
        prefills = {c.request.id: range(c.start, c.end) for c in step.chunks if not c.is_decode}
        result = self.runner.run(step, meanwhile)
        updates = self._scheduler.commit(step, result)
        return StepReport(
            updates, step.token_count, prefills, self._scheduler.pool.take_changes(), result.times
        )

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def close(self) -> None:
        self.runner.close()
