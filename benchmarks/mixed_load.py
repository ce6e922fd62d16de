"""Short chats that keep streams running, with a long prompt among them now and then."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from random import Random

from deployments.bench.load import percentiles
from engine.core.events import RequestOutput
from engine.core.plan import Plan
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.core.tile import Tile
from engine.planning.builder import Builder
from engine.planning.placement import TILE_BYTES
from engine.planning.planner import RING_SLOTS

SHORT_TOKENS, LONG_TOKENS = 128, 8000
_LONG_REPLY_TOKENS = 8


def arrivals(rates: tuple[float, float], reply_tokens: int, span_s: float) -> list[tuple[float, Request]]:
    """At random, at so many short and long prompts a second. No two share a block."""
    random, names, due = Random(0), count(), []
    for rate, tokens, reply in zip(
        rates, (SHORT_TOKENS, LONG_TOKENS), (reply_tokens, _LONG_REPLY_TOKENS), strict=True
    ):
        for _ in range(round(rate * span_s)):
            name, params = next(names), SamplingParams(max_tokens=reply, temperature=0)
            prompt = [name, *random.choices(range(1000), k=tokens - 1)]
            due.append((random.uniform(0, span_s), Request(str(name), prompt, params, seed=0)))
    return sorted(due, key=lambda each: each[0])


class Latencies:
    def __init__(self) -> None:
        self.unfinished: dict[str, tuple[str, float]] = {}
        self.rejected = 0
        self._times_s: dict[str, list[float]] = defaultdict(list)

    def sent(self, request: Request, now_s: float) -> None:
        self.unfinished[request.id] = "long" if len(request.prompt) == LONG_TOKENS else "short", now_s

    def heard(self, update: RequestOutput, now_s: float) -> None:
        if update.tokens:
            kind, since_s = self.unfinished[update.request_id]
            self._times_s[kind].append(now_s - since_s)
            self.unfinished[update.request_id] = "gap", now_s
        if update.is_last:
            self.rejected += update.error is not None
            del self.unfinished[update.request_id]

    def cells(self) -> list[str]:
        """In ms: p95 to short and long prompts' first tokens; p95, p99 and the most between tokens."""
        short, long, gaps = (percentiles(self._times_s[kind]) for kind in ("short", "long", "gap"))
        times_s = short["p95"], long["p95"], gaps["p95"], gaps["p99"], max(self._times_s["gap"])
        return [f"{1000 * each:,.0f}" for each in times_s]


@dataclass(frozen=True, slots=True)
class _Unchunked(Builder):
    def _step_tokens(self, tiles: tuple[Tile, ...]) -> int:
        return LONG_TOKENS + 4 * SHORT_TOKENS


def unchunked(plan: Plan, settings: EngineSettings) -> Plan:
    """The same weights and KV, with passes that take a long prompt whole. Its buffers exceed the budget."""
    builder = _Unchunked(
        *(
            plan.spec,
            plan.hardware,
            settings,
            plan.dtype,
            plan.budget_bytes,
            TILE_BYTES,
            RING_SLOTS,
            None,
            None,
        )
    )
    level = builder.build(plan.base_level.tiles, plan.base_level.num_kv_blocks)
    return Plan(levels=(level,), num_host_blocks=plan.num_host_blocks)
