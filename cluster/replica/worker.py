"""Drives an engine by commands and accounts for its time. It has no threads, so a simulation can run it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from cluster.protocol import Abort, Clocks, Lease, Load, Moved, Order, Pass, ReplicaInfo, Report, Settle
from engine.core.errors import InvalidRequest
from engine.core.events import MoveKind, StepReport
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
        self.card = ReplicaInfo(
            model=plan.spec.name,
            model_digest=engine.runner.model_digest,
            limits=engine.limits,
            hardware=plan.hardware,
            prefill_only=plan.prefill_only,
            kv_fingerprint=engine.runner.kv_fingerprint,
            block_bytes=plan.block_bytes,
            level_blocks=tuple(level.kv_blocks for level in plan.levels),
            burst_blocks=plan.burst.kv_blocks,
            host_blocks=plan.host_blocks,
            step_tokens=plan.step_tokens,
            max_sequences=plan.max_sequences,
            weight_bytes=plan.weight_bytes,
            state_blocks=plan.state_blocks,
        )
        self._engine = engine
        self._max_itl_s = max_itl_s
        self._meters = [CostMeter(level.costs) for level in engine.capacity.levels]
        self._compute_bound_tokens = compute_bound_tokens(plan)
        self._clock, self._clocks, self._accounted_s = clock, Clocks(), clock()
        self._held: Request | None = None
        self._verdicts: dict[str, Refusal | None] = {}
        self._due_leases: dict[str, Lease] = {}  # by the request whose end they wait for
        self._unreported: list[tuple[StepReport, int]] = []  # with its level
        self._moved: dict[MoveKind, Moved] = {}
        self._worked_s = clock()
        self._chunk_tokens = plan.step_tokens
        self._warned = False

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def apply(self, order: Order) -> None:
        self._account()
        if isinstance(order, Abort):
            if self._held is not None and self._held.id == order.request_id:
                self._held = None
            self._engine.abort(order.request_id)
            self._retry_held()
        elif isinstance(order, Lease):
            leases = self._engine.leases
            (leases.receive if order.incoming else leases.lend)(order.id, order.hashes)
        elif isinstance(order, Settle):
            self._due_leases = {key: due for key, due in self._due_leases.items() if due.id != order.lease_id}
            self._engine.leases.end(order.lease_id)
        else:
            self._due_leases |= {order.request.id: order.then} if order.then else {}
            self._consider(order.request, order.hold)

    def step(self, meanwhile: Callable[[], None]) -> None:
        """The device idles between steps, so all that can wait is left to a `report` from `meanwhile`."""
        self._account()
        if self._max_itl_s is not None:
            self._chunk_tokens = self._fit_chunk(self._max_itl_s)
        step = self._engine.step(self._chunk_tokens, meanwhile, self._max_itl_s)
        self._unreported.append((step, self._engine.scheduler.ladder.index))
        self._accounted_s += step.duration_s
        self._account(busy=True)
        if step.token_count:
            self._worked_s = self._clock()
        for update in step.updates if self._due_leases else ():
            if update.is_last and update.request_id in self._due_leases:
                self.apply(self._due_leases.pop(update.request_id))
        self._retry_held()

    def rest(self) -> None:
        """Call now and then while there is no work. There may be some afterwards."""
        self._account()
        self._engine.scheduler.rest(self._clock() - self._worked_s)

    def report(self) -> Report:
        """All that has happened since the last."""
        if not self.has_work:
            self._account()
        engine, steps, self._unreported = self._engine, self._unreported, []
        for step, level in steps:
            self._measure(step, level)
        stats, holding, clocks = engine.stats(), self._held is not None, replace(self._clocks)
        costs, host = self._meters[stats.level].costs, engine.scheduler.pool.host
        held_host_blocks = host.size - host.available
        load = Load(stats, holding, held_host_blocks, self._chunk_tokens, costs, clocks, self._moved.copy())
        report = Report(load, self._verdicts, [], engine.take_cache_changes(), engine.leases.take_granted())
        self._verdicts = {}
        for step, _ in steps:
            report.updates += step.updates
            decodes = {u.request_id: len(u.tokens) for u in step.updates if u.request_id not in step.prefills}
            report.passes.append(
                Pass(step.times, step.token_count, step.prefills, decodes, step.drafting, step.moves)
            )
        return report

    def _consider(self, request: Request, hold: bool) -> None:
        if self._held is not None:
            self._verdicts[request.id] = "kv"
        elif (refusal := self._offer(request)) not in (None, "context") and hold:
            self._held = request
        else:
            self._verdicts[request.id] = refusal

    def _measure(self, step: StepReport, level: int) -> None:
        times, clocks = step.times, self._clocks
        for move in step.moves:
            count, nbytes, duration_s = self._moved.get(move.kind, Moved())
            self._moved[move.kind] = Moved(count + 1, nbytes + move.nbytes, duration_s + move.duration_s)
        if not step.token_count:
            return
        self._meters[level].record(step.token_count, times.duration_s)
        # Experts are fetched inside a graph, where nothing is timed, so their share is by the rated speed.
        fetch_s = min(times.experts.missed_bytes / self.card.hardware.link_bytes_per_s, times.duration_s)
        if times.stall_s + fetch_s >= _LINK_BOUND_STALL * times.duration_s:
            clocks.link_bound_s += times.duration_s
        elif step.token_count >= self._compute_bound_tokens:
            clocks.compute_bound_s += times.duration_s
        else:
            clocks.vram_bound_s += times.duration_s
        if step.drafting:
            clocks.drafting_s += step.drafting.duration_s
            clocks.vram_bound_s += step.drafting.duration_s
        clocks.stall_s += times.stall_s + fetch_s
        clocks.link_busy_s += sum(transfer.duration_s for transfer in times.transfers) + fetch_s

    def _offer(self, request: Request) -> Refusal | None:
        try:
            return self._engine.offer(request)
        except InvalidRequest:  # the ingress checked it, but for replicas that had a longer context
            return "context"

    def _retry_held(self) -> None:
        if self._held is not None and self._offer(self._held) is None:
            self._verdicts[self._held.id], self._held = None, None

    def _fit_chunk(self, target_s: float) -> int:
        stats = self._engine.stats()
        costs, decodes = self._meters[stats.level].costs, stats.running - len(stats.prefills)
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
