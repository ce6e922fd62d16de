"""What each lossy setting costs a real model, on windows of the Python reference that ships with pydoc.

Usage: python -m benchmarks.perplexity MODEL WINDOWS SETTING=VALUE...    Such as kv_dtype=fp8.
"""

import json
import sys
from math import exp
from pydoc_data.topics import topics
from statistics import mean, stdev
from typing import Any

from transformers import AutoTokenizer

from engine.core.events import Token
from headrace import LLM, SamplingParams

_WINDOW_TOKENS = 2048


def scores(model: str, windows: list[list[int]], **settings: Any) -> list[list[Token]]:
    with LLM(model, dtype="float32", kv_tokens=_WINDOW_TOKENS, host_kv=0, **settings) as llm:
        replies = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=1))
    return [reply.prompt_logprobs for reply in replies]


def main(model: str, count: str, *settings: str) -> None:
    ids = AutoTokenizer.from_pretrained(model).encode("\n".join(topics[name] for name in sorted(topics)))
    windows = [
        ids[start : start + _WINDOW_TOKENS] for start in range(0, len(ids), len(ids) // int(count) + 1)
    ]
    exact = scores(model, windows)
    for setting in settings:
        name, value = setting.split("=")
        print(setting, json.dumps(compare(exact, scores(model, windows, **{name: value}))), flush=True)


def compare(exact: list[list[Token]], lossy: list[list[Token]]) -> dict[str, float]:
    losses = [[-mean(token.logprob or 0 for token in window) for window in each] for each in (exact, lossy)]
    rises = [after - before for before, after in zip(*losses, strict=True)]
    pairs = [pair for both in zip(exact, lossy, strict=True) for pair in zip(*both, strict=True)]
    return {
        "tokens": len(pairs),
        "perplexity": round(exp(mean(losses[0])), 4),
        "lossy": round(exp(mean(losses[1])), 4),
        "rise, %": round(100 * (exp(mean(rises)) - 1), 2),
        "its standard error": round(100 * stdev(rises) / len(rises) ** 0.5, 2),
        "same likeliest token, %": round(100 * mean(a.top[0][0] == b.top[0][0] for a, b in pairs), 1),
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
