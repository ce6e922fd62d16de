"""How the cost of preparing a request grows with its size, and what large ones do to another's stream.

Usage: python -m benchmarks.large_requests SHAPE TOKENIZER [FLAG...]
"""

import asyncio
import json
import sys
import tracemalloc
from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import aiohttp

from benchmarks.served import serving, write_full_tokenizer
from cluster.api.anthropic.body import MessagesBody
from cluster.api.body import GenerationBody
from cluster.api.chat import ChatBody
from cluster.api.responses.body import ResponsesBody
from cluster.generation.prompts import Prompter
from cluster.generation.text_processor import TextProcessor
from cluster.validation import Json
from deployments.chat_client import ChatClient
from engine.core.request import Limits
from engine.models.config import read_spec

_TEXT = "Some output with <tags>, [brackets] and <|im_end|> in it. " * 60
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
_QUESTION = [{"role": "user", "content": "Tell a long story."}]


def agent_request(schema: type[GenerationBody], scale: int) -> bytes:
    """At a scale of 1, about 100 KB: 40 tools, and 20 turns that each call one."""
    schema_key = "input_schema" if schema is MessagesBody else "parameters"
    functions = [
        {"name": f"f{n}", "description": _TEXT[:600], schema_key: _PARAMETERS} for n in range(40 * scale)
    ]
    turns: list[Json] = [{"role": "user", "content": _TEXT}]
    for name in map(str, range(20 * scale)):
        if schema is ChatBody:
            turns.append({"role": "assistant", "tool_calls": [{"id": name, "function": {"name": "f0"}}]})
            turns.append({"role": "tool", "tool_call_id": name, "content": _TEXT})
        elif schema is ResponsesBody:
            turns.append({"type": "function_call", "call_id": name, "name": "f0"})
            turns.append({"type": "function_call_output", "call_id": name, "output": _TEXT})
        else:
            turns.append({"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": "f0"}]})
            turns.append(
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": _TEXT}]}
            )
    tools = [{"function": each} for each in functions] if schema is ChatBody else functions
    return json.dumps({"input" if schema is ResponsesBody else "messages": turns, "tools": tools}).encode()


def peak_bytes(work: Callable[[], object]) -> int:
    """Of Python's own allocations."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _preparation(prompter: Prompter, schema: type[GenerationBody], scale: int) -> Json:
    raw, times_s = agent_request(schema, scale), []
    for _ in range(5):
        began_s = perf_counter()
        schema.parse(raw).begin(prompter, "")
        times_s.append(perf_counter() - began_s)
    nbytes = peak_bytes(lambda: schema.parse(raw).begin(prompter, ""))
    return {"body_bytes": len(raw), "time_s": round(median(times_s), 4), "peak_bytes": nbytes}


def _costly_schema(number: int) -> Json:
    """It takes the compiler all the time that it may have."""
    schema = {"type": "object", "properties": {f"p{number}_{n}": {"type": "string"} for n in range(8000)}}
    return {
        "messages": _QUESTION,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


_NUISANCES: dict[str, Callable[[int], Json] | None] = {
    "alone": None,
    "15 MB prompts": lambda _: {"messages": [{"role": "user", "content": _TEXT * 4300}]},
    "costly schemas": _costly_schema,
}


async def _gaps(url: str, nuisance: Callable[[int], Json] | None) -> Json:
    """Between a stream's chunks, while another client sends such requests one after another."""
    client, statuses = ChatClient(url, None), []
    bodies = [json.dumps(nuisance(n) | {"max_tokens": 1}).encode() for n in range(8)] if nuisance else []

    async def pester() -> None:
        async with aiohttp.ClientSession() as session:
            for number in count() if bodies else ():
                async with session.post(f"{url}/chat/completions", data=bodies[number % 8]) as response:
                    statuses.append(response.status)

    pestering = asyncio.create_task(pester())
    outcome = await client.chat(_QUESTION, max_tokens=1500, ignore_eos=True, seed=0)
    pestering.cancel()
    await client.aclose()
    assert outcome.error is None, outcome.error
    gaps_s = [round(later - earlier, 4) for earlier, later in pairwise(outcome.chunk_times_s)]
    timing = {"median_gap_s": median(gaps_s), "longest_gap_s": max(gaps_s), "total_s": round(sum(gaps_s), 2)}
    return timing | {"others": len(statuses), "their_statuses": sorted(set(statuses))}


def main(shape: str, tokenizer: str, *flags: str) -> None:
    prompter, result = Prompter(TextProcessor(tokenizer), Limits(10**6, 10**6)), dict[str, Any]()
    for schema in (ChatBody, ResponsesBody, MessagesBody):
        result[schema.__name__] = [_preparation(prompter, schema, scale) for scale in (1, 10)]
    with TemporaryDirectory() as folder:
        write_full_tokenizer(tokenizer, read_spec(shape).vocabulary, Path(folder))
        with serving([shape, "--synthetic", "--tokenizer", folder, "--replicas", "1", *flags]) as url:
            result |= {name: asyncio.run(_gaps(url, nuisance)) for name, nuisance in _NUISANCES.items()}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
