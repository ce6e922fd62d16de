"""Measures the cost of preparing large requests, and how much they delay another client's stream.

Usage: python -m benchmarks.large_requests SHAPE TOKENIZER [FLAG...]
"""

import asyncio
import json
import sys
import tracemalloc
from collections.abc import Callable
from itertools import cycle, pairwise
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


def agent_request(body_class: type[GenerationBody], scale: int) -> bytes:
    """Returns a body like an agent's. At a scale of 1, it has 40 tools and 20 calls in about 100 KB."""
    tools = [_tool_definition(body_class, name=f"f{index}") for index in range(40 * scale)]
    history: list[Json] = [{"role": "user", "content": _TEXT}]
    for index in range(20 * scale):
        history += _tool_call_and_result(body_class, call_id=str(index))
    history_field = "input" if body_class is ResponsesBody else "messages"
    return json.dumps({history_field: history, "tools": tools}).encode()


def _tool_definition(body_class: type[GenerationBody], name: str) -> Json:
    description = _TEXT[:600]
    if body_class is ChatBody:
        return {"function": {"name": name, "description": description, "parameters": _PARAMETERS}}
    if body_class is ResponsesBody:
        return {"name": name, "description": description, "parameters": _PARAMETERS}
    return {"name": name, "description": description, "input_schema": _PARAMETERS}


def _tool_call_and_result(body_class: type[GenerationBody], call_id: str) -> list[Json]:
    if body_class is ChatBody:
        return [
            {"role": "assistant", "tool_calls": [{"id": call_id, "function": {"name": "f0"}}]},
            {"role": "tool", "tool_call_id": call_id, "content": _TEXT},
        ]
    if body_class is ResponsesBody:
        return [
            {"type": "function_call", "call_id": call_id, "name": "f0"},
            {"type": "function_call_output", "call_id": call_id, "output": _TEXT},
        ]
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "f0"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": _TEXT}]},
    ]


def peak_bytes(work: Callable[[], object]) -> int:
    """Returns the peak of Python's own allocations while `work` runs."""
    tracemalloc.start()
    try:
        work()
        _, nbytes = tracemalloc.get_traced_memory()
        return nbytes
    finally:
        tracemalloc.stop()


def _measure_preparation(prompter: Prompter, body_class: type[GenerationBody], scale: int) -> Json:
    """Measures parsing, rendering and tokenizing one request."""
    body = agent_request(body_class, scale)

    def prepare() -> None:
        body_class.parse(body).prepare(prompter, "")

    times_s = []
    for _ in range(5):
        start_s = perf_counter()
        prepare()
        times_s.append(perf_counter() - start_s)
    return {"body_bytes": len(body), "time_s": round(median(times_s), 4), "peak_bytes": peak_bytes(prepare)}


def _huge_prompt_body() -> bytes:
    body = {"messages": [{"role": "user", "content": _TEXT * 4300}], "max_tokens": 1}
    return json.dumps(body).encode()


def _costly_schema_body(number: int) -> bytes:
    """Returns a request whose schema takes all the time that the grammar compiler may spend."""
    properties = {f"p{number}_{index}": {"type": "string"} for index in range(8000)}
    schema = {"type": "object", "properties": properties}
    body = {
        "messages": _QUESTION,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "max_tokens": 1,
    }
    return json.dumps(body).encode()


async def _measure_stream(url: str, background_bodies: list[bytes]) -> Json:
    """Measures the gaps between a stream's chunks, while another client sends these bodies in a loop."""
    background_statuses = []

    async def send_background_requests() -> None:
        async with aiohttp.ClientSession() as session:
            for body in cycle(background_bodies):
                async with session.post(f"{url}/chat/completions", data=body) as response:
                    background_statuses.append(response.status)

    client = ChatClient(url, api_key=None)
    background_task = asyncio.create_task(send_background_requests())
    result = await client.chat(_QUESTION, max_tokens=1500, ignore_eos=True, seed=0)
    background_task.cancel()
    await client.aclose()
    assert result.error is None, result.error

    gaps_s = [round(later_s - earlier_s, 4) for earlier_s, later_s in pairwise(result.chunk_times_s)]
    return {
        "median_gap_s": median(gaps_s),
        "longest_gap_s": max(gaps_s),
        "total_s": round(sum(gaps_s), 2),
        "others": len(background_statuses),
        "their_statuses": sorted(set(background_statuses)),
    }


def main(shape: str, tokenizer: str, *flags: str) -> None:
    result: dict[str, Any] = {}
    prompter = Prompter(TextProcessor(tokenizer), Limits(max_model_len=10**6, vocabulary=10**6))
    for body_class in (ChatBody, ResponsesBody, MessagesBody):
        result[body_class.__name__] = [_measure_preparation(prompter, body_class, scale) for scale in (1, 10)]

    background_loads = {
        "alone": [],
        "15 MB prompts": [_huge_prompt_body()],
        "costly schemas": [_costly_schema_body(number) for number in range(8)],
    }
    with TemporaryDirectory() as folder:
        write_full_tokenizer(tokenizer, read_spec(shape).vocabulary, Path(folder))
        with serving([shape, "--synthetic", "--tokenizer", folder, "--replicas", "1", *flags]) as url:
            for label, bodies in background_loads.items():
                result[label] = asyncio.run(_measure_stream(url, bodies))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
