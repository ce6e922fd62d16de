"""Checks a full-size model's logits, with synthetic weights.

Streamed and resident weights must give identical logits. Those logits, and the ones from packed
weights, must be about as close to transformers in float32 as transformers in the same type is.
The GPU must hold the whole model in float32.
"""

import gc
import json
import sys
from random import Random
from typing import NamedTuple

import torch
import typer
from torch import Tensor

from benchmarks.served import synthetic_settings
from benchmarks.transformers_model import empty_model, load_synthetic_weights
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.device.discovery import find_device
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here

# Between them, these reach prefill, the CUDA graphs for one and for several tokens, and padding.
_PROMPT_AND_OUTPUT_TOKENS = ((300, 8), (40, 4), (7, 4))
_MAX_ERROR_RATIO = 1.5


class _Example(NamedTuple):
    prompt: list[int]
    output: list[int]
    """One token, repeated. A logit bias forces it, so that every run scores the same text."""


class _EngineRun(NamedTuple):
    logits: Tensor
    """A row for each output token, example by example."""
    streamed_bytes: int


def _make_examples() -> list[_Example]:
    random = Random(0)
    examples = []
    for num_prompt_tokens, num_output_tokens in _PROMPT_AND_OUTPUT_TOKENS:
        prompt = [random.randrange(1000) for _ in range(num_prompt_tokens)]
        examples.append(_Example(prompt, output=[prompt[0]] * num_output_tokens))
    return examples


def _run_engine(settings: EngineSettings, examples: list[_Example]) -> _EngineRun:
    engine = load_engine(settings, plan_here(settings))
    # A step that runs ahead would overwrite the logits before they are read.
    engine.runs_ahead = False
    assert isinstance(engine.runner, Runner)
    # A chunk that does not end its prompt has a row of logits but no output, which would misalign the rows.
    if sum(len(example.prompt) for example in examples) > engine.plan.max_step_tokens:
        sys.exit("The prompts must fit one step, and this device's steps are too short for this model.")

    for index, example in enumerate(examples):
        forced_token = example.output[0]
        sampling = SamplingParams(
            temperature=0, max_tokens=len(example.output), logit_bias={forced_token: 100}
        )
        engine.add(Request(str(index), example.prompt, sampling, seed=0))

    rows_by_example: list[list[Tensor]] = [[] for _ in examples]
    while engine.has_work:
        outputs = engine.step().outputs
        logits = engine.runner.last_logits(len(outputs))
        for output, row in zip(outputs, logits, strict=True):
            rows_by_example[int(output.request_id)].append(row)
    engine.close()
    _free_device_memory()

    all_logits = torch.cat([torch.stack(rows) for rows in rows_by_example])
    return _EngineRun(all_logits, engine.plan.streamed_bytes)


def _transformers_logits(model_name: str, dtype: str, examples: list[_Example]) -> Tensor:
    device = find_device("auto")
    model = empty_model(model_name, getattr(torch, dtype))
    load_synthetic_weights(model, device, choose_device=lambda name: device)
    model.to(device)

    logits = []
    with torch.inference_mode():
        for example in examples:
            input_ids = torch.tensor([example.prompt + example.output[:-1]], device=device)
            logits.append(model(input_ids, logits_to_keep=len(example.output)).logits[0])
    return torch.cat(logits).float().cpu()


def _free_device_memory() -> None:
    gc.collect()
    torch.accelerator.empty_cache()


def _relative_error(logits: Tensor, reference: Tensor) -> float:
    return float((logits - reference).norm() / reference.norm())


def main(model: str, dtype: str = "bfloat16", vram: str = "15.5GiB") -> None:
    examples = _make_examples()

    def run_with(*flags: str) -> _EngineRun:
        common_flags = ["--dtype", dtype, "--kv-tokens", "4096", "--speculation", "off"]
        return _run_engine(synthetic_settings(model, [*common_flags, *flags]), examples)

    streamed = run_with("--vram", vram, "--packing", "off")
    resident = run_with("--packing", "off")
    packed = run_with("--vram", vram)
    transformers_logits = _transformers_logits(model, dtype, examples)
    _free_device_memory()
    reference = _transformers_logits(model, "float32", examples)

    are_identical = torch.equal(streamed.logits, resident.logits)
    streamed_error = _relative_error(streamed.logits, reference)
    packed_error = _relative_error(packed.logits, reference)
    transformers_error = _relative_error(transformers_logits, reference)
    result = {
        "streamed_bytes": [streamed.streamed_bytes, resident.streamed_bytes, packed.streamed_bytes],
        "streamed_equals_resident": are_identical,
        "headrace_error": streamed_error,
        "packed_error": packed_error,
        "transformers_error": transformers_error,
    }
    print(json.dumps(result))

    are_close = max(streamed_error, packed_error) <= _MAX_ERROR_RATIO * transformers_error
    runs_differ = streamed.streamed_bytes > packed.streamed_bytes > resident.streamed_bytes
    if not (are_identical and are_close and runs_differ):
        sys.exit("The logits do not agree, or two runs streamed the same.")


if __name__ == "__main__":
    typer.run(main)
