"""One stream of a mixture with synthetic weights: with the cache, without it, and fetching every expert.

Synthetic weights favour some experts, so the cache is also timed with the routers' scores replaced by noise.

Usage: python -m benchmarks.experts MODEL [VRAM] [TOKENS]
"""

import json
import sys
from dataclasses import replace
from itertools import pairwise
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, cast
from unittest.mock import patch

import torch

from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.device import probe
from engine.device.discovery import find_device, open_device
from engine.engine import Engine
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here
from engine.weights.experts import Experts

_PROMPT_TOKENS, _SETTLING_PASSES = 64, 32
_RANDOM = Random(0)


def begin(engine: Engine, prompt_tokens: int, max_tokens: int) -> None:
    """It samples, since a greedy reply of synthetic weights repeats itself, and so would its experts."""
    prompt = [_RANDOM.randrange(engine.limits.vocabulary) for _ in range(prompt_tokens)]
    engine.add(Request("one", prompt, SamplingParams(max_tokens=max_tokens, temperature=1), seed=0))


def resident_compute_s(engine: Engine) -> float:
    """A decode that is run again finds all its experts cached."""
    begin(engine, _PROMPT_TOKENS, 2)
    engine.step()
    step = engine.scheduler.schedule()
    passes = [engine.runner.run(step, lambda: None).times for _ in range(20)]
    engine.abort("one")
    return median(each.duration_s for each in passes if not each.experts.misses)


def decode(engine: Engine, experts: Experts, tokens: int, link: float, compute_s: float) -> dict[str, Any]:
    begin(engine, _PROMPT_TOKENS, 1 + _SETTLING_PASSES + tokens)
    for _ in range(1 + _SETTLING_PASSES):
        engine.step()
    ledger, spent_s, passes, used = experts.ledger, 0.0, [], []
    while engine.has_work:
        clock, began_s = int(ledger.counters[0]), perf_counter()
        passes.append(engine.step().times.experts)
        spent_s += perf_counter() - began_s
        used.append(ledger.owners[ledger.stamps > clock].cpu())
    hits, misses, missed_bytes = (sum(column) / tokens for column in zip(*passes, strict=True))
    counts = torch.cat(used).bincount(minlength=experts.plan.count).sort(descending=True).values
    repeats = sum(int(torch.isin(now, before).sum()) for before, now in pairwise(used))
    return {
        "tokens_per_s": tokens / spent_s,
        "pass_ms": 1000 * spent_s / tokens,
        "hit_rate": hits / (hits + misses),
        "missed_bytes": missed_bytes,
        "pass_over_link_plus_compute": spent_s / tokens / (missed_bytes / link + compute_s),
        "share_of_experts_used": float((counts > 0).float().mean()),
        "share_of_uses_by_the_busiest_tenth": float(counts[: len(counts) // 10].sum() / counts.sum()),
        "share_used_by_the_token_before": repeats / int(counts.sum()),
    }


def prefill(engine: Engine, tokens: int, link: float) -> dict[str, Any]:
    for _ in range(3):
        begin(engine, tokens, 1)
        times = engine.step().times
    return {
        "tokens": tokens,
        "pass_ms": 1000 * times.duration_s,
        "link_ms": 1000 * times.streamed_bytes / link,
    }


def main(model: str, vram: str = "15.5GiB", tokens: str = "256") -> None:
    fields = {"model": model, "vram": vram, "synthetic": True, "speculation": "off", "host_kv": 0}
    settings = EngineSettings.model_validate(fields)
    plan = plan_here(settings)
    link = probe.link_bytes_per_s(open_device(find_device(settings.device), plan.hardware))
    began_s, engine = perf_counter(), load_engine(settings, plan)
    runner = cast(Runner, engine.runner)
    experts = runner.level.exact.weights.experts
    assert experts is not None and not experts.plan.resident, "its experts must not all fit"
    cache, load_s, compute_s = experts.plan, perf_counter() - began_s, resident_compute_s(engine)
    result: dict[str, Any] = {"device": plan.hardware.name, "load_s": load_s, "link_bytes_per_s": link}
    result |= {"slots": cache.slots, "experts": cache.count, "resident_compute_ms": 1000 * compute_s}
    result["cached"] = decode(engine, experts, int(tokens), link, compute_s)
    result["prefill"] = prefill(engine, min(plan.max_step_tokens, 2048), link)

    route = experts.device.ops.route
    with patch.object(experts.device.ops, "route", lambda scores, *rest: route(scores.normal_(), *rest)):
        runner.level.exact.forget_graphs()
        result["cached_with_random_routing"] = decode(engine, experts, int(tokens) // 2, link, compute_s)

    experts.plan = replace(cache, keeps=False)
    runner.level.exact.forget_graphs()
    result["cache_off"] = decode(engine, experts, int(tokens) // 4, link, compute_s)
    result["every_expert"] = every = prefill(engine, cache.scan_tokens, link)
    for row in (result["cached"], result["cached_with_random_routing"], result["cache_off"]):
        row["times_as_fast_as_every_expert"] = min(every["pass_ms"], every["link_ms"]) / row["pass_ms"]
    print(json.dumps(result, indent=2))
    engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
