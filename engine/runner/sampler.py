"""Chooses each chunk's next token on the device, with one sync for the whole step.

The sampler keeps no state. Noise follows from (seed, position), and penalties from the prompt and the
output before it, so a reply is the same in any batch and after any preemption.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.core.events import Token
from engine.core.request import SamplingParams
from engine.core.step import Chunk
from engine.device.base import Device
from engine.device.batch import SamplingMetadata
from engine.runner.logprobs import Logprobs

# Below this, dividing by the temperature overflows long before the noise could matter.
_GREEDY_TEMPERATURE = 1e-6

Collect = Callable[[], list[list[Token] | None]]


def begin_sampling(
    device: Device,
    logits: Tensor,
    chunks: Sequence[Chunk],
    masks: Mapping[int, bytes | None] = {},
    scored: bool = True,
) -> Collect:
    """Row i of `logits` belongs to chunk i. The function returned waits, and gives a StepResult's `tokens`.

    A row whose mask is None gets no token. Unless `scored`, no request gets logprobs.
    """
    samples = [chunk.samples and masks.get(row, b"") is not None for row, chunk in enumerate(chunks)]
    alternatives = {
        row: count
        for row, chunk in enumerate(chunks)
        if (count := chunk.request.sampling.logprobs) is not None and scored and samples[row]
    }
    logprobs = Logprobs(device, logits, alternatives) if alternatives else None
    if ready := {row: mask for row, mask in masks.items() if mask is not None}:
        words = np.frombuffer(bytearray().join(ready.values()), "<i4").reshape(len(ready), -1)
        device.ops.apply_grammar_mask(
            logits, device.upload(np.array(list(ready), np.int32)), device.upload(words)
        )
    draws = _draws(device, chunks, logits.shape[1])
    edits = [(row, chunk) for row, chunk in enumerate(chunks) if samples[row] and _edits_logits(chunk)]
    chosen = _sample_edited(device, logits, draws, edits) if edits else device.ops.sample(logits, draws)
    with_logprobs = logprobs.of(chosen[logprobs.rows]) if logprobs else list

    def collect() -> list[list[Token] | None]:
        tokens = list(map(Token, *device.download(chosen)))
        for row, token in zip(alternatives, with_logprobs(), strict=True):
            tokens[row] = token
        return [
            None if token.id < 0 else [token] if sampled else []
            for sampled, token in zip(samples, tokens, strict=True)
        ]

    return collect


def _draws(device: Device, chunks: Sequence[Chunk], vocabulary: int) -> SamplingMetadata:
    greedy = (0.0, vocabulary, 1.0, -math.inf)
    controls = [(c.samples and _controls(c.request.sampling, vocabulary)) or greedy for c in chunks]
    keys = bytearray().join(_noise_key(chunk.request.seed, chunk.end) for chunk in chunks)
    return SamplingMetadata(
        controls=device.upload(np.array(controls, np.float32)),
        keys=device.upload(np.frombuffer(keys, "<i4").reshape(-1, 2)),
        filtered=any(row[1:] != greedy[1:] for row in controls),
    )


def _controls(params: SamplingParams, vocabulary: int) -> tuple[float, float, float, float] | None:
    """None if greedy."""
    temperature, top_p = (1.0 if each is None else each for each in (params.temperature, params.top_p))
    if temperature < _GREEDY_TEMPERATURE:
        return None
    top_k = params.top_k if params.top_k and 0 < params.top_k < vocabulary else vocabulary
    return temperature, top_k, top_p, math.log(params.min_p) if params.min_p else -math.inf


def _noise_key(seed: int, position: int) -> bytes:
    return blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()


def _edits_logits(chunk: Chunk) -> bool:
    params = chunk.request.sampling
    counted = bool(chunk.output and (params.presence_penalty or params.frequency_penalty))
    return counted or bool(params.logit_bias or _banned(chunk)) or params.repetition_penalty not in (None, 1)


def _banned(chunk: Chunk) -> frozenset[int]:
    too_soon = len(chunk.output) + len(chunk.guessed) < chunk.request.sampling.min_tokens
    return chunk.request.stop_ids if too_soon else frozenset()


def _edits(chunk: Chunk, vocabulary: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The ids whose logits change, and for each a repetition penalty and an amount to add."""
    params = chunk.request.sampling
    output = np.array([*chunk.output, *chunk.guessed], np.int64)
    seen, penalty = output, params.repetition_penalty or 1
    if penalty != 1:
        seen = np.concatenate([np.frombuffer(chunk.request.distinct_prompt_ids, np.int64), output])
    biases = {**params.logit_bias, **dict.fromkeys(_banned(chunk), -math.inf)}
    biased = np.fromiter(biases, np.int64)
    ids, places = np.unique(np.concatenate([biased, seen]), return_inverse=True)

    counts = np.bincount(places[len(places) - len(output) :], minlength=len(ids))
    changes = np.ones((len(ids), 2), np.float32)
    changes[places[len(biased) :], 0] = penalty
    changes[:, 1] = -params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    changes[places[: len(biased)], 1] += np.fromiter(biases.values(), np.float32)
    known = np.searchsorted(ids, vocabulary)  # a draft model may lack the last few
    return ids[:known], changes[:known]


def _sample_edited(
    device: Device, logits: Tensor, draws: SamplingMetadata, rows: list[tuple[int, Chunk]]
) -> Tensor:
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
