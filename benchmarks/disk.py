"""A model with synthetic weights, first from host RAM and then under a cap of half its size.

Usage: python -m benchmarks.disk MODEL FOLDER [VRAM]
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, cast

import torch
from torch import Tensor

from engine.core.plan import Plan
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.core.sizes import MiB
from engine.device import probe
from engine.device.base import host_bytes
from engine.device.discovery import find_device, open_device
from engine.models.config import read_spec
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here
from engine.weights.tile_file import path_of

_SETTLING_PASSES, _TIMED_PASSES = 2, 4


def direct_bytes_per_s(path: Path, threads: int, piece_bytes: int) -> float:
    """Reads the whole file, and does nothing with it."""
    descriptor, size = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size
    buffers = host_bytes(threads * piece_bytes).zero_().split(piece_bytes)  # in huge pages, like the engine's

    def read(first: int) -> int:
        memory = buffers[first].numpy().data
        return sum(os.preadv(descriptor, [memory], at) for at in range(0, size, piece_bytes)[first::threads])

    began_s = perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        rate = sum(pool.map(read, range(threads))) / (perf_counter() - began_s)
    os.close(descriptor)
    return rate


def run(fields: dict[str, Any]) -> tuple[Plan, dict[str, float], Tensor]:
    settings = EngineSettings.model_validate(fields)
    began_s, engine = perf_counter(), load_engine(settings, plan_here(settings))
    load_s, logits, times_s = perf_counter() - began_s, [], []
    params = SamplingParams(max_tokens=_SETTLING_PASSES + _TIMED_PASSES, temperature=0)
    engine.add(Request("one", list(range(64)), params, seed=0))
    while engine.has_work:
        engine.step()
        logits.append(cast(Runner, engine.runner).last_logits(1))
        times_s.append(perf_counter())
    engine.close()
    plan, pass_s = engine.plan, (times_s[-1] - times_s[_SETTLING_PASSES - 1]) / _TIMED_PASSES
    sizes = {
        "pinned_bytes": plan.host_bytes,
        "streamed_bytes": plan.streamed_bytes,
        "disk_bytes": plan.disk_bytes,
    }
    return plan, {"load_s": load_s, "pass_s": pass_s, **sizes}, torch.cat(logits)


def main(model: str, folder: str, vram: str = "15.5GiB") -> None:
    fields = {"model": model, "vram": vram, "synthetic": True, "speculation": "off"}
    fields |= {"kv_tokens": 4096, "host_kv": 0}
    cap_bytes = sum(prod(weight.shape) for weight in read_spec(model).weights)  # two bytes each, halved
    plan, in_ram, expected = run(fields)
    link = probe.link_bytes_per_s(open_device(find_device("auto"), plan.hardware))
    in_ram |= {"link_bytes_per_s": link, "pass_over_link": in_ram["pass_s"] * link / plan.streamed_bytes}
    print(json.dumps({"device": plan.hardware.name, "from_ram": in_ram}, indent=2), flush=True)

    plan, on_disk, logits = run(fields | {"host_ram": cap_bytes, "disk_cache": folder})
    sleep(1)
    ways = (1, 64), (4, 16), (8, 4), (32, 1)
    rates = {
        f"{n} x {size} MiB": direct_bytes_per_s(path_of(plan.base_level), n, size * MiB) for n, size in ways
    }
    path_of(plan.base_level).unlink()
    on_disk |= {"cap_bytes": cap_bytes, "bytes_per_s": plan.disk_bytes / on_disk["pass_s"]}
    result = {
        "from_disk": on_disk,
        "direct_bytes_per_s": rates,
        "identical_logits": torch.equal(logits, expected),
    }
    print(json.dumps(result | {"share_of_the_best": on_disk["bytes_per_s"] / max(rates.values())}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
