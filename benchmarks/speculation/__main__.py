"""Times speculation against plain streaming, in one process, on synthetic weights.

Usage: python -m benchmarks.speculation SHAPE KV_TOKENS STREAMS PROMPT_TOKENS OUTPUT_TOKENS

A rate counts the tokens from the moment that every stream has its first until the last stream ends. A steady
rate counts only the passes in which all decode. Ratios are to plain streaming's steady rate. Replayed rows do
all the drafting and verifying, but accept as SmolLM2 did at the width of the plan's draft, or just below.
"""

import gc
import json
import sys
from dataclasses import replace
from functools import partial
from random import Random
from statistics import mean
from time import perf_counter
from typing import Any, cast

import psutil
from tqdm import tqdm

from benchmarks.speculation.replay import Replayed, recorded
from deployments.bench.peaks import MemoryPeaks
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.device import probe
from engine.device.discovery import find_device, open_device
from engine.engine import Engine
from engine.planning.outlook import decode_outlook
from engine.planning.summary import summarise
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here

_VRAM, _PLAIN_PASSES, _UNREPLAYED_TOKENS = "15.5GiB", 16, 128


def measure(engine: Engine, streams: int, lengths: tuple[int, int], marks: int = 0) -> dict[str, Any]:
    """Without `marks`, one round. Otherwise as many as play a record of that length through."""
    prompt_tokens, output_tokens = lengths
    random, reports, steps_s = Random(0), [], []
    gc.freeze()  # the reports kept here would otherwise set off collections of the whole heap
    for first in range(0, max(-(-marks // output_tokens), 1), streams):
        for index in range(first, first + streams):
            prompt = [random.randrange(engine.limits.vocabulary) for _ in range(prompt_tokens)]
            params = SamplingParams(max_tokens=output_tokens, temperature=0)
            engine.add(
                Request(str(index), prompt, params, index * output_tokens, cache_salt=str(perf_counter()))
            )
        started: set[str] = set()
        while len(started) < streams:
            started.update(update.request_id for update in engine.step().updates)
        while engine.has_work:
            began_s = perf_counter()
            reports.append(engine.step())
            steps_s.append(perf_counter() - began_s)
    full = [index for index, report in enumerate(reports) if len(report.updates) == streams]
    full_tokens = sum(len(update.tokens) for index in full for update in reports[index].updates)
    updates = [update for report in reports for update in report.updates]
    assert not any(update.error for update in updates)
    draftings = [report.drafting for report in reports if report.drafting]
    steps = sum(each.steps for each in draftings)
    return {
        "tokens_per_s": round(sum(len(update.tokens) for update in updates) / sum(steps_s), 2),
        "steady_tokens_per_s": round(full_tokens / sum(steps_s[index] for index in full), 2),
        "tokens_per_pass": round(mean(len(update.tokens) for update in updates), 2),
        "passes": len(reports),
        "pass_ms": round(1000 * mean(report.times.duration_s for report in reports), 1),
        "link_busy_ms": round(1000 * mean(sum(t.duration_s for t in r.times.transfers) for r in reports), 1),
        "verified": round(sum(each.verified_tokens for each in draftings) / len(updates), 1),
        "steps_before": round(steps / len(reports), 1),
        "steps_during": round(sum(each.steps_ahead for each in draftings) / len(reports), 1),
        "draft_step_ms": round(1000 * sum(each.duration_s for each in draftings) / max(steps, 1), 2),
    }


def main(shape: str, kv_tokens: int, streams: int, prompt_tokens: int, output_tokens: int) -> None:
    fields: dict[str, Any] = {"model": shape, "synthetic": True, "vram": _VRAM, "kv_tokens": kv_tokens}
    fields["host_kv"] = 0
    lengths, quiet, where = (prompt_tokens, output_tokens), partial(tqdm, disable=True), find_device("auto")
    result: dict[str, Any] = {}
    with MemoryPeaks(where, lambda: [psutil.Process()]) as peaks:
        settings = EngineSettings(**fields)
        plan = plan_here(settings)
        assert plan.speculation and plan.draft, f"{shape} does not draft from planes in {_VRAM}"
        device = open_device(where, plan.hardware)
        link_bytes_per_s = probe.link_bytes_per_s(device)
        device.release()
        peaks.host_bytes, began_s = 0, perf_counter()
        engine = load_engine(settings, plan, quiet)
        result["load_s"] = round(perf_counter() - began_s, 1)
        runner = cast(Runner, engine.runner)
        speculation = summarise(plan)["speculation"]
        bits, marks = recorded(speculation["draft_bits"])
        result |= {
            "card": plan.hardware.name,
            "link_gb_per_s": round(link_bytes_per_s / 1e9, 1),
            "streamed_gb": round(plan.streamed_bytes / 1e9, 2),
            "link_ms": round(1000 * plan.streamed_bytes / link_bytes_per_s, 1),
            "speculation": speculation,
            "replayed_bits": bits,
            "predicted_tokens_per_s": round(decode_outlook(plan, streams, prompt_tokens).tokens_per_s, 1),
            "unreplayed": measure(engine, streams, (prompt_tokens, _UNREPLAYED_TOKENS)),
        }
        in_turn = replace(plan, speculation=replace(plan.speculation, overlaps=False))
        for name, variant in (("replayed", plan), ("replayed, never drafting during a pass", in_turn)):
            runner.level.speculator = Replayed(variant, runner.level.drafter, marks)
            result[name] = measure(engine, streams, lengths, len(marks))
        runner.level.speculator = None
        result["packed only"] = measure(engine, streams, (prompt_tokens, _PLAIN_PASSES))
    result |= {"peak_vram_bytes": peaks.vram_bytes, "peak_host_bytes": peaks.host_bytes}
    del runner
    engine.close()

    settings = EngineSettings(**fields, packing="off", speculation="off")
    engine = load_engine(settings, plan_here(settings), quiet)
    result["plain"] = measure(engine, streams, (prompt_tokens, _PLAIN_PASSES))
    for name in ("replayed", "unreplayed"):
        result[f"{name} over plain"] = round(
            result[name]["tokens_per_s"] / result["plain"]["steady_tokens_per_s"], 2
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
