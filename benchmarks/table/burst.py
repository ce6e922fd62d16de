"""Sends requests to a server all at once, and times their tokens as a client sees them."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass
from operator import lt
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter

import aiohttp
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from deployments.doctor.readings import read_metrics

_MIN_PASSES = 4
_PROMPTS = Random(0)

Arrivals = list[tuple[float, int]]
"""For each event of a stream: the seconds since the burst was sent, and its tokens."""


def write_tokenizer(vocabulary: int, folder: Path) -> None:
    """Every token has text, with exactly one letter, so a client can count the tokens in an event."""
    words = {"a": 0} | {f"a{index}": index for index in range(1, vocabulary)}
    tokenizer = Tokenizer(models.BPE(words, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@dataclass(frozen=True, slots=True)
class Burst:
    streams: list[Arrivals]
    prefill: Counter[str]
    """How the server's counters grew until every stream had its first token."""
    decode: Counter[str]
    """And from then until the first stream ended."""

    @property
    def median_first_s(self) -> float:
        return median(stream[0][0] for stream in self.streams)

    @property
    def last_first_s(self) -> float:
        return max(stream[0][0] for stream in self.streams)

    def while_all_decode(self) -> tuple[float, float]:
        """The tokens from the last first token until a stream ends, and the seconds that they took.

        One pass's events reach the streams a little apart. So each stream is timed between its own events,
        and the streams' rates are added.
        """
        rate, times_s, until_s = 0.0, [], min(stream[-1][0] for stream in self.streams)
        for stream in self.streams:
            first, last = _nearest(stream, self.last_first_s), _nearest(stream, until_s)
            assert last > first, "a stream ended before the last began, so they never all decoded at once"
            times_s.append(stream[last][0] - stream[first][0])
            rate += sum(tokens for _, tokens in stream[first + 1 : last + 1]) / times_s[-1]
        return rate * median(times_s), median(times_s)

    def until_the_last_ends(self) -> tuple[float, float]:
        later = [event for each in self.streams for event in each[_nearest(each, self.last_first_s) + 1 :]]
        return sum(tokens for _, tokens in later), max(later)[0] - self.last_first_s


def _nearest(stream: Arrivals, time_s: float) -> int:
    return min(range(len(stream)), key=lambda index: abs(stream[index][0] - time_s))


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, vocabulary: int) -> None:
        self._session, self._url, self._vocabulary = session, url, vocabulary

    async def burst(
        self, seeds: list[int], prompt_tokens: int, reply_tokens: int, patience_s: float
    ) -> Burst:
        """A request for each seed. It hangs up once all have decoded for `patience_s` and a few passes."""
        bodies = [self._body(seed, prompt_tokens, reply_tokens) for seed in seeds]
        streams: list[Arrivals] = [[] for _ in seeds]
        before, all_began, began_s = await self._idle_counters(), asyncio.Event(), perf_counter()

        async def read(body: bytes, arrivals: Arrivals) -> None:
            headers = {"Content-Type": "application/json"}
            async with self._session.post(f"{self._url}/completions", data=body, headers=headers) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        event = json.loads(line[6:])
                        assert "error" not in event, event
                        if tokens := event["choices"][0]["text"].count("a"):
                            arrivals.append((perf_counter() - began_s, tokens))
                        if all(streams):
                            all_began.set()
            assert sum(tokens for _, tokens in arrivals) == reply_tokens

        async with asyncio.TaskGroup() as group:
            readers = [group.create_task(read(*pair)) for pair in zip(bodies, streams, strict=True)]
            await all_began.wait()
            started, until_s = await self._counters(), perf_counter() + patience_s
            passes = [len(stream) + _MIN_PASSES for stream in streams]
            await asyncio.wait(readers, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
            while not any(each.done() for each in readers) and any(map(lt, map(len, streams), passes)):
                await asyncio.sleep(0.01)
            ended = await self._counters()
            if perf_counter() > until_s:
                for reader in readers:
                    reader.cancel()
        return Burst(streams, started - before, ended - started)

    def _body(self, seed: int, prompt_tokens: int, reply_tokens: int) -> bytes:
        prompt = [_PROMPTS.randrange(self._vocabulary) for _ in range(prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": reply_tokens, "seed": seed, "temperature": 0}
        return json.dumps(body | {"ignore_eos": True, "stream": True}).encode()

    async def _counters(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for (name, labels), value in (await asyncio.to_thread(read_metrics, self._url, None)).items():
            state = dict(labels).get("state")
            totals[f"{name}:{state}" if state else name] += value  # type: ignore[assignment]
        return totals

    async def _idle_counters(self) -> Counter[str]:
        while (counters := await self._counters())["num_requests_running"]:
            await asyncio.sleep(0.05)
        return counters
