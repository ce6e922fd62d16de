"""A full-size model's logits: streamed against resident, and those and packed ones against transformers.

Weights are synthetic. The GPU must hold the whole model in float32, which is the reference.
"""

import gc
import json
import sys
from random import Random

import torch
import typer
from torch import Tensor

from benchmarks.transformers_model import empty_model, fill
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.device.discovery import find_device
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here

# Between them these reach prefill, the graphs for one and for several tokens, and padding.
_PROMPT_AND_REPLY_TOKENS = ((300, 8), (40, 4), (7, 4))


def _engine_logits(settings: EngineSettings, prompts: list[list[int]]) -> tuple[Tensor, int]:
    """The logits behind every token, request by request, and the bytes that a pass streams.

    A bias makes each reply repeat its prompt's first token, so that every run scores the same text.
    """
    engine = load_engine(settings, plan_here(settings))
    for index, (prompt, (_, length)) in enumerate(zip(prompts, _PROMPT_AND_REPLY_TOKENS, strict=True)):
        params = SamplingParams(temperature=0, max_tokens=length, logit_bias={prompt[0]: 100})
        engine.add(Request(str(index), prompt, params, seed=0))
    rows: list[list[Tensor]] = [[] for _ in prompts]
    while engine.has_work:
        updates = engine.step().updates
        assert isinstance(engine.runner, Runner)
        for update, row in zip(updates, engine.runner.last_logits(len(updates)), strict=True):
            rows[int(update.request_id)].append(row)
    engine.close()
    _free()
    return torch.cat([torch.stack(each) for each in rows]), engine.plan.streamed_bytes


def _transformers_logits(
    model: str, dtype: str, prompts: list[list[int]], replies: list[list[int]]
) -> Tensor:
    where = find_device("auto")
    network = empty_model(model, getattr(torch, dtype))
    fill(network, where, lambda name: where)
    network.to(where)
    with torch.inference_mode():
        rows = [
            network(torch.tensor([prompt + reply[:-1]], device=where), logits_to_keep=len(reply)).logits[0]
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
    return torch.cat(rows).float().cpu()


def _free() -> None:
    gc.collect()
    torch.accelerator.empty_cache()


def main(model: str, dtype: str = "bfloat16", vram: str = "15.5GiB") -> None:
    random = Random(0)
    prompts = [[random.randrange(1000) for _ in range(length)] for length, _ in _PROMPT_AND_REPLY_TOKENS]
    replies = [[p[0]] * length for p, (_, length) in zip(prompts, _PROMPT_AND_REPLY_TOKENS, strict=True)]
    common = {"model": model, "dtype": dtype, "kv_tokens": 4096, "synthetic": True, "speculation": "off"}
    (streamed, streamed_bytes), (resident, resident_streamed_bytes), (packed, packed_bytes) = (
        _engine_logits(EngineSettings.model_validate(common | own), prompts)
        for own in ({"vram": vram, "packing": "off"}, {"packing": "off"}, {"vram": vram})
    )
    theirs = _transformers_logits(model, dtype, prompts, replies)
    _free()
    reference = _transformers_logits(model, "float32", prompts, replies)

    def error(logits: Tensor) -> float:
        return float((logits - reference).norm() / reference.norm())

    identical = torch.equal(streamed, resident)
    result = {
        "streamed_bytes": [streamed_bytes, resident_streamed_bytes, packed_bytes],
        "streamed_equals_resident": identical,
        "headrace_error": error(streamed),
        "packed_error": error(packed),
        "transformers_error": error(theirs),
    }
    print(json.dumps(result))
    close = max(error(streamed), error(packed)) <= 1.5 * error(theirs)
    if not (identical and close and streamed_bytes > packed_bytes > resident_streamed_bytes):
        sys.exit("The logits do not agree, or two runs streamed the same.")


if __name__ == "__main__":
    typer.run(main)
