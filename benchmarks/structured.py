"""What grammars and prompt logprobs cost the engine, on synthetic weights.

Usage: python -m benchmarks.structured SHAPE TOKENIZER REPLY_TOKENS [--SETTING VALUE...]
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from benchmarks.served import synthetic_settings, write_full_tokenizer
from cluster.chat.conversation import JsonSchema
from cluster.chat.grammar import json_grammar
from cluster.generation.text_processor import TextProcessor
from deployments.bench.peaks import MemoryPeaks
from engine.core.request import Request, SamplingParams
from engine.device.discovery import find_device
from engine.engine import Engine
from engine.startup import load_engine, plan_here

_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "kind": {"enum": ["mill", "weir", "sluice"]},
    "built": {"type": "integer", "minimum": 1000, "maximum": 2000},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
# Neither ends within a reply. The second makes llguidance build new lexer states for every token.
_USUAL = {"type": "array", "items": _RECORD, "minItems": 1000}
_COSTLY = {"type": "array", "items": {"type": "string", "pattern": "^(.*a.{25}){3}$"}, "minItems": 1000}
_SCORED_TOKENS = 2048


def _requests(tokens: int, reply_tokens: int) -> Iterator[Request]:
    for number in count():
        prompt = Random(f"{tokens} {number}").choices(range(1000, 30000), k=tokens)
        yield Request(str(number), prompt, SamplingParams(max_tokens=reply_tokens), seed=number)


def _decode_rate(engine: Engine, timed: list[Request], beside: list[Request]) -> float:
    """Tokens a second of the timed requests, from when all have begun until the first ends."""
    names, begun, tokens, began_s = {each.id for each in timed}, set[str](), 0, 0.0
    for request in timed + beside:
        engine.add(request)
    while True:
        updates = [update for update in engine.step().updates if update.request_id in names]
        assert not any(update.error for update in updates)
        if begun == names:
            tokens += sum(len(update.tokens) for update in updates)
        else:
            begun, began_s = begun | {update.request_id for update in updates}, perf_counter()
        if any(update.is_last for update in updates):
            break
    rate = tokens / (perf_counter() - began_s)
    for request in timed + beside:
        engine.abort(request.id)
    return round(rate, 1)


def _prefill_rate(engine: Engine, request: Request) -> float:
    began_s = perf_counter()
    engine.add(request)
    while engine.has_work:
        engine.step()
    return round(len(request.prompt) / (perf_counter() - began_s))


def _measure(engine: Engine, reply_tokens: int) -> dict[str, float]:
    usual, costly = (json_grammar(JsonSchema(schema=schema)) for schema in (_USUAL, _COSTLY))
    short, long, rates = _requests(32, reply_tokens), _requests(_SCORED_TOKENS, 0), {}

    def some(number: int, grammar: str | None = None) -> list[Request]:
        return [replace(next(short), grammar=grammar) for _ in range(number)]

    for streams in (1, 32):
        _decode_rate(engine, some(streams, usual), [])  # warms up
        rates[f"{streams} free"] = _decode_rate(engine, some(streams), [])
        rates[f"{streams} with a schema"] = _decode_rate(engine, some(streams, usual), [])
    rates["8 free beside 4 free"] = _decode_rate(engine, some(8), some(4))
    rates["8 free beside 4 with a costly schema"] = _decode_rate(engine, some(8), some(4, costly))
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
    for _ in range(2):  # the first warms up
        rates["prefill"] = _prefill_rate(engine, next(long))
        rates["prefill with logprobs"] = _prefill_rate(engine, replace(next(long), sampling=scoring))
    return rates


def main(shape: str, tokenizer: str, reply_tokens: str, *flags: str) -> None:
    settings = synthetic_settings(shape, flags)
    plan = plan_here(settings)
    with TemporaryDirectory() as folder:
        write_full_tokenizer(tokenizer, plan.spec.vocabulary, Path(folder))
        grammar_tokenizer = TextProcessor(folder).grammar_tokenizer(plan.spec.vocabulary)
    with MemoryPeaks(find_device(settings.device), lambda: [psutil.Process()]) as peaks:
        rates = _measure(load_engine(settings, plan, grammar_tokenizer=grammar_tokenizer), int(reply_tokens))
    sizes = {"logit_rows": plan.base_level.num_logit_rows, "peak_vram_bytes": peaks.vram_bytes}
    print(json.dumps({"device": plan.hardware.name, **sizes, "tokens_per_s": rates}))


if __name__ == "__main__":
    main(*sys.argv[1:])
