"""Starts `headrace serve` with the given arguments, streams replies from it, and watches its memory.

Usage: python -m benchmarks.through_http MODEL [FLAG...]
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any
from urllib.request import Request, urlopen

import psutil

from benchmarks.served import serving
from deployments.bench.peaks import MemoryPeaks
from engine.device.discovery import find_device

_PROMPT_TOKENS, _OUTPUT_TOKENS = 64, 32


def _post(url: str, **body: Any) -> Any:
    return urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}), timeout=300)


def _stream(url: str, first_token: int) -> float:
    """One stream's tokens a second, after its first."""
    prompt = list(range(first_token, first_token + _PROMPT_TOKENS))
    # With logprobs, even a token that has no text is sent at once.
    body = {"prompt": prompt, "max_tokens": _OUTPUT_TOKENS, "ignore_eos": True, "logprobs": 0, "top_p": 0.9}
    with _post(f"{url}/completions", stream=True, **body) as events:
        arrivals = [
            (perf_counter(), len(json.loads(line[6:])["choices"][0]["logprobs"]["tokens"]))
            for line in events
            if line.startswith(b"data: {")
        ]
    assert sum(count for _, count in arrivals) == _OUTPUT_TOKENS
    return (_OUTPUT_TOKENS - arrivals[0][1]) / (arrivals[-1][0] - arrivals[0][0])


def _measure(url: str) -> dict[str, Any]:
    with _post(
        f"{url}/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=4
    ) as reply:
        usage = json.load(reply)["usage"]
    with ThreadPoolExecutor(32) as pool:
        rates = {n: sum(pool.map(partial(_stream, url), range(100 * n, 101 * n))) for n in (1, 32)}
    return {"chat_usage": usage, "decode_tokens_per_s": rates}


def main(arguments: list[str]) -> None:
    with MemoryPeaks(find_device("auto"), partial(psutil.Process().children, recursive=True)) as peaks:
        began_s = perf_counter()
        with serving([*arguments, "--replicas", "1"]) as url:
            result = {"ready_s": perf_counter() - began_s} | _measure(url)
    print(json.dumps(result | {"peak_vram_bytes": peaks.vram_bytes, "peak_host_bytes": peaks.host_bytes}))


if __name__ == "__main__":
    main(sys.argv[1:])
