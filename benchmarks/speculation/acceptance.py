"""Records, position by position, whether the top planes of real weights pick the exact model's token.

Usage: python -m benchmarks.speculation.acceptance MODEL OUTPUT.json BITS:TEMPERATURE...

It runs the engine's own speculation on the CPU in float32. Each response becomes a string with a mark
for each token after the first:

- "." if the draft had the token;
- "2" if it was a greedy draft's second choice;
- "x" otherwise.

BITS may be fractional. The matrices that then get the narrower width are chosen as a plan chooses them.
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
from engine.core.plan import Plan
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.core.step import Chunk
from engine.device.cpu import CpuDevice
from engine.device.encoded import EncodedWeight
from engine.device.packed import Packed
from engine.device.reference import Ops
from engine.engine import Engine
from engine.planning.placement import draft_tiles, stream_planes
from engine.runner.runner import Runner
from engine.speculation.draft import Draft
from engine.speculation.proposer import Proposer
from engine.speculation.speculator import Speculator
from engine.startup import plan_here
from engine.weights.checkpoint import Checkpoint

DRAFT_TOKENS = 20
OUTPUT_TOKENS = 200


class UnpackOnce(Ops):
    """Keeps what it unpacks, which changes no result and makes a CPU several times faster."""

    def __init__(self) -> None:
        self._unpacked: dict[tuple[int, int], Tensor] = {}

    def linear_encoded(
        self,
        x: Tensor,
        weight: EncodedWeight,
        bias: Tensor | None,
        out: Tensor,
        scratch: Tensor,
        matmul_rows: int,
    ) -> None:
        assert isinstance(weight, Packed)
        key = weight.planes[0].data_ptr(), len(weight.planes)
        if key not in self._unpacked:
            self._unpacked[key] = x.new_empty(weight.shape)
            self.unpack(weight, self._unpacked[key])
        self.linear(x, self._unpacked[key], bias, out)


class RecordingSpeculator(Speculator):
    def __init__(self, proposer: Proposer) -> None:
        super().__init__(proposer)
        self.marks: dict[str, str] = defaultdict(str)
        # The draft's second choice, by request id and position.
        self._second_choices: dict[tuple[str, int], int] = {}
        assert proposer.model is not None
        self._run_draft_model = proposer.model.run
        proposer.model.run = self._run_and_record  # type: ignore[method-assign, assignment]

    def _run_and_record(self, chunks: Sequence[Chunk], *args: Any) -> Tensor:
        logits = self._run_draft_model(chunks, *args)
        second_choices = logits.topk(2).indices[:, 1].tolist()
        for chunk, second_choice in zip(chunks, second_choices, strict=True):
            if chunk.request.sampling.temperature == 0:
                self._second_choices[chunk.request.id, chunk.end] = second_choice
        return logits

    def _advance(self, draft: Draft, new_ids: list[int]) -> None:
        request_id = draft.chunk.request.id
        token_pairs = zip(draft.tokens, new_ids, strict=False)
        for position, (drafted, actual) in enumerate(token_pairs, start=draft.chunk.end):
            if drafted == actual:
                self.marks[request_id] += "."
            elif self._second_choices.get((request_id, position)) == actual:
                self.marks[request_id] += "2"
            else:
                self.marks[request_id] += "x"
        super()._advance(draft, new_ids)


def plan_with_draft_bits(model: str, bits: float) -> Plan:
    settings = EngineSettings(
        model=model,
        device="cpu",
        dtype="float32",
        kv_tokens=4608,
        speculation="planes",
        draft_tokens=DRAFT_TOKENS,
    )
    plan = plan_here(settings)
    level = plan.base_level
    assert level.speculation is not None
    assert level.draft is not None
    assert level.speculation.max_verified_rows >= len(PROMPTS) * (DRAFT_TOKENS + 1)

    dropped_bytes = int(sum(tile.num_weights * (tile.format.bits - bits) / 8 for tile in level.tiles))
    all_matrices = {tile.matrix for tile in level.tiles}
    tiles = draft_tiles(stream_planes(level.tiles, all_matrices, dropped_bytes))
    assert tiles is not None
    # Drafting ahead drafts one token more than is verified, so that every position gets a mark.
    draft = replace(level.draft, tiles=tiles)
    speculation = replace(level.speculation, draft=draft, can_overlap_drafting=True)
    return plan.replace_in_levels(speculation=speculation)


def record(model: str, bits: float, temperature: float) -> dict[str, Any]:
    plan = plan_with_draft_bits(model, bits)
    device = CpuDevice()
    device.ops = UnpackOnce()
    runner = Runner(plan, device, Checkpoint(model, plan.spec), partial(tqdm, disable=True))
    assert runner.level.speculator is not None
    recorder = RecordingSpeculator(runner.level.speculator.proposer)
    runner.level.speculator = recorder
    engine = Engine(plan, runner)

    tokenizer = AutoTokenizer.from_pretrained(model)
    params = SamplingParams(temperature=temperature, max_tokens=OUTPUT_TOKENS)
    stop_ids = frozenset([tokenizer.eos_token_id])
    for index, text in enumerate(PROMPTS):
        messages = [{"role": "user", "content": text}]
        chat: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        engine.add(Request(str(index), chat["input_ids"], params, seed=index, stop_ids=stop_ids))

    tokens_by_decode = []
    while engine.has_work:
        report = engine.step()
        for output in report.outputs:
            if output.request_id not in report.prefills:
                tokens_by_decode.append(len(output.tokens))
    marks = "".join(recorder.marks.values())
    return {
        "model": model,
        "bits": bits,
        "temperature": temperature,
        "depth": DRAFT_TOKENS,
        "tokens": sum(tokens_by_decode),
        "tokens_per_pass": round(sum(tokens_by_decode) / len(tokens_by_decode), 2),
        "agreement": round(marks.count(".") / len(marks), 4),
        "replies": [recorder.marks[str(index)] for index in range(len(PROMPTS))],
    }


def main(model: str, output: str, *cases: str) -> None:
    rows = []
    for case in cases:
        bits, temperature = case.split(":")
        with torch.inference_mode():
            rows.append(record(model, float(bits), float(temperature)))
        # The recorder and the draft model refer to each other.
        gc.collect()
        print({key: value for key, value in rows[-1].items() if key != "replies"}, flush=True)
        Path(output).write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
