"""Changes to single logits before sampling: penalties, `logit_bias` and `min_tokens`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.core.step import Chunk
from engine.device.base import Device


class _Edits(NamedTuple):
    """For one row: the ids whose logits change, and each one's repetition penalty and added bias."""

    token_ids: NDArray[np.int64]
    penalties: NDArray[np.float32]
    biases: NDArray[np.float32]


def has_penalties(chunk: Chunk) -> bool:
    params = chunk.request.sampling
    if chunk.output and (params.presence_penalty or params.frequency_penalty):
        return True
    return bool(params.logit_bias or _banned_ids(chunk)) or params.repetition_penalty not in (None, 1)


@contextmanager
def penalised(device: Device, logits: Tensor, chunk_by_row: Mapping[int, Chunk]) -> Iterator[None]:
    """Applies these rows' penalties to the logits in place, and puts the logits back on exit."""
    if not chunk_by_row:
        yield
        return
    vocabulary = logits.shape[1]
    edits = {row: _edits(chunk, vocabulary) for row, chunk in chunk_by_row.items()}
    indices = device.upload(
        np.concatenate([row * vocabulary + edit.token_ids for row, edit in edits.items()])
    )
    values = np.concatenate([np.stack([edit.penalties, edit.biases], axis=1) for edit in edits.values()])
    penalties, biases = device.upload(values).unbind(1)

    flat_logits = logits.view(-1)
    original = flat_logits[indices]
    flat_logits[indices] = torch.where(original > 0, original / penalties, original * penalties) + biases
    yield
    flat_logits[indices] = original


def _banned_ids(chunk: Chunk) -> frozenset[int]:
    """Returns the stop ids while the output is shorter than `min_tokens`."""
    if len(chunk.output) + len(chunk.draft_tokens) < chunk.request.sampling.min_tokens:
        return chunk.request.stop_ids
    return frozenset()


def _edits(chunk: Chunk, vocabulary: int) -> _Edits:
    params = chunk.request.sampling
    repetition_penalty = params.repetition_penalty or 1
    output = np.array([*chunk.output, *chunk.draft_tokens], np.int64)
    seen_ids = output
    if repetition_penalty != 1:
        prompt_ids = np.frombuffer(chunk.request.distinct_prompt_ids, np.int64)
        seen_ids = np.concatenate([prompt_ids, output])
    bias_by_id = {**params.logit_bias, **dict.fromkeys(_banned_ids(chunk), -math.inf)}
    biased_ids = np.fromiter(bias_by_id, np.int64)

    # `indices` gives the place in `token_ids` of each biased id, then each prompt id, then each output.
    token_ids, indices = np.unique(np.concatenate([biased_ids, seen_ids]), return_inverse=True)
    biased_indices = indices[: len(biased_ids)]
    seen_indices = indices[len(biased_ids) :]
    output_indices = indices[len(indices) - len(output) :]

    penalties = np.ones(len(token_ids), np.float32)
    penalties[seen_indices] = repetition_penalty
    counts = np.bincount(output_indices, minlength=len(token_ids))
    biases = (-params.frequency_penalty * counts - params.presence_penalty * (counts > 0)).astype(np.float32)
    biases[biased_indices] += np.fromiter(bias_by_id.values(), np.float32)

    # A draft model's vocabulary may lack the last few ids.
    num_known = np.searchsorted(token_ids, vocabulary)
    return _Edits(token_ids[:num_known], penalties[:num_known], biases[:num_known])
