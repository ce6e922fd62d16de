"""An HTTP client that sends bursts of requests and records when their tokens arrive."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from random import Random
from time import perf_counter

import aiohttp
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.table.burst import Arrival, Burst
from deployments.doctor.readings import read_metrics

_MIN_DECODE_EVENTS = 4
_TOKEN_LETTER = "a"


def write_countable_tokenizer(vocab_size: int, folder: Path) -> None:
    """Writes a tokenizer in which the text of every token has exactly one letter.

    The client counts the letters in an event to learn how many tokens the event holds.
    """
    vocab = {_TOKEN_LETTER: 0}
    for token_id in range(1, vocab_size):
        vocab[f"{_TOKEN_LETTER}{token_id}"] = token_id

    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


class LoadClient:
    """Sends random prompts to a server that uses the countable tokenizer."""

    def __init__(self, session: aiohttp.ClientSession, url: str, vocab_size: int) -> None:
        self._session = session
        self._url = url
        self._vocab_size = vocab_size
        self._random = Random(0)

    async def send_burst(
        self,
        seeds: list[int],
        *,
        prompt_tokens: int,
        output_tokens: int,
        max_decode_s: float,
    ) -> Burst:
        """Sends one request for each seed, all at once, and returns their timing.

        A slow server need not finish. The client disconnects once all streams have been
        decoding for `max_decode_s`, and each has received a few more events.
        """
        bodies = [self._build_body(seed, prompt_tokens, output_tokens) for seed in seeds]
        streams: list[list[Arrival]] = [[] for _ in seeds]
        all_streams_started = asyncio.Event()
        counters_at_start = await self._read_counters_when_idle()
        start_s = perf_counter()

        async def read_stream(body: bytes, stream: list[Arrival]) -> None:
            url = f"{self._url}/completions"
            headers = {"Content-Type": "application/json"}
            async with self._session.post(url, data=body, headers=headers) as response:
                async for line in response.content:
                    num_tokens = _count_tokens(line)
                    if num_tokens == 0:
                        continue
                    stream.append(Arrival(perf_counter() - start_s, num_tokens))
                    if all(streams):
                        all_streams_started.set()
            assert sum(arrival.num_tokens for arrival in stream) == output_tokens

        async with asyncio.TaskGroup() as group:
            readers = []
            for body, stream in zip(bodies, streams, strict=True):
                readers.append(group.create_task(read_stream(body, stream)))

            await all_streams_started.wait()
            counters_after_prefill = await self._read_counters()

            deadline_s = perf_counter() + max_decode_s
            await _wait_for_decode(readers, streams, max_decode_s)
            counters_after_decode = await self._read_counters()

            if perf_counter() > deadline_s:
                for reader in readers:
                    reader.cancel()

        return Burst(
            streams=streams,
            prefill_counters=counters_after_prefill - counters_at_start,
            decode_counters=counters_after_decode - counters_after_prefill,
        )

    def _build_body(self, seed: int, prompt_tokens: int, output_tokens: int) -> bytes:
        body = {
            "prompt": [self._random.randrange(self._vocab_size) for _ in range(prompt_tokens)],
            "max_tokens": output_tokens,
            "seed": seed,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        return json.dumps(body).encode()

    async def _read_counters(self) -> Counter[str]:
        """Returns the server's metrics, summed over every label except `state`."""
        metrics = await asyncio.to_thread(read_metrics, self._url, None)
        totals: Counter[str] = Counter()
        for (name, labels), value in metrics.items():
            state = dict(labels).get("state")
            key = f"{name}:{state}" if state else name
            totals[key] += value  # type: ignore[assignment]
        return totals

    async def _read_counters_when_idle(self) -> Counter[str]:
        while True:
            counters = await self._read_counters()
            if counters["num_requests_running"] == 0:
                return counters
            await asyncio.sleep(0.05)


def _count_tokens(line: bytes) -> int:
    """Returns the number of tokens in one line of a server-sent event stream."""
    if not line.startswith(b"data: {"):
        return 0
    event = json.loads(line.removeprefix(b"data: "))
    assert "error" not in event, event
    text: str = event["choices"][0]["text"]
    return text.count(_TOKEN_LETTER)


async def _wait_for_decode(
    readers: list[asyncio.Task[None]],
    streams: list[list[Arrival]],
    max_decode_s: float,
) -> None:
    """Waits until a stream ends, or the time is up and every stream has enough events."""
    required_lengths = [len(stream) + _MIN_DECODE_EVENTS for stream in streams]
    await asyncio.wait(readers, timeout=max_decode_s, return_when=asyncio.FIRST_COMPLETED)

    for stream, required_length in zip(streams, required_lengths, strict=True):
        while len(stream) < required_length:
            if any(reader.done() for reader in readers):
                return
            await asyncio.sleep(0.01)
