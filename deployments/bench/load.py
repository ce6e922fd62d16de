"""Load-tests an OpenAI-compatible server, and summarises what its clients saw."""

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
from deployments.chat_client import ChatClient, ChatResult

# With its leading space, each of these words is one token in the common vocabularies.
_WORDS = (  # noqa: SIM905
    "water wheel stone river mill grain flour gate field road house light night morning winter summer "
    "north south paper table window garden market bridge tree wind rain fire iron glass horse ship"
).split()


@dataclass(frozen=True, slots=True)
class LoadTest:
    """One row of `bench --url`. Its fields appear in the JSON. Set `streams` or `rate`."""

    traffic: Traffic
    requests: int
    """How many requests to send in all."""
    streams: int | None
    """For a closed loop: how many conversations are under way at once."""
    rate: float | None
    """For an open loop: the requests per second, however slow the server is."""
    temperature: float
    top_p: float


async def run_load_tests(
    url: str, model: str | None, api_key: str | None, tests: Sequence[LoadTest]
) -> dict[str, Any]:
    """Runs the tests one after another, and returns the JSON of `bench --url`."""
    async with aclosing(ChatClient(url, api_key)) as client:
        client.model = model or await client.fetch_first_model()
        await client.negotiate_extra_body()
        return {
            "model": client.model,
            "fixed_lengths": "ignore_eos" in client.extra_body,
            "workloads": [await _LoadGenerator(client, test).run() for test in tests],
        }


class _LoadGenerator:
    """Sends the requests of one test."""

    def __init__(self, client: ChatClient, test: LoadTest) -> None:
        self._client = client
        self._test = test
        # Lengths and arrival times are the same in every run. The words are not, or a
        # run would hit the prefixes that the one before it left in the server's cache.
        self._seeded_random = Random(0)
        self._word_random = Random()
        self._prefix_texts: dict[int, str] = {}
        self._results: list[ChatResult] = []

    async def run(self) -> dict[str, Any]:
        """Returns the test's settings and its measurements."""
        conversations = self._generate_conversations()
        start_s = perf_counter()
        if self._test.rate:
            await self._run_open_loop(conversations, self._test.rate)
        else:
            assert self._test.streams is not None
            await self._run_closed_loop(conversations, self._test.streams)
        duration_s = perf_counter() - start_s
        return asdict(self._test) | _summarise(self._results, duration_s)

    def _generate_conversations(self) -> Iterator[Conversation]:
        """Yields conversations until their turns add up to the test's number of requests."""
        conversations = self._test.traffic.conversations(self._seeded_random)
        num_remaining = self._test.requests
        while num_remaining > 0:
            conversation = next(conversations)
            turns = conversation.turns[:num_remaining]
            num_remaining -= len(turns)
            yield replace(conversation, turns=turns)

    async def _run_closed_loop(self, conversations: Iterator[Conversation], num_streams: int) -> None:
        async def run_stream() -> None:
            for conversation in conversations:
                await self._run_conversation(conversation)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(num_streams):
                tasks.create_task(run_stream())

    async def _run_open_loop(self, conversations: Iterator[Conversation], requests_per_s: float) -> None:
        """Starts the conversations as a Poisson process."""
        arrival_s = perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for conversation in conversations:
                await asyncio.sleep(arrival_s - perf_counter())
                tasks.create_task(self._run_conversation(conversation))
                conversations_per_s = requests_per_s / len(conversation.turns)
                arrival_s += self._seeded_random.expovariate(conversations_per_s)

    async def _run_conversation(self, conversation: Conversation) -> None:
        """Sends the turns in order, and stops at the first that fails."""
        messages = []
        if conversation.prefix_tokens:
            if conversation.prefix not in self._prefix_texts:
                self._prefix_texts[conversation.prefix] = self._random_text(conversation.prefix_tokens)
            messages.append({"role": "system", "content": self._prefix_texts[conversation.prefix]})

        for turn in conversation.turns:
            messages.append({"role": "user", "content": self._random_text(turn.new_tokens)})
            result = await self._client.chat(
                messages,
                max_tokens=turn.output_tokens,
                temperature=self._test.temperature,
                top_p=self._test.top_p,
            )
            self._results.append(result)
            if result.error:
                return
            messages.append({"role": "assistant", "content": result.text})

    def _random_text(self, num_tokens: int) -> str:
        return " ".join(self._word_random.choices(_WORDS, k=num_tokens))


def _summarise(results: list[ChatResult], duration_s: float) -> dict[str, Any]:
    served = [result for result in results if not result.error]
    rejected = [result for result in results if result.is_rejected]
    failed = [result for result in results if result.error and not result.is_rejected]

    num_prompt_tokens = sum(result.num_prompt_tokens for result in served)
    num_cached_tokens = sum(result.num_cached_tokens for result in served)
    num_output_tokens = sum(result.num_output_tokens for result in served)

    first_token_times_s = []
    chunk_gaps_s = []
    token_gaps_s = []
    for result in served:
        if result.chunk_times_s:
            first_token_times_s.append(result.chunk_times_s[0])
        chunk_gaps_s += _chunk_gaps_s(result)
        token_gaps_s += _token_gaps_s(result)

    return {
        "served": len(served),
        "rejected": len(rejected),
        "failed": len(failed),
        "first_error": failed[0].error if failed else None,
        "duration_s": duration_s,
        "requests_per_s": len(served) / duration_s,
        "prompt_tokens_per_s": num_prompt_tokens / duration_s,
        "output_tokens_per_s": num_output_tokens / duration_s,
        "cached_share": num_cached_tokens / max(num_prompt_tokens, 1),
        "first_token_s": percentiles(first_token_times_s),
        "inter_token_s": percentiles(token_gaps_s),
        "inter_chunk_s": percentiles(chunk_gaps_s),
    }


def _chunk_gaps_s(result: ChatResult) -> list[float]:
    return [later_s - earlier_s for earlier_s, later_s in pairwise(result.chunk_times_s)]


def _token_gaps_s(result: ChatResult) -> list[float]:
    """Returns the gaps between chunks, divided by the mean number of tokens in a chunk.

    A server may put several tokens in a chunk, and does not say how many.
    """
    gaps_s = _chunk_gaps_s(result)
    if not gaps_s:
        return []
    num_tokens_after_first = result.num_output_tokens - 1
    tokens_per_chunk = max(num_tokens_after_first / len(gaps_s), 1)
    return [gap_s / tokens_per_chunk for gap_s in gaps_s]


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """Returns the p50, p95 and p99 of the values, or nothing if there are none."""
    if not values:
        return {}
    return {f"p{rank}": float(numpy.percentile(values, rank)) for rank in (50, 95, 99)}
