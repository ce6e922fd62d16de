"""Times KV's return from host RAM, and a pool that follows the load against fixed ones, on synthetic weights.

Usage: python -m benchmarks.moving_memory SHAPE

One engine with the default plan goes through all the phases without a pause. Then engines with a fixed
pool each run the phases that they hold. Drafts are accepted as recorded on a real model, at each level's
width; see benchmarks/speculation.
"""

import gc
import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import inf
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, cast

import psutil
from tqdm import tqdm

from benchmarks.speculation.replay import Replayed
from deployments.bench.peaks import MemoryPeaks
from engine.core.events import StepReport
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.device import probe
from engine.device.discovery import find_device, open_device
from engine.engine import Engine
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here

_VRAM = "15.5GiB"
_PREFIX_TOKENS, _PREFIXES = 8000, 5


@dataclass(frozen=True, slots=True)
class Phase:
    streams: int
    prompt_tokens: int
    output_tokens: int
    fixed_pools: tuple[int, ...]
    """The sizes to compare with."""


_ONE_STREAM = Phase(1, 64, 512, (1024, 2048))
_PHASES = {
    "one stream": _ONE_STREAM,
    "long prompt": Phase(1, 32000, 16, (32016,)),
    "32 streams": Phase(32, 256, 192, (6144, 8192, 14336)),
    "one stream again": _ONE_STREAM,
}


def load(shape: str, **settings: Any) -> Engine:
    checked = EngineSettings.model_validate({"model": shape, "synthetic": True, "vram": _VRAM} | settings)
    engine = load_engine(checked, plan_here(checked), partial(tqdm, disable=True))
    for level in cast(Runner, engine.runner).levels:
        if level.drafter:
            level.speculator = Replayed.as_recorded(level.plan, level.drafter)
    gc.freeze()  # the reports kept here would otherwise set off collections of the whole heap
    return engine


def text(engine: Engine, tokens: int, seed: str) -> list[int]:
    return Random(seed).choices(range(engine.limits.vocabulary), k=tokens)


def finish(engine: Engine, requests: Iterable[Request]) -> list[tuple[StepReport, float]]:
    """Each step, with its time. The first includes taking the requests."""
    began_s, steps = perf_counter(), []
    for request in requests:
        engine.add(request)
    while engine.has_work:
        report = engine.step()
        assert not any(update.error for update in report.updates)
        steps.append((report, perf_counter() - began_s))
        began_s = perf_counter()
    return steps


def run_phase(engine: Engine, name: str) -> dict[str, Any]:
    phase = _PHASES[name]
    params = SamplingParams(max_tokens=phase.output_tokens, temperature=0)
    # A request's seed says where in the record of acceptance it starts.
    requests = [
        Request(str(n), text(engine, phase.prompt_tokens, f"{name}{n}"), params, n * phase.output_tokens)
        for n in range(phase.streams)
    ]
    steps = finish(engine, requests)
    resizes = [
        (move.tokens, sum(each.duration_s for each in report.moves), step_s)
        for report, step_s in steps
        for move in report.moves
        if move.kind in ("grow", "shrink")
    ]
    return {
        "seconds": round(sum(step_s for _, step_s in steps), 2),
        "passes": len(steps),
        "median_step_s": round(median(step_s for _, step_s in steps), 3),
        "longest_step_s": round(max(step_s for _, step_s in steps), 3),
        "resizes [tokens, pause s, step s]": [[n, round(a, 3), round(b, 3)] for n, a, b in resizes],
    }


def first_tokens(engine: Engine, link_bytes_per_s: float) -> dict[str, Any]:
    """Prefixes take turns in a pool that holds one, so each restore also evicts the one before."""
    prefixes = [text(engine, _PREFIX_TOKENS, str(n)) for n in range(_PREFIXES)]

    def ask(prefix: list[int], cached_tokens: int, restored_tokens: range) -> float:
        question = text(engine, 8, str(perf_counter()))
        before = engine.stats().totals.restored_tokens
        steps = finish(engine, [Request("a", prefix + question, SamplingParams(max_tokens=1), 0)])
        assert steps[-1][0].updates[0].cached_tokens == cached_tokens
        assert engine.stats().totals.restored_tokens - before in restored_tokens
        return sum(step_s for _, step_s in steps)

    def from_rest(prefix: list[int]) -> float:
        engine.scheduler.resize(0)
        finish(engine, [])
        return ask(prefix, _PREFIX_TOKENS, whole)

    none, whole = range(1), range(_PREFIX_TOKENS, _PREFIX_TOKENS + 1)
    recomputed_s = [ask(prefix, 0, none) for prefix in prefixes]
    restored_s, stayed_s = zip(
        *((ask(prefix, _PREFIX_TOKENS, whole), ask(prefix, _PREFIX_TOKENS, none)) for prefix in prefixes),
        strict=True,
    )
    link_s = _PREFIX_TOKENS * engine.plan.base_level.kv_bytes_per_token / link_bytes_per_s
    times_s = {
        "recomputed": recomputed_s,
        "in VRAM, which is one pass": stayed_s,
        "from host RAM": restored_s,
        "from host RAM, growing the pool": [from_rest(prefix) for prefix in prefixes],
    }
    return {name: [round(1000 * each, 1) for each in all_s] for name, all_s in times_s.items()} | {
        "bytes over the link": round(1000 * link_s, 1),
        "slowest over one pass and the bytes": round(
            max(*restored_s, *times_s["from host RAM, growing the pool"]) / (median(stayed_s) + link_s), 3
        ),
    }


def main(shape: str) -> None:
    def say(**facts: Any) -> None:
        print(json.dumps(facts), flush=True)

    where = find_device("auto")
    with MemoryPeaks(where, lambda: [psutil.Process()]) as peaks:
        hardware = plan_here(EngineSettings(model=shape, synthetic=True)).hardware
        device = open_device(where, hardware)
        link_bytes_per_s = probe.link_bytes_per_s(device)
        device.release()
        began_s = perf_counter()
        engine = load(shape)
        say(card=hardware.name, link_gb_per_s=link_bytes_per_s / 1e9, load_s=perf_counter() - began_s)
        say(levels=[level.kv_tokens for level in engine.plan.levels])
        adaptive = {name: run_phase(engine, name) for name in _PHASES}
        say(adaptive=adaptive)
        say(first_token_ms=first_tokens(engine, link_bytes_per_s))
    say(peak_vram_gib=(peaks.vram_bytes or 0) / 2**30, peak_host_gib=peaks.host_bytes / 2**30)
    engine.close()

    best_s = dict.fromkeys(_PHASES.values(), inf)
    for tokens in sorted({tokens for phase in _PHASES.values() for tokens in phase.fixed_pools}):
        engine = load(shape, kv_tokens=tokens, host_kv="2GiB")
        for phase, name in {phase: name for name, phase in reversed(_PHASES.items())}.items():
            if tokens in phase.fixed_pools:
                say(kv_tokens=tokens, phase=name, **(result := run_phase(engine, name)))
                best_s[phase] = min(best_s[phase], result["seconds"])
        engine.close()
    say(
        of_best_fixed={
            name: round(best_s[each] / adaptive[name]["seconds"], 3) for name, each in _PHASES.items()
        }
    )


if __name__ == "__main__":
    main(sys.argv[1])
