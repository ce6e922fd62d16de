"""Times one stream of a mixture of experts with synthetic weights, whose experts do not all fit in VRAM.

It compares the expert cache with no cache, and with fetching every expert. Synthetic weights favour
some experts, so it also times the cache with the routers' logits replaced by noise.

Usage: python -m benchmarks.experts MODEL [VRAM] [TOKENS]
"""

import json
import sys
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random
from statistics import mean, median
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
from engine.weights.experts import ExpertStore

_PROMPT_TOKENS = 64
_WARM_UP_PASSES = 32
_REQUEST_ID = "one"
_RANDOM = Random(0)


@dataclass(frozen=True, slots=True)
class Baseline:
    link_bytes_per_s: float
    compute_s: float
    """The time of a decode whose experts are all in VRAM."""


def add_request(engine: Engine, num_prompt_tokens: int, max_tokens: int) -> None:
    prompt = [_RANDOM.randrange(engine.limits.vocabulary) for _ in range(num_prompt_tokens)]
    # With synthetic weights, greedy output repeats itself, and so would its experts.
    params = SamplingParams(max_tokens=max_tokens, temperature=1)
    engine.add(Request(_REQUEST_ID, prompt, params, seed=0))


def measure_resident_compute_s(engine: Engine) -> float:
    """Runs one decode again and again, so that it finds all its experts in the cache."""
    add_request(engine, _PROMPT_TOKENS, max_tokens=2)
    engine.step()
    step = engine.scheduler.schedule()
    passes = []
    for _ in range(20):
        engine.runner.submit(step)
        passes.append(engine.runner.collect().times)
    engine.scheduler.discard_in_flight()
    engine.abort(_REQUEST_ID)
    return median(times.duration_s for times in passes if not times.experts.misses)


def measure_decode(
    engine: Engine, experts: ExpertStore, num_tokens: int, baseline: Baseline
) -> dict[str, Any]:
    add_request(engine, _PROMPT_TOKENS, max_tokens=1 + _WARM_UP_PASSES + num_tokens)
    for _ in range(1 + _WARM_UP_PASSES):
        engine.step()

    slot_table = experts.slot_table
    total_s = 0.0
    uses = []
    experts_by_pass = []
    while engine.has_work:
        clock_before = int(slot_table.counters[0])
        start_s = perf_counter()
        uses.append(engine.step().times.experts)
        total_s += perf_counter() - start_s
        experts_by_pass.append(slot_table.expert_in_slot[slot_table.last_used > clock_before].cpu())

    pass_s = total_s / num_tokens
    num_hits = sum(use.hits for use in uses)
    num_misses = sum(use.misses for use in uses)
    missed_bytes = mean(use.missed_bytes for use in uses)
    predicted_s = missed_bytes / baseline.link_bytes_per_s + baseline.compute_s
    uses_by_expert = torch.cat(experts_by_pass).bincount(minlength=experts.cache.num_experts)
    counts = uses_by_expert.sort(descending=True).values
    num_repeats = 0
    for previous_experts, current_experts in pairwise(experts_by_pass):
        num_repeats += int(torch.isin(current_experts, previous_experts).sum())
    return {
        "tokens_per_s": 1 / pass_s,
        "pass_ms": 1000 * pass_s,
        "hit_rate": num_hits / (num_hits + num_misses),
        "missed_bytes": missed_bytes,
        "pass_over_link_plus_compute": pass_s / predicted_s,
        "share_of_experts_used": float((counts > 0).float().mean()),
        "share_of_uses_by_the_busiest_tenth": float(counts[: len(counts) // 10].sum() / counts.sum()),
        "share_used_by_the_token_before": num_repeats / int(counts.sum()),
    }


def measure_prefill(engine: Engine, num_tokens: int, baseline: Baseline) -> dict[str, Any]:
    """Returns the figures of the last of three prefills."""
    for _ in range(3):
        add_request(engine, num_tokens, max_tokens=1)
        times = engine.step().times
    return {
        "tokens": num_tokens,
        "pass_ms": 1000 * times.duration_s,
        "link_ms": 1000 * times.streamed_bytes / baseline.link_bytes_per_s,
    }


def main(model: str, vram: str = "15.5GiB", tokens: str = "256") -> None:
    num_tokens = int(tokens)
    settings = EngineSettings.model_validate(
        {"model": model, "vram": vram, "synthetic": True, "speculation": "off", "host_kv": 0}
    )
    plan = plan_here(settings)
    link_bytes_per_s = probe.link_bytes_per_s(open_device(find_device(settings.device), plan.hardware))
    start_s = perf_counter()
    engine = load_engine(settings, plan)
    load_s = perf_counter() - start_s

    forward = cast(Runner, engine.runner).level.model
    experts = forward.weights.experts
    assert experts is not None, "the model must be a mixture of experts"
    cache = experts.cache
    assert not cache.is_resident, "the model's experts must not all fit in VRAM"
    baseline = Baseline(link_bytes_per_s, compute_s=measure_resident_compute_s(engine))
    result: dict[str, Any] = {
        "device": plan.hardware.name,
        "load_s": load_s,
        "link_bytes_per_s": link_bytes_per_s,
        "slots": cache.num_slots,
        "experts": cache.num_experts,
        "resident_compute_ms": 1000 * baseline.compute_s,
        "cached": measure_decode(engine, experts, num_tokens, baseline),
        "prefill": measure_prefill(engine, min(plan.max_step_tokens, 2048), baseline),
    }

    route = experts.device.ops.route
    with patch.object(experts.device.ops, "route", lambda logits, *rest: route(logits.normal_(), *rest)):
        forward.forget_graphs()
        result["cached_with_random_routing"] = measure_decode(engine, experts, num_tokens // 2, baseline)

    experts.cache = replace(cache, keeps_experts=False)
    forward.forget_graphs()
    result["cache_off"] = measure_decode(engine, experts, num_tokens // 4, baseline)

    every_expert = measure_prefill(engine, cache.prefetch_all_tokens, baseline)
    result["every_expert"] = every_expert
    every_expert_ms = min(every_expert["pass_ms"], every_expert["link_ms"])
    for name in ("cached", "cached_with_random_routing", "cache_off"):
        result[name]["times_as_fast_as_every_expert"] = every_expert_ms / result[name]["pass_ms"]
    print(json.dumps(result, indent=2))
    engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
