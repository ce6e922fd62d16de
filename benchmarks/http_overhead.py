"""Compares the throughput of the bare engine with that of the server, which traces every request.

Each of 32 streams sends four requests, one after another. Their output lengths range from
half to one and a half times the mean.

Usage: python -m benchmarks.http_overhead SHAPE TOKENIZER MEAN_OUTPUT_TOKENS ROUNDS [--SETTING VALUE...]
"""

import asyncio
import json
import sys
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import aiohttp

from benchmarks.served import (
    collecting_traces,
    parse_spans,
    serving,
    synthetic_settings,
    write_full_tokenizer,
)
from deployments.doctor.readings import Readings, read_metrics
from engine.core.request import Request, SamplingParams
from engine.engine import Engine
from engine.startup import load_engine, plan_here

_NUM_STREAMS = 32
_PROMPT_TOKENS = 64
_WARM_UP_OUTPUT_TOKENS = 4


class _StreamRequest(NamedTuple):
    prompt: list[int]
    max_tokens: int


_Stream = list[_StreamRequest]


def _make_stream(random: Random, mean_output_tokens: int) -> _Stream:
    """Returns two pairs of requests. All pairs have the same total length, so all streams end together."""
    stream = []
    for _ in range(2):
        offset = random.randint(-mean_output_tokens // 2, mean_output_tokens // 2)
        for max_tokens in (mean_output_tokens + offset, mean_output_tokens - offset):
            prompt = random.choices(range(1000, 30000), k=_PROMPT_TOKENS)
            stream.append(_StreamRequest(prompt, max_tokens))
    return stream


def _generate_bare(engine: Engine, streams: list[_Stream]) -> int:
    """Returns the number of tokens generated. A request's id is the index of its stream."""

    def add_next_request(stream_index: int) -> None:
        if not streams[stream_index]:
            return
        prompt, max_tokens = streams[stream_index].pop(0)
        sampling = SamplingParams(max_tokens=max_tokens)
        engine.add(Request(str(stream_index), prompt, sampling, seed=stream_index))

    for stream_index in range(len(streams)):
        add_next_request(stream_index)

    num_tokens = 0
    while engine.has_work:
        for output in engine.step().outputs:
            num_tokens += len(output.tokens)
            if output.is_last:
                add_next_request(int(output.request_id))
    return num_tokens


async def _generate_over_http(url: str, streams: list[_Stream]) -> int:
    """Returns the number of tokens generated."""
    async with aiohttp.ClientSession() as session:
        token_counts = await asyncio.gather(*(_send_stream(session, url, stream) for stream in streams))
    return sum(token_counts)


async def _send_stream(session: aiohttp.ClientSession, url: str, stream: _Stream) -> int:
    num_tokens = 0
    for request in stream:
        body = {
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        events = []
        async with session.post(f"{url}/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    events.append(json.loads(line.removeprefix(b"data: ")))
        num_tokens += events[-1]["usage"]["completion_tokens"]
    return num_tokens


def _median_tokens_per_s(
    generate: Callable[[list[_Stream]], int], mean_output_tokens: int, num_rounds: int
) -> float:
    """Times each round from its first request to its last token."""
    random = Random(0)
    generate([_make_stream(random, _WARM_UP_OUTPUT_TOKENS) for _ in range(_NUM_STREAMS)])

    rates = []
    for _ in range(num_rounds):
        streams = [_make_stream(random, mean_output_tokens) for _ in range(_NUM_STREAMS)]
        start_s = perf_counter()
        num_tokens = generate(streams)
        rates.append(num_tokens / (perf_counter() - start_s))
    print("tok/s by round:", " ".join(f"{rate:.1f}" for rate in rates), file=sys.stderr)
    return median(rates)


def main(shape: str, tokenizer: str, mean_output_tokens: str, num_rounds: str, *flags: str) -> None:
    def measure(generate: Callable[[list[_Stream]], int]) -> float:
        return _median_tokens_per_s(generate, int(mean_output_tokens), int(num_rounds))

    settings = synthetic_settings(shape, flags)
    plan = plan_here(settings)
    engine = load_engine(settings, plan)
    bare_tokens_per_s = measure(lambda streams: _generate_bare(engine, streams))
    bare_totals = engine.stats().totals
    engine.close()

    with TemporaryDirectory() as folder, collecting_traces() as (collector_url, exports):
        write_full_tokenizer(tokenizer, plan.spec.vocabulary, Path(folder))
        arguments = [shape, "--synthetic", "--tokenizer", folder, "--replicas", "1", *flags]
        with serving(arguments, collector_url=collector_url) as url:
            http_tokens_per_s = measure(lambda streams: asyncio.run(_generate_over_http(url, streams)))
            metrics = Readings(before={}, after=read_metrics(url, api_key=None), window_s=0)

    result = {
        "device": plan.hardware.name,
        "bare_tokens_per_s": bare_tokens_per_s,
        "http_tokens_per_s": http_tokens_per_s,
        "ratio": http_tokens_per_s / bare_tokens_per_s,
        # Unlike the rates, these two do not vary with the speed of a shared link.
        "bare_tokens_per_pass": bare_totals.generated_tokens / bare_totals.passes,
        "http_tokens_per_pass": metrics.level("generation_tokens_total") / metrics.level("passes_total"),
        "traces": len({span.trace_id for span in parse_spans(exports)}),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
