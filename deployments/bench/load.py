"""Loads an OpenAI server with traffic, and sums up what its clients saw."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from random import Random
from time import perf_counter
from typing import Any

import numpy

from deployments.bench.traffic import Conversation, Traffic
from deployments.chat_client import ChatClient, Outcome

# After a space, each is one token in the common vocabularies.
_WORDS = (  # noqa: SIM905
    "water wheel stone river mill grain flour gate field road house light night morning winter summer "
    "north south paper table window garden market bridge tree wind rain fire iron glass horse ship"
).split()


@dataclass(frozen=True, slots=True)
class Run:
    traffic: Traffic
    requests: int
    streams: int | None
    """Conversations under way at once. None if they arrive at `rate`, whatever the server does."""
    rate: float | None
    temperature: float
    top_p: float


async def load_server(url: str, model: str | None, key: str | None, runs: Sequence[Run]) -> dict[str, Any]:
    async with aclosing(ChatClient(url, key)) as client:
        await client.connect(model)
        return {
            "model": client.model,
            "fixed_lengths": "ignore_eos" in client.extensions,
            "workloads": [await _measure(client, run) for run in runs],
        }


async def _measure(client: ChatClient, run: Run) -> dict[str, Any]:
    # Lengths and arrivals repeat from run to run. The words do not, or the last run's cache would help.
    shapes, words, outcomes = Random(0), Random(), []
    prefixes: dict[int, str] = {}

    def text(tokens: int) -> str:
        return " ".join(words.choices(_WORDS, k=tokens))

    async def converse(conversation: Conversation) -> None:
        messages = []
        if conversation.prefix_tokens:
            prefix = prefixes.setdefault(conversation.prefix, text(conversation.prefix_tokens))
            messages.append({"role": "system", "content": prefix})
        for turn in conversation.turns:
            messages.append({"role": "user", "content": text(turn.new_tokens)})
            sampling = {"temperature": run.temperature, "top_p": run.top_p}
            outcome = await client.chat(messages, max_tokens=turn.output_tokens, **sampling)
            outcomes.append(outcome)
            if outcome.error:
                return
            messages.append({"role": "assistant", "content": outcome.text})

    async def work_through(conversations: Iterator[Conversation]) -> None:
        for conversation in conversations:
            await converse(conversation)

    conversations, began_s = _limited(run.traffic.conversations(shapes), run.requests), perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(run.streams or 0):
            tasks.create_task(work_through(conversations))
        if run.rate:
            due_s = began_s
            for conversation in conversations:
                await asyncio.sleep(due_s - perf_counter())
                tasks.create_task(converse(conversation))
                due_s += shapes.expovariate(run.rate / len(conversation.turns))
    return asdict(run) | _summary(outcomes, perf_counter() - began_s)


def _limited(conversations: Iterator[Conversation], requests: int) -> Iterator[Conversation]:
    while requests > 0:
        conversation = next(conversations)
        yield replace(conversation, turns=conversation.turns[:requests])
        requests -= len(conversation.turns)


def _summary(outcomes: list[Outcome], took_s: float) -> dict[str, Any]:
    served = [each for each in outcomes if not each.error]
    errors = [each.error for each in outcomes if each.error and not each.rejected]
    prompt_tokens = sum(each.usage.get("prompt_tokens", 0) for each in served)
    output_tokens = sum(each.usage.get("completion_tokens", len(each.chunk_times_s)) for each in served)
    cached = sum((each.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for each in served)
    return {
        "served": len(served),
        "rejected": sum(each.rejected for each in outcomes),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "duration_s": took_s,
        "requests_per_s": len(served) / took_s,
        "prompt_tokens_per_s": prompt_tokens / took_s,
        "output_tokens_per_s": output_tokens / took_s,
        "cached_share": cached / max(prompt_tokens, 1),
        "first_token_s": percentiles([each.chunk_times_s[0] for each in served if each.chunk_times_s]),
        "inter_token_s": percentiles([gap_s for each in served for gap_s in _token_gaps_s(each)]),
        "inter_chunk_s": percentiles([b - a for each in served for a, b in pairwise(each.chunk_times_s)]),
    }


def _token_gaps_s(outcome: Outcome) -> list[float]:
    """A server may put several tokens in a chunk without saying so. They are taken to share its gap."""
    gaps_s = [later - earlier for earlier, later in pairwise(outcome.chunk_times_s)]
    later_tokens = max(outcome.usage.get("completion_tokens", 0) - 1, len(gaps_s))
    return [gap_s * len(gaps_s) / later_tokens for gap_s in gaps_s]


def percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{n}": float(numpy.percentile(values, n)) for n in (50, 95, 99)} if values else {}
