"""Latency under a mix of long prompts and streams, with chunking off and on, on synthetic weights.

Usage: python -m benchmarks.chunking SHAPE CHATS_PER_S LONG_PER_S REPLY_TOKENS SECONDS [MAX_ITL_S]
"""

import gc
import sys
from collections import deque
from dataclasses import replace
from functools import partial
from time import perf_counter, sleep

from tqdm import tqdm

from benchmarks.mixed_load import Latencies, arrivals, unchunked
from cluster.replica.worker import Worker
from engine.core.request import Request
from engine.core.settings import EngineSettings
from engine.engine import Engine
from engine.startup import load_engine, plan_here


def measure(engine: Engine, due: deque[tuple[float, Request]], max_itl_s: float | None) -> list[str]:
    worker, latencies, began_s = Worker(engine, max_itl_s), Latencies(), perf_counter()
    while due or engine.has_work:
        while due and due[0][0] <= perf_counter() - began_s:
            due_s, request = due.popleft()
            engine.add(request)
            latencies.sent(request, began_s + due_s)
        if not engine.has_work:
            sleep(0.001)
            continue
        worker.step(lambda: None)
        now_s = perf_counter()
        for update in worker.take_report().outputs:
            latencies.heard(update, now_s)
    return latencies.cells()


def main(shape: str, chats: float, longs: float, reply: float, span_s: float, *targets_s: float) -> None:
    fields = {"vram": "15.5GiB", "kv_tokens": 20480, "host_kv": 0, "speculation": "off"}
    settings = EngineSettings.model_validate({"model": shape, "synthetic": True} | fields)
    plan = plan_here(settings)
    for each, variants in (
        (unchunked(plan, settings), {"Off": None}),
        (
            plan,
            {f"{plan.max_step_tokens:,} tokens": None}
            | {f"`--max-itl {s * 1000:g}ms`": s for s in targets_s},
        ),
    ):
        engine = load_engine(settings, each, partial(tqdm, disable=True))
        gc.freeze()
        for name, target_s in variants.items():
            due = [
                (at_s, replace(r, cache_salt=name))
                for at_s, r in arrivals((chats, longs), int(reply), span_s)
            ]
            print(f"| {' | '.join([shape, name, *measure(engine, deque(due), target_s)])} |", flush=True)
        engine.close()


if __name__ == "__main__":
    main(sys.argv[1], *map(float, sys.argv[2:]))
