"""Chooses each chunk's next token on the device, with one sync for the whole step.

The sampler keeps no state. Noise follows from (seed, position), and penalties from the prompt and the
output before it, so a reply is the same in any batch and after any preemption.
"""

import math
import struct
from collections.abc import Callable, Sequence
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.core.events import Token
from engine.core.plan import SAMPLING_SLICE_ROWS
from engine.core.request import MAX_TOP_LOGPROBS, SamplingParams
from engine.core.step import Chunk
from engine.device.base import Device
from engine.device.batch import Draws

# Below this, dividing by the temperature overflows long before the noise could matter.
_GREEDY_TEMPERATURE = 1e-6

Collect = Callable[[], list[list[Token] | None]]


def begin_sampling(device: Device, logits: Tensor, chunks: Sequence[Chunk], scored: bool = True) -> Collect:
    """Row i of `logits` belongs to chunk i. The function returned waits, and gives a StepResult's `tokens`.

    Unless `scored`, no request gets logprobs.
    """
    vocabulary = logits.shape[1]
    draws = _draws(device, chunks, vocabulary)
    edits = [(row, chunk) for row, chunk in enumerate(chunks) if chunk.samples and _edits_logits(chunk)]
    chosen = _sample_edited(device, logits, draws, edits) if edits else device.ops.sample(logits, draws)
    rows = [
        i for i, c in enumerate(chunks) if scored and c.request.sampling.logprobs is not None and c.samples
    ]
    results = chosen, *_logprobs(device, logits, chosen, rows)

    def collect() -> list[list[Token] | None]:
        ids, *scores = device.download(*results)
        tokens = [Token(token) for token in ids]
        for row, logprob, top_ids, top_logprobs in zip(rows, *scores, strict=True) if rows else ():
            top = tuple(zip(top_ids, top_logprobs, strict=True))[: chunks[row].request.sampling.logprobs]
            tokens[row] = Token(ids[row], logprob, top)
        return [
            None if token.id < 0 else [token] if chunk.samples else []
            for chunk, token in zip(chunks, tokens, strict=True)
        ]

    return collect


def _draws(device: Device, chunks: Sequence[Chunk], vocabulary: int) -> Draws:
    greedy = (0.0, vocabulary, 1.0, -math.inf)
    controls = [
        _controls(chunk.request.sampling, vocabulary)
        if chunk.samples and chunk.request.sampling.temperature >= _GREEDY_TEMPERATURE
        else greedy
        for chunk in chunks
    ]
    keys = bytearray().join(_noise_key(chunk.request.seed, chunk.end) for chunk in chunks)
    return Draws(
        controls=device.upload(np.array(controls, np.float32)),
        keys=device.upload(np.frombuffer(keys, "<i4").reshape(-1, 2)),
        filtered=any(row[1:] != greedy[1:] for row in controls),
    )


def _controls(params: SamplingParams, vocabulary: int) -> tuple[float, float, float, float]:
    top_k = min(params.top_k, vocabulary) if params.top_k > 0 else vocabulary
    return params.temperature, top_k, params.top_p, math.log(params.min_p) if params.min_p else -math.inf


def _noise_key(seed: int, position: int) -> bytes:
    return blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()


def _edits_logits(chunk: Chunk) -> bool:
    params = chunk.request.sampling
    counted = bool(chunk.output and (params.presence_penalty or params.frequency_penalty))
    return counted or bool(params.logit_bias) or params.repetition_penalty != 1


def _edits(chunk: Chunk, vocabulary: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The ids whose logits change, and for each a repetition penalty and an amount to add."""
    params = chunk.request.sampling
    output = np.array([*chunk.output, *chunk.guessed], np.int64)
    seen = output
    if params.repetition_penalty != 1:
        seen = np.concatenate([np.array(chunk.request.prompt, np.int64), output])
    biased = np.fromiter(params.logit_bias, np.int64)
    ids, places = np.unique(np.concatenate([biased, seen]), return_inverse=True)

    counts = np.bincount(places[len(places) - len(output) :], minlength=len(ids))
    changes = np.ones((len(ids), 2), np.float32)
    changes[places[len(biased) :], 0] = params.repetition_penalty
    changes[:, 1] = -params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    changes[places[: len(biased)], 1] += np.fromiter(params.logit_bias.values(), np.float32)
    known = np.searchsorted(ids, vocabulary)  # a draft model may lack the last few
    return ids[:known], changes[:known]


def _sample_edited(device: Device, logits: Tensor, draws: Draws, rows: list[tuple[int, Chunk]]) -> Tensor:
    """Apply penalties and biases in place, sample, and put the model's own logits back."""
    edits = [(row, *_edits(chunk, logits.shape[1])) for row, chunk in rows]
    places = device.upload(np.concatenate([row * logits.shape[1] + ids for row, ids, _ in edits]))
    penalty, addend = device.upload(np.concatenate([changes for _, _, changes in edits])).unbind(1)
    flat = logits.view(-1)
    original = flat[places]
    flat[places] = torch.where(original > 0, original / penalty, original * penalty) + addend
    chosen = device.ops.sample(logits, draws)
    flat[places] = original
    return chosen


def _logprobs(device: Device, logits: Tensor, chosen: Tensor, rows: list[int]) -> list[Tensor]:
    """For these rows: the chosen token's logprob, the likeliest ids, and their logprobs."""
    if not rows:
        return []
    slices = []
    for part in device.upload(np.array(rows, np.int64)).split(SAMPLING_SLICE_ROWS):
        logprobs = logits[part].log_softmax(dim=1)
        top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
        slices.append((logprobs.gather(1, chosen[part, None].clamp(min=0))[:, 0], top.indices, top.values))
    return [torch.cat(column) for column in zip(*slices, strict=True)]
