"""Drives an engine by commands and accounts for its time. It has no threads, so a simulation can run it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from cluster.protocol import Abort, Card, Clocks, Load, Offer, Pass, Report
from engine.core.errors import InvalidRequest
from engine.core.events import StepReport
from engine.core.plan import BLOCK_TOKENS
from engine.core.request import Request
from engine.engine import Engine
from engine.planning.cost import compute_bound_tokens
from engine.planning.meter import CostMeter
from engine.scheduling.admission import Refusal

logger = logging.getLogger(__name__)

# The share of a pass that compute must stand still, for the link to count as its limit.
_LINK_BOUND_STALL = 0.25


class Worker:
    def __init__(
        self, engine: Engine, max_itl_s: float | None, clock: Callable[[], float] = perf_counter
    ) -> None:
        plan = engine.plan
        self.card = Card(
            model=plan.spec.name,
            limits=engine.limits,
            hardware=plan.hardware,
            kv_blocks=plan.kv_blocks,
            step_tokens=plan.step_tokens,
            max_sequences=plan.max_sequences,
            weight_bytes=sum(tile.nbytes for tile in plan.tiles),
        )
        self._engine = engine
        self._max_itl_s = max_itl_s
        self._meter = CostMeter(plan)
        self._compute_bound_tokens = compute_bound_tokens(plan)
        self._clock, self._clocks, self._accounted_s = clock, Clocks(), clock()
        self._held: Request | None = None
        self._verdicts: dict[str, Refusal | None] = {}
        self._unreported: list[StepReport] = []
        self._chunk_tokens = plan.step_tokens
        self._warned = False

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def apply(self, command: Offer | Abort) -> None:
        self._account()
        if isinstance(command, Abort):
            if self._held is not None and self._held.id == command.request_id:
                self._held = None
            self._engine.abort(command.request_id)
            self._retry_held()
        elif self._held is not None:
            self._verdicts[command.request.id] = "kv"
        elif (refusal := self._offer(command.request)) not in (None, "context") and command.hold:
            self._held = command.request
        else:
            self._verdicts[command.request.id] = refusal

    def step(self, meanwhile: Callable[[], None]) -> None:
        """The device idles between steps, so all that can wait is left to a `report` from `meanwhile`."""
        self._account()
        if self._max_itl_s is not None:
            self._chunk_tokens = self._fit_chunk(self._max_itl_s)
        step = self._engine.step(self._chunk_tokens, meanwhile, self._max_itl_s)
        self._unreported.append(step)
        self._accounted_s += step.times.duration_s + (step.drafting.duration_s if step.drafting else 0)
        self._account(busy=True)
        self._retry_held()

    def report(self) -> Report:
        """All that has happened since the last."""
        if not self.has_work:
            self._account()
        steps, self._unreported = self._unreported, []
        for step in steps:
            self._measure(step)
        holding, clocks = self._held is not None, replace(self._clocks)
        load = Load(self._engine.stats(), holding, self._chunk_tokens, self._meter.costs, clocks)
        report, self._verdicts = Report(load, self._verdicts), {}
        for step in steps:
            report.updates += step.updates
            report.note_cache_changes(step.cache_changes)
            decodes = {u.request_id: len(u.tokens) for u in step.updates if u.request_id not in step.prefills}
            report.passes.append(Pass(step.times, step.token_count, step.prefills, decodes, step.drafting))
        return report

    def _measure(self, step: StepReport) -> None:
        times, clocks = step.times, self._clocks
        self._meter.record(step.token_count, times.duration_s)
        if times.stall_s >= _LINK_BOUND_STALL * times.duration_s:
            clocks.link_bound_s += times.duration_s
        elif step.token_count >= self._compute_bound_tokens:
            clocks.compute_bound_s += times.duration_s
        else:
            clocks.vram_bound_s += times.duration_s
        if step.drafting:
            clocks.drafting_s += step.drafting.duration_s
            clocks.vram_bound_s += step.drafting.duration_s
        clocks.stall_s += times.stall_s
        clocks.link_busy_s += sum(transfer.duration_s for transfer in times.transfers)

    def _offer(self, request: Request) -> Refusal | None:
        try:
            return self._engine.offer(request)
        except InvalidRequest:  # the ingress checked it, but for replicas that had a longer context
            return "context"

    def _retry_held(self) -> None:
        if self._held is not None and self._offer(self._held) is None:
            self._verdicts[self._held.id], self._held = None, None

    def _fit_chunk(self, target_s: float) -> int:
        stats, costs = self._engine.stats(), self._meter.costs
        decodes = stats.running - len(stats.prefills)
        if decodes == 0:  # so there is no gap to keep
            return self.card.step_tokens
        if target_s < costs.time_s(1) and not self._warned:
            self._warned = True
            logger.warning(describe_missed_itl(target_s, costs.time_s(1)))
        return min(max(costs.tokens_within(target_s, decodes), decodes + BLOCK_TOKENS), self.card.step_tokens)

    def _account(self, busy: bool = False) -> None:
        now_s = self._clock()
        spent_s, self._accounted_s = max(now_s - self._accounted_s, 0), now_s
        if busy or self.has_work:
            self._clocks.host_s += spent_s
        else:
            self._clocks.idle_s += spent_s


def describe_missed_itl(target_s: float, pass_s: float) -> str:
    return (
        f"--max-itl is {target_s * 1000:.3g} ms, but one pass takes {pass_s * 1000:.3g} ms. "
        "Prefill chunks are kept to what adds no time to a pass."
    )
