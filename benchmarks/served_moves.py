"""Takes one server through a stream, a long prompt, 32 streams and a stream again, and shows what moved.

Usage: python -m benchmarks.served_moves LONG_TOKENS MODEL [FLAG...]

The long prompt is sent again at the end. By then it has left the pool.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from random import Random
from time import perf_counter
from typing import Any
from urllib.request import Request, urlopen

import psutil

from benchmarks.served import serving
from deployments.bench.peaks import MemoryPeaks
from deployments.doctor.moves import describe_moves
from deployments.doctor.readings import Readings, read_metrics
from engine.device.discovery import find_device

_OUTPUT_TOKENS = 16


def _stream(url: str, tokens: int, seed: int) -> list[float]:
    """The time to the first token, and the gaps that follow."""
    prompt = Random(seed).choices(range(1000, 30000), k=tokens)
    # With logprobs, even a token that has no text is sent at once.
    body = {"prompt": prompt, "max_tokens": _OUTPUT_TOKENS, "ignore_eos": True, "logprobs": 0, "stream": True}
    times_s = [perf_counter()]
    request = Request(f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=300) as events:
        for line in events:
            assert not line.startswith(b'data: {"error"'), line
            times_s += [perf_counter()] * line.startswith(b"data: {")
    return [later - earlier for earlier, later in pairwise(times_s)]


def _phase(url: str, streams: int, tokens: int, seed: int) -> dict[str, Any]:
    before = read_metrics(url, None)
    with ThreadPoolExecutor(streams) as pool:
        waits_s = list(pool.map(partial(_stream, url, tokens), range(seed, seed + streams)))
    readings = Readings(before, read_metrics(url, None), 0)
    replicas = readings.values_of("replica", "passes_total")
    return {
        "streams": streams,
        "prompt_tokens": tokens,
        "last_first_token_s": round(max(each[0] for each in waits_s), 2),
        "longest_gap_s": round(max(max(each[1:]) for each in waits_s), 2),
        "moves": [line for name in replicas for line in describe_moves(readings, name)],
    }


def main(long_tokens: int, arguments: list[str]) -> None:
    phases = (1, 64, 0), (1, long_tokens, 1), (32, 256, 100), (1, 64, 2), (1, long_tokens, 1)
    with (
        MemoryPeaks(find_device("auto"), partial(psutil.Process().children, recursive=True)) as peaks,
        serving([*arguments, "--replicas", "1"]) as url,
    ):
        for phase in phases:
            print(json.dumps(_phase(url, *phase)), flush=True)
    print(json.dumps({"peak_vram_bytes": peaks.vram_bytes, "peak_host_bytes": peaks.host_bytes}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
