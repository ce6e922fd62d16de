"""Four cards under a mix of long prompts and streams: chunking off, chunking on, and separate pools.

Usage: python -m benchmarks.simulation.pools
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from math import inf

from benchmarks.mixed_load import LONG_TOKENS, Latencies, arrivals, unchunked
from benchmarks.simulation.clock import Clock
from benchmarks.simulation.policies import Headrace, Listener
from benchmarks.simulation.replica import CostModel, SimulatedReplica
from cluster.protocol import Offer, PinBlocks, Report, UnpinBlocks
from cluster.routing.router import Placement
from cluster.routing.ticket import Ticket
from engine.core.events import RequestOutput
from engine.core.request import Request
from engine.core.settings import EngineSettings
from engine.models.config import read_spec
from engine.planning.cost import pass_time_s
from engine.planning.planner import make_plan
from engine.planning.presets import preset

_CARD, _CARDS, _NETWORK_BYTES_PER_S = "rtx-5060-ti", 4, 1e9
_STREAMS, _REPLY_TOKENS, _LONG_PROMPTS = 24, 128, 300
# The share of all the cards' time that long prompts need.
_PREFILL_SHARES = (0.1, 0.3)
_MAX_ITL_S = {"qwen2.5-7b": 0.06, "qwen2.5-14b": 0.5}


class Pools(Headrace):
    """Hands over as `cluster.gateway` does, whose tasks need real time."""

    def __init__(
        self, models: list[CostModel], max_itl_s: float | None, clock: Clock, listener: Listener
    ) -> None:
        super().__init__(models[0], 0, clock, listener)
        self._prefilling: dict[str, Ticket] = {}
        self._granted: dict[tuple[int, str], range] = {}
        self._carrying: list[Placement] = []
        self.replicas = [
            SimulatedReplica(model, clock, partial(self._hear, n), max_itl_s)
            for n, model in enumerate(models)
        ]

    def _offer(self, placement: Placement) -> None:
        ticket, replica = placement.ticket, self.replicas[int(placement.replica)]
        request = ticket.request
        if replica.engine.plan.prefill_only:
            self._prefilling[ticket.id] = ticket
            first = replace(request, sampling=replace(request.sampling, max_tokens=1))
            lease = PinBlocks(ticket.id, self._hashes(replace(request, prompt=[*request.prompt, 0])))
            replica.send(Offer(first, placement.reason == "reserved", pin_on_finish=lease))
        elif placement.fetch and ticket.lender:
            self._carrying.append(placement)
            replica.send(PinBlocks(ticket.id, ticket.hashes, is_incoming=True))
        else:
            super()._offer(placement)

    def _hear(self, index: int, report: Report) -> None:
        self._granted |= {(index, name): granted for name, granted in report.pin_grants.items()}
        firsts = [update for update in report.outputs if update.request_id in self._prefilling]
        super()._hear(index, replace(report, outputs=[u for u in report.outputs if u not in firsts]))
        for update in firsts:
            self._hand_over(index, update)
        for placement in [p for p in self._carrying if (int(p.replica), p.ticket.id) in self._granted]:
            self._carrying.remove(placement)
            blocks = self._granted.pop((int(placement.replica), placement.ticket.id))
            nbytes = len(blocks) * self.replicas[index].engine.plan.block_bytes
            self._clock.call_later(nbytes / _NETWORK_BYTES_PER_S, partial(self._arrive, placement, blocks))

    def _hand_over(self, index: int, update: RequestOutput) -> None:
        old = self._prefilling.pop(update.request_id)
        self.dispatcher.withdraw(old)
        self._listener(replace(update, finish=None))
        request = replace(old.request, output=[token.id for token in update.tokens])
        hashes = self._hashes(replace(request, prompt=[*request.prompt, 0]))
        ticket = self._tickets[old.id] = Ticket(
            request, hashes, old.client, old.arrived_s, inf, True, str(index)
        )
        self.dispatcher.submit(ticket)
        self._pump()

    def _arrive(self, placement: Placement, blocks: range) -> None:
        ticket, name = placement.ticket, placement.ticket.id
        source, target = (self.replicas[int(each or 0)] for each in (ticket.lender, placement.replica))
        target.engine.leases.write(
            name, source.engine.leases.read(name, ticket.hashes[blocks.start : blocks.stop])
        )
        source.send(UnpinBlocks(name))
        target.send(UnpinBlocks(name))
        ticket.lender = None
        super()._offer(placement)


def _compare(model: str, share: float) -> list[str]:
    spec, card = read_spec(model), preset(_CARD)
    settings = EngineSettings(model=model, speculation="off", kv_tokens=20480, host_kv=8 * 2**30)
    plan, prefill = (make_plan(spec, card, settings, prefill_only=only) for only in (False, True))
    long_s = LONG_TOKENS / plan.max_step_tokens * pass_time_s(plan.base_level, 0, 0, plan.max_step_tokens)
    rates = _STREAMS / (_REPLY_TOKENS * pass_time_s(plan)), share * _CARDS / long_s
    prefillers, target_s = 1 if share < 1 / _CARDS else 2, _MAX_ITL_S[model]
    rows = []
    for name, plans, max_itl_s in (
        ("Chunking off", [unchunked(plan, settings)] * _CARDS, None),
        (f"Chunks of {plan.max_step_tokens:,}", [plan] * _CARDS, None),
        (f"`--max-itl {target_s * 1000:g}ms`", [plan] * _CARDS, target_s),
        (f"`--prefill-replicas {prefillers}`", [plan] * (_CARDS - prefillers) + [prefill] * prefillers, None),
    ):
        latencies = _run(
            list(map(CostModel, plans)), max_itl_s, arrivals(rates, _REPLY_TOKENS, _LONG_PROMPTS / rates[1])
        )
        rows.append(
            f"| {' | '.join([model, f'{share:.0%}', name, *latencies.cells(), str(latencies.rejected)])} |"
        )
    return rows


def _run(models: list[CostModel], max_itl_s: float | None, due: list[tuple[float, Request]]) -> Latencies:
    clock, latencies = Clock(), Latencies()
    policy = Pools(models, max_itl_s, clock, lambda update: latencies.heard(update, clock.now_s))

    def send(request: Request) -> None:
        latencies.sent(request, clock.now_s)
        policy.submit(request, request.id)

    for due_s, request in due:
        clock.call_later(due_s, partial(send, request))
    clock.run(until=lambda: clock.now_s > due[-1][0] and not latencies.unfinished)
    return latencies


if __name__ == "__main__":
    scenes = [(model, share) for model in _MAX_ITL_S for share in _PREFILL_SHARES]
    with ProcessPoolExecutor() as pool:
        for table in pool.map(_compare, *zip(*scenes, strict=True)):
            print(*table, sep="\n", flush=True)
