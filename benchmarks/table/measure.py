"""Starts one case's server, gives it each load, and returns what was seen."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import aiohttp
import psutil
import torch

from benchmarks.served import serving
from benchmarks.speculation.replay import recorded
from benchmarks.table.burst import Burst, Client, write_tokenizer
from benchmarks.table.cases import LONG_PROMPT_TOKENS, PROMPT_TOKENS, REPLY_TOKENS, Case
from deployments.bench.peaks import MemoryPeaks
from engine.core.planes import MAX_DRAFT_BITS
from engine.device import probe
from engine.device.discovery import describe, find_device, open_device
from engine.models.config import read_spec

_PATIENCE_S, _REPLAYED_PATIENCE_S = 2, 600
# A load is repeated for this long or so many times. If it is, the first round only warms up.
_ENOUGH_S, _MAX_ROUNDS = 4, 4
_LONG_PROMPTS = 5
_COUNTERS = (
    "passes",
    "streamed_bytes",
    "link_busy",
    "stall",
    "generation",
    "draft",
    "spec",
    "engine",
    "expert",
)


def measure(case: Case) -> dict[str, Any]:
    where, vocabulary = find_device("auto"), read_spec(case.shape).vocabulary
    hardware = describe(where, 1)
    link = partial(probe.link_bytes_per_s, open_device(where, hardware))
    link()  # so that this process's own VRAM is not counted
    paths = [Path(__file__).with_name("injected"), Path.cwd(), *filter(None, [os.getenv("PYTHONPATH")])]
    variables = {"STAND_IN": case.stand_in or "", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    with (
        TemporaryDirectory() as folder,
        MemoryPeaks(where, partial(psutil.Process().children, recursive=True)) as peaks,
    ):
        write_tokenizer(vocabulary, Path(folder))
        arguments = [case.shape, "--synthetic", "--tokenizer", folder, "--replicas", "1", *case.flags]
        began_s = perf_counter()
        with serving(arguments, variables=variables) as url:
            ready_s = perf_counter() - began_s
            # Before any load, since a pool that shrinks afterwards would share the link with the probe.
            link_bytes_per_s = link()
            loads = asyncio.run(_give_loads(case, url, vocabulary))
    return {
        "card": hardware.name,
        "torch": torch.__version__,
        "ready_s": ready_s,
        "peak_vram_bytes": peaks.vram_bytes,
        "peak_host_bytes": peaks.host_bytes,
        "link_bytes_per_s": link_bytes_per_s,
        **loads,
    }


async def _give_loads(case: Case, url: str, vocabulary: int) -> dict[str, Any]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=300)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session:
        client = Client(session, url, vocabulary)
        await client.burst([0], 16, 2, _PATIENCE_S)
        rows = {}
        for streams in case.streams:
            rounds = await (_replayed_rounds if case.is_replayed else _rounds)(client, streams)
            rows[str(streams)] = _first_tokens(rounds) | _decoding(rounds)
            if streams == 1:  # while the pool is still small
                long = [await client.burst([0], LONG_PROMPT_TOKENS, 1, 1) for _ in range(_LONG_PROMPTS)]
    return {"streams": rows, "long": _first_tokens(long[1:])}


async def _rounds(client: Client, streams: int) -> list[Burst]:
    rounds: list[Burst] = []
    until_s = perf_counter() + _ENOUGH_S
    while len(rounds) < _MAX_ROUNDS and perf_counter() < until_s:
        rounds.append(await client.burst([0] * streams, PROMPT_TOKENS, REPLY_TOKENS, _PATIENCE_S))
    return rounds[1:] or rounds


async def _replayed_rounds(client: Client, streams: int) -> list[Burst]:
    """As many as play the whole record. A request's seed says where in it to start."""
    reply_tokens = 2 * REPLY_TOKENS if streams == 1 else REPLY_TOKENS
    seeds, marks = count(0, reply_tokens), len(recorded(MAX_DRAFT_BITS)[1])
    return [
        await client.burst(
            [next(seeds) for _ in range(streams)], PROMPT_TOKENS, reply_tokens, _REPLAYED_PATIENCE_S
        )
        for _ in range(-(-marks // (streams * reply_tokens)))
    ]


def _first_tokens(rounds: list[Burst]) -> dict[str, Any]:
    return {
        "rounds": len(rounds),
        "median_first_s": median(each.median_first_s for each in rounds),
        "last_first_s": median(each.last_first_s for each in rounds),
        "prefill_counters": _mean_counters([each.prefill for each in rounds]),
    }


def _decoding(rounds: list[Burst]) -> dict[str, Any]:
    def rate(spans: Iterable[tuple[float, float]]) -> float:
        tokens, seconds = map(sum, zip(*spans, strict=True))
        return float(tokens / seconds)

    return {
        "tokens_per_s": rate(each.while_all_decode() for each in rounds),
        "tokens_per_s_until_the_last_ends": rate(each.until_the_last_ends() for each in rounds),
        "decode_counters": _mean_counters([each.decode for each in rounds]),
    }


def _mean_counters(rounds: list[Counter[str]]) -> dict[str, float]:
    total = sum(rounds, Counter[str]())
    return {name: total[name] / len(rounds) for name in total if name.startswith(_COUNTERS)}
