"""Prints the table in docs/performance.md. Usage: python -m benchmarks.simulation [REPLICAS...]"""

import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from benchmarks.simulation.policies import BASELINES, Headrace
from benchmarks.simulation.trial import Trial, capacity
from deployments.bench.load import percentiles
from deployments.bench.traffic import Pattern, Traffic
from engine.core.plan import Plan
from engine.core.settings import EngineSettings
from engine.models.config import read_spec
from engine.planning.planner import make_plan
from engine.planning.presets import preset

_CARD, _MODELS, _LOADS = "rtx-5060-ti", ("qwen2.5-14b", "qwen2.5-7b"), (0.5, 0.85)
_OUTPUT_TOKENS = 64
_KV_TOKENS = {"qwen2.5-14b": 8448, "qwen2.5-7b": 23872}


def plan_for(model: str) -> Plan:
    """With a fixed pool and no host tier, so that a miss costs what it would in any other server."""
    settings = EngineSettings(model=model, packing="off", speculation="off", kv_tokens=_KV_TOKENS[model])
    return make_plan(read_spec(model), preset(_CARD), settings)


def workloads(replicas: int) -> dict[str, Traffic]:
    return {
        "shared prefixes": Traffic(Pattern.SHARED_PREFIX, 2048, _OUTPUT_TOKENS, 2 * replicas),
        "hot prefixes": Traffic(Pattern.SHARED_PREFIX, 2048, _OUTPUT_TOKENS, 2 * replicas, skew=1.2),
        "multi-turn": Traffic(Pattern.MULTI_TURN, 2048, _OUTPUT_TOKENS, 1),
        "mixed lengths": Traffic(Pattern.MIXED_LENGTH, 4096, _OUTPUT_TOKENS, 1),
    }


def _compare(model: str, replicas: int, workload: str) -> list[str]:
    plan, traffic, rows = plan_for(model), workloads(replicas)[workload], []
    for load in _LOADS:
        rate = load * replicas * capacity(plan, traffic)
        scene = plan, replicas, traffic, rate, max(3000, 80 * replicas)
        others_s = [Trial(kind, *scene).p95_s() for kind in BASELINES.values()]
        ours = Trial(Headrace, *scene)
        assert isinstance(ours.policy, Headrace)
        routing_ms = [f"{1000 * each:.2f}" for each in percentiles(ours.policy.routing_s).values()]
        figures = [*others_s, ours.p95_s(), ours.p95_s() / others_s[0], ours.p95_s() / min(others_s)]
        cells = [model, str(replicas), workload, f"{load:.0%}", *(f"{each:.2f}" for each in figures)]
        rows.append(f"| {' | '.join(cells)} | {' / '.join(routing_ms)} |")
    return rows


def main(sizes: list[int]) -> None:
    titles = ["Model", "Replicas", "Workload", "Load", *BASELINES, "Headrace", "÷ round-robin", "÷ best"]
    print(
        f"| {' | '.join(titles)} | Routing ms, p50 / p95 / p99 |\n{'|---' * (len(titles) + 1)}|", flush=True
    )
    with ProcessPoolExecutor() as pool:
        for rows in pool.map(_compare, *zip(*product(_MODELS, sizes, workloads(1)), strict=True)):
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [4, 64])
