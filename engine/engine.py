"""The step loop."""

from time import perf_counter, time

from engine.core.events import Stats, StepReport
from engine.core.plan import Plan
from engine.core.request import Limits, Request
from engine.runner.runner import Runner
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
        self.limits.check(request)
        self._scheduler.add(request)

    def abort(self, request_id: str) -> None:
        self._scheduler.remove(request_id)

    def step(self, time_transfers: bool = False) -> StepReport:
        """Run one pass. Call it only while the engine has work."""
        start_s, began_s = time(), perf_counter()
        step = self._scheduler.schedule()
        result = self.runner.run(step, time_transfers)
        updates = self._scheduler.commit(step, result)
        return StepReport(updates, step.token_count, start_s, perf_counter() - began_s, result.transfers)

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def close(self) -> None:
        self.runner.close()
