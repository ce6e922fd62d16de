"""One benchmark run: the limits, then the engine, in the same process."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from random import Random
from time import perf_counter
from typing import Any

import psutil
import torch

from deployments.bench.peaks import MemoryPeaks
from deployments.bench.workloads import Timing, Workload, time_passes
from engine.core.plan import Level, Plan
from engine.core.settings import EngineSettings
from engine.device import probe
from engine.device.discovery import find_device, open_device
from engine.planning.cost import pass_time_s
from engine.planning.summary import summarise
from engine.startup import load_engine


def run_benchmark(settings: EngineSettings, plan: Plan, workloads: Sequence[Workload]) -> dict[str, Any]:
    for workload in workloads:
        workload.check_fits(plan)
    where = find_device(settings.device)
    with MemoryPeaks(where, lambda: [psutil.Process()]) as peaks:
        device = open_device(where, plan.hardware)
        link_bytes_per_s = probe.link_bytes_per_s(device)
        vram_bytes_per_s = probe.vram_bytes_per_s(device, plan.budget_bytes)
        device.release()
        peaks.host_bytes = 0  # the probe's buffers are not the engine's
        began_s = perf_counter()
        engine = load_engine(settings, plan)
        load_s = perf_counter() - began_s
        plan = engine.plan
        for workload in workloads:
            workload.check_fits(plan)  # again, since weights that pack badly change the plan
        random = Random(0)
        timings = [time_passes(engine, workload, random) for workload in workloads]
    engine.close()
    return {
        "weights": "synthetic" if settings.synthetic else "checkpoint",
        "torch": torch.__version__,
        "plan": summarise(plan),
        "link_bytes_per_s": link_bytes_per_s,
        "vram_bytes_per_s": vram_bytes_per_s,
        "load_s": load_s,
        "peak_vram_bytes": peaks.vram_bytes,
        "peak_host_bytes": peaks.host_bytes,
        "workloads": [
            _row(plan.levels[timing.level], workload, timing, link_bytes_per_s, vram_bytes_per_s)
            for workload, timing in zip(workloads, timings, strict=True)
        ],
    }


def _row(
    plan: Level, workload: Workload, timing: Timing, link_bytes_per_s: float, vram_bytes_per_s: float
) -> dict[str, Any]:
    link_s = timing.streamed_bytes / link_bytes_per_s
    vram_s = plan.active_weight_bytes / vram_bytes_per_s
    # The prediction keeps the rated VRAM bandwidth, of which its kernel efficiency is a share.
    plan = replace(plan, hardware=replace(plan.hardware, link_bytes_per_s=link_bytes_per_s))
    context = workload.prompt_tokens + workload.output_tokens // 2
    return {
        **asdict(workload),
        **asdict(timing),
        "kv_tokens": plan.kv_tokens,
        "decode_tokens_per_s": workload.streams * timing.tokens_per_pass / (timing.pass_s + timing.draft_s),
        "limit": "link" if link_s > vram_s else "VRAM",
        "limit_s": max(link_s, vram_s),
        "pass_over_limit": timing.pass_s / max(link_s, vram_s),
        "predicted_s": pass_time_s(
            plan, workload.streams, context, workload.prefill_tokens, round(timing.draft_tokens)
        ),
    }
