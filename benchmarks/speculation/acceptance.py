"""Records, position by position, whether the top planes of real weights pick the exact model's token.

Usage: python -m benchmarks.speculation.acceptance MODEL OUTPUT.json BITS:TEMPERATURE...

It runs the engine's own speculation on the CPU in float32. Each reply becomes a string with a character for
each token after the first: "." if the draft had it, "2" if it was a greedy draft's second choice, else "x".
Between whole bits, the matrices that get the narrower width are chosen as a plan chooses them.
"""

import gc
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer

from benchmarks.speculation.prompts import PROMPTS
from engine.core.plan import Level
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.core.step import Chunk
from engine.device.cpu import CpuDevice
from engine.device.packed import Packed
from engine.device.quantised import Quantised
from engine.device.reference import Ops
from engine.engine import Engine
from engine.planning.placement import stream_planes, top_planes
from engine.runner.drafter import Drafter
from engine.runner.guess import Draft
from engine.runner.runner import Runner
from engine.runner.speculator import Speculator
from engine.startup import plan_here
from engine.weights.checkpoint import Checkpoint

DEPTH, REPLY_TOKENS = 20, 200


class UnpackOnce(Ops):
    """Keeps what it unpacks, which changes no result and makes a CPU several times faster."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Tensor] = {}

    def linear_packed(
        self,
        x: Tensor,
        weight: Packed | Quantised,
        bias: Tensor | None,
        out: Tensor,
        scratch: Tensor,
        cut_rows: int,
    ) -> None:
        assert isinstance(weight, Packed)
        key = weight.planes[0].data_ptr(), len(weight.planes)
        if key not in self._known:
            self._known[key] = x.new_empty(weight.shape)
            self.unpack(weight, self._known[key])
        self.linear(x, self._known[key], bias, out)


class Recorder(Speculator):
    def __init__(self, plan: Level, drafter: Drafter) -> None:
        super().__init__(plan, drafter)
        self.marks: dict[str, str] = defaultdict(str)
        self._seconds: dict[tuple[str, int], int] = {}
        run = drafter.model.run

        def run_and_note(chunks: Sequence[Chunk]) -> Tensor:
            logits = run(chunks)
            for chunk, second in zip(chunks, logits.topk(2).indices[:, 1].tolist(), strict=True):
                if chunk.request.sampling.temperature == 0:
                    self._seconds[chunk.request.id, chunk.end] = second
            return logits

        drafter.model.run = run_and_note  # type: ignore[method-assign, assignment]

    def _advance(self, guess: Draft, ids: list[int]) -> None:
        name = guess.chunk.request.id
        for position, (guessed, token) in enumerate(zip(guess.tokens, ids, strict=False), guess.chunk.end):
            self.marks[name] += (
                "." if guessed == token else "2" if self._seconds.get((name, position)) == token else "x"
            )
        super()._advance(guess, ids)


def record(model: str, bits: float, temperature: float) -> dict[str, Any]:
    settings = EngineSettings(
        model=model, device="cpu", dtype="float32", kv_tokens=4608, speculation="planes", draft_tokens=DEPTH
    )
    plan = plan_here(settings)
    level = plan.base_level
    assert (
        level.speculation
        and level.draft
        and level.speculation.max_verified_rows >= len(PROMPTS) * (DEPTH + 1)
    )
    low_bytes = int(sum(tile.weights * (tile.bits - bits) / 8 for tile in level.tiles))
    tiles = top_planes(stream_planes(level.tiles, {tile.matrix for tile in level.tiles}, low_bytes))
    assert tiles is not None
    # A plan that overlaps drafts one token more than it verifies, so every position gets a mark.
    speculation = replace(
        level.speculation, draft=replace(level.draft, tiles=tiles), drafts_while_verifying=True
    )
    plan, device = plan.replace_in_levels(speculation=speculation), CpuDevice()
    device.ops = UnpackOnce()
    runner = Runner(plan, device, Checkpoint(model, plan.spec), partial(tqdm, disable=True))
    assert runner.level.drafter is not None
    recorder = runner.level.speculator = Recorder(plan.base_level, runner.level.drafter)
    engine, tokenizer = Engine(plan, runner), AutoTokenizer.from_pretrained(model)
    params = SamplingParams(temperature=temperature, max_tokens=REPLY_TOKENS)
    for index, text in enumerate(PROMPTS):
        chat: Any = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        )
        engine.add(Request(str(index), chat["input_ids"], params, index, frozenset([tokenizer.eos_token_id])))

    gains = []
    while engine.has_work:
        report = engine.step()
        gains += [len(each.tokens) for each in report.updates if each.request_id not in report.prefills]
    marks = "".join(recorder.marks.values())
    return {
        "model": model,
        "bits": bits,
        "temperature": temperature,
        "depth": DEPTH,
        "tokens": sum(gains),
        "tokens_per_pass": round(sum(gains) / len(gains), 2),
        "agreement": round(marks.count(".") / len(marks), 4),
        "replies": [recorder.marks[str(index)] for index in range(len(PROMPTS))],
    }


def main(model: str, output: str, *cases: str) -> None:
    rows = []
    for case in cases:
        bits, temperature = case.split(":")
        with torch.inference_mode():
            rows.append(record(model, float(bits), float(temperature)))
        gc.collect()  # the recorder and the drafter refer to each other
        print({key: value for key, value in rows[-1].items() if key != "replies"}, flush=True)
        Path(output).write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
