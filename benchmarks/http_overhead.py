"""The same 32 streams through the bare engine, then through HTTP with every request traced.

Each stream sends four requests, one after another, with replies of half to one and a half times the mean.

Usage: python -m benchmarks.http_overhead SHAPE TOKENIZER MEAN_REPLY ROUNDS [--SETTING VALUE...]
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

import aiohttp

from benchmarks.served import collecting, serving, spans_in, synthetic_settings, write_full_tokenizer
from deployments.doctor.readings import read_metrics
from engine.core.request import Request, SamplingParams
from engine.engine import Engine
from engine.startup import load_engine, plan_here

_STREAMS, _PROMPT_TOKENS = 32, 64

Stream = list[tuple[list[int], int]]
"""Prompts, each with the length of its reply."""


def make_streams(random: Random, mean: int) -> list[Stream]:
    def pair() -> Stream:  # of equal total length, so that all streams end together
        offset = random.randint(-mean // 2, mean // 2)
        return [(random.choices(range(1000, 30000), k=_PROMPT_TOKENS), mean + by) for by in (offset, -offset)]

    return [pair() + pair() for _ in range(_STREAMS)]


def bare(engine: Engine, streams: list[Stream]) -> int:
    def advance(index: int) -> None:
        if streams[index]:
            prompt, length = streams[index].pop(0)
            engine.add(Request(str(index), prompt, SamplingParams(max_tokens=length), seed=index))

    for index in range(len(streams)):
        advance(index)
    tokens = 0
    while engine.has_work:
        for update in engine.step().updates:
            tokens += len(update.tokens)
            if update.is_last:
                advance(int(update.request_id))
    return tokens


async def through_http(url: str, streams: list[Stream]) -> int:
    options = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}

    async def follow(session: aiohttp.ClientSession, stream: Stream) -> int:
        tokens = 0
        for prompt, length in stream:
            body = {"prompt": prompt, "max_tokens": length, **options}
            async with session.post(f"{url}/completions", json=body, raise_for_status=True) as response:
                events = [
                    json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")
                ]
            tokens += events[-1]["usage"]["completion_tokens"]
        return tokens

    async with aiohttp.ClientSession() as session:
        return sum(await asyncio.gather(*(follow(session, stream) for stream in streams)))


def _rate(generate: Callable[[list[Stream]], int], mean: int, rounds: int) -> float:
    """Tokens a second, from the first request to the last token."""
    random, rates = Random(0), []
    generate(make_streams(random, 4))  # warms up
    for _ in range(rounds):
        streams, began_s = make_streams(random, mean), perf_counter()
        rates.append(generate(streams) / (perf_counter() - began_s))
    print("tok/s by round:", *(f"{rate:.1f}" for rate in rates), file=sys.stderr)
    return median(rates)


def main(shape: str, tokenizer: str, mean: str, rounds: str, *flags: str) -> None:
    settings = synthetic_settings(shape, flags)
    plan = plan_here(settings)
    engine = load_engine(settings, plan)
    alone = _rate(lambda streams: bare(engine, streams), int(mean), int(rounds))
    totals = engine.stats().totals
    engine.close()

    with TemporaryDirectory() as folder, collecting() as (collector, exports):
        write_full_tokenizer(tokenizer, plan.spec.vocabulary, Path(folder))
        with serving(
            [shape, "--synthetic", "--tokenizer", folder, "--replicas", "1", *flags], collector
        ) as url:
            served = _rate(lambda streams: asyncio.run(through_http(url, streams)), int(mean), int(rounds))
            metrics = read_metrics(url, None)
    traces = len({span.trace_id for span in spans_in(exports)})
    rates = {"bare_tokens_per_s": alone, "http_tokens_per_s": served, "ratio": served / alone}
    # Unlike the rates, these do not move with a shared link's speed.
    counts = {name: value for (name, _), value in metrics.items()}
    rates["bare_tokens_per_pass"] = totals.generated_tokens / totals.passes
    rates["http_tokens_per_pass"] = counts["generation_tokens_total"] / counts["passes_total"]
    print(json.dumps({"device": plan.hardware.name, **rates, "traces": traces}))


if __name__ == "__main__":
    main(*sys.argv[1:])
