"""The same 32 streams through the bare engine, then through HTTP with every request traced.

Usage: python -m benchmarks.http_overhead SHAPE TOKENIZER OUTPUT_TOKENS [--SETTING VALUE...]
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
from transformers import AutoTokenizer

from benchmarks.served import collecting, serving, spans_in
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.engine import Engine
from engine.startup import load_engine, plan_here

_STREAMS, _PROMPT_TOKENS, _ROUNDS = 32, 64, 3


def write_full_tokenizer(source: str, vocabulary: int, folder: Path) -> None:
    """Gives every id a word, since a token without text would cost the server no event."""
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    taken = {*words.values(), *(added["id"] for added in tokenizer["added_tokens"])}
    words |= {f"\u0120w{index}": index for index in range(vocabulary) if index not in taken}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _rate(generate: Callable[[list[list[int]]], int]) -> float:
    """Tokens a second, from the first request to the last token. The first round only warms up."""
    random, rates = Random(0), []
    for _ in range(1 + _ROUNDS):
        prompts = [random.choices(range(1000, 30000), k=_PROMPT_TOKENS) for _ in range(_STREAMS)]
        began_s = perf_counter()
        rates.append(generate(prompts) / (perf_counter() - began_s))
    print("tok/s by round:", *map(round, rates), file=sys.stderr)
    return median(rates[1:])


def _bare(engine: Engine, prompts: list[list[int]], output_tokens: int) -> int:
    for index, prompt in enumerate(prompts):
        engine.add(Request(str(index), prompt, SamplingParams(max_tokens=output_tokens), seed=index))
    tokens = 0
    while engine.has_work:
        tokens += sum(len(update.tokens) for update in engine.step().updates)
    return tokens


async def through_http(url: str, prompts: list[list[int]], output_tokens: int) -> int:
    async def stream(session: aiohttp.ClientSession, prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        async with session.post(f"{url}/completions", json=body, raise_for_status=True) as response:
            events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        return int(events[-1]["usage"]["completion_tokens"])

    async with aiohttp.ClientSession() as session:
        return sum(await asyncio.gather(*(stream(session, prompt) for prompt in prompts)))


def main(shape: str, tokenizer: str, length: str, *flags: str) -> None:
    given = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    settings = EngineSettings.model_validate({"model": shape, "synthetic": True} | given)
    plan = plan_here(settings)
    engine = load_engine(settings, plan)
    bare = _rate(lambda prompts: _bare(engine, prompts, int(length)))
    engine.close()

    with TemporaryDirectory() as folder, collecting() as (collector, exports):
        write_full_tokenizer(tokenizer, plan.spec.vocabulary, Path(folder))
        arguments = [shape, "--synthetic", "--tokenizer", folder, "--replicas", "1", *flags]
        with serving(arguments, collector) as url:
            served = _rate(lambda prompts: asyncio.run(through_http(url, prompts, int(length))))
    traces = len({span.trace_id for span in spans_in(exports)})
    rates = {"bare_tokens_per_s": bare, "http_tokens_per_s": served, "ratio": served / bare}
    print(json.dumps({"device": plan.hardware.name, **rates, "traces": traces}))


if __name__ == "__main__":
    main(*sys.argv[1:])
