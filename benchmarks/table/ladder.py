"""The rungs below residency, which no flag gives: one stream with every layer streamed, in four ways.

They share one engine and its kernels. Only the copy of a tile differs.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fcntl import F_SETFL, fcntl
from itertools import accumulate
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any, cast
from unittest.mock import patch

from torch import Tensor

from benchmarks.served import synthetic_settings
from benchmarks.table.cases import PROMPT_TOKENS, Case
from engine.core.request import Request, SamplingParams
from engine.core.sizes import PAGE_BYTES, round_up
from engine.device import probe
from engine.device.base import Device, Event, host_bytes
from engine.engine import Engine
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here

Fetch = Callable[[Tensor], Tensor]
"""From a tile's pinned bytes, gives the same bytes from somewhere slower."""


def measure_ladder(case: Case) -> dict[str, Any]:
    settings = synthetic_settings(case.shape, (*case.flags, "--resident-layers", "0", "--kv-tokens", "1024"))
    engine = load_engine(settings, plan_here(settings))
    weights = cast(Runner, engine.runner).level.exact.weights
    tiles = [weights.host.bytes_of(t.name, t.streamed_bytes) for t in engine.plan.tiles if t.streamed]
    engine.add(Request("one", [0] * PROMPT_TOKENS, SamplingParams(max_tokens=64, temperature=0), seed=0))
    _pass_s(engine, 3)

    passes_s = {"overlapped": _pass_s(engine, 3)}
    with _in_turn(weights.device, lambda tile: tile):
        passes_s["pinned"] = _pass_s(engine, 3)
    pageable = {tile.data_ptr(): tile.clone() for tile in tiles}
    with _in_turn(weights.device, lambda tile: pageable[tile.data_ptr()]):
        passes_s["pageable"] = _pass_s(engine, 2)
    pageable.clear()
    with _filed(tiles) as read, _in_turn(weights.device, read):
        passes_s["disk"] = _pass_s(engine, 1)
    result = {"streamed_bytes": engine.plan.streamed_bytes, "passes_s": passes_s}
    result["link_bytes_per_s"] = probe.link_bytes_per_s(weights.device)
    del weights, tiles
    engine.close()
    return result


def _pass_s(engine: Engine, passes: int) -> float:
    began_s = perf_counter()
    for _ in range(passes):
        engine.step()
    return (perf_counter() - began_s) / passes


@contextmanager
def _in_turn(device: Device, fetch: Fetch) -> Iterator[None]:
    """Compute stops for each tile to be fetched and copied."""
    copy = device.copy

    def wait_and_copy(source: Tensor, target: Tensor, after: Event) -> tuple[Event, Event]:
        after.synchronize()
        began, done = copy(fetch(source), target, after)
        done.synchronize()
        return began, done

    with patch.object(device, "copy", wait_and_copy):
        yield


@contextmanager
def _filed(tiles: list[Tensor]) -> Iterator[Fetch]:
    """A read for each tile, into pageable memory. Direct I/O stands for RAM too small to cache the file."""
    sizes = [round_up(tile.nbytes, PAGE_BYTES) for tile in tiles]
    places = dict(zip((tile.data_ptr() for tile in tiles), accumulate(sizes, initial=0), strict=False))
    buffer = host_bytes(max(sizes)).zero_()
    with TemporaryFile(buffering=0) as direct:
        fcntl(direct, F_SETFL, os.O_DIRECT)
        for tile, size in zip(tiles, sizes, strict=True):
            buffer[: tile.nbytes] = tile
            assert direct.write(buffer.numpy().data[:size]) == size
        os.fsync(direct.fileno())

        def read(tile: Tensor) -> Tensor:
            view = buffer.numpy().data[: round_up(tile.nbytes, PAGE_BYTES)]
            assert os.preadv(direct.fileno(), [view], places[tile.data_ptr()]) == len(view)
            return buffer[: tile.nbytes]

        yield read
