"""Samples the next token of every chunk on the device.

The sampler keeps no state. The random noise depends only on the seed and the position, and the
penalties only on the prompt and the output so far. So the same logits give the same token in any
batch, and after any preemption.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.core.events import Token
from engine.core.plan import NUM_CANDIDATES
from engine.core.request import SamplingParams
from engine.core.step import Chunk
from engine.device.base import Device
from engine.device.batch import SamplingMetadata
from engine.sampling.logprobs import SampledLogprobs
from engine.sampling.penalties import upload_penalties

# Below this temperature, sampling is greedy. The noise is negligible, and top-p would divide by almost zero.
_GREEDY_TEMPERATURE = 1e-6


class Sampling:
    """Making one queues the sampling of a batch, and `wait` returns the tokens."""

    def __init__(
        self,
        device: Device,
        logits: Tensor,
        chunks: Sequence[Chunk],
        grammar_masks: Mapping[int, bytes | None],
    ) -> None:
        """Row i of `logits` belongs to chunk i. A row whose grammar mask is None gets no token."""
        late_rows = {row for row, mask in grammar_masks.items() if mask is None}
        self._sampled_chunks = {
            row: chunk for row, chunk in enumerate(chunks) if chunk.needs_sampling and row not in late_rows
        }

        # Logprobs are the model's own, so they are taken before masks and penalties.
        num_top_logprobs = {
            row: chunk.request.sampling.logprobs
            for row, chunk in self._sampled_chunks.items()
            if chunk.request.sampling.logprobs is not None
        }
        self._logprobs = SampledLogprobs(device, logits, num_top_logprobs) if num_top_logprobs else None

        best_ids, _ = _best_tokens(device, logits, chunks, grammar_masks, count=1)
        self.token_ids = best_ids[:, 0]
        if self._logprobs:
            self._logprobs.start_download(self.token_ids)
        self._download = device.start_download(self.token_ids)
        self.end_event = self._download.end_event

    def wait(self) -> list[list[Token] | None]:
        """Returns each chunk's token, as `StepResult.tokens` describes it."""
        (token_ids,) = self._download.wait()
        tokens_with_logprobs = self._logprobs.wait() if self._logprobs else {}
        results: list[list[Token] | None] = []
        for row, token_id in enumerate(token_ids):
            # The kernel gives -1 for logits that are not finite.
            if token_id < 0:
                results.append(None)
            elif row in self._sampled_chunks:
                results.append([tokens_with_logprobs.get(row) or Token(token_id)])
            else:
                results.append([])
        return results


class Candidate(NamedTuple):
    token: int
    score: float
    """The logit, after the penalties and with the noise that the target will have at this position."""


class CandidateSearch:
    """Making one queues the search for the tokens that a draft model finds likeliest to be sampled."""

    def __init__(
        self,
        device: Device,
        logits: Tensor,
        chunks: Sequence[Chunk],
        grammar_masks: Mapping[int, bytes | None],
    ) -> None:
        self._late_rows = {row for row, mask in grammar_masks.items() if mask is None}
        count = min(NUM_CANDIDATES, logits.shape[1])
        self._download = device.start_download(*_best_tokens(device, logits, chunks, grammar_masks, count))
        self.end_event = self._download.end_event

    def wait(self) -> list[list[Candidate]]:
        """Returns each row's candidates, best first. It has none if its logits or its mask failed."""
        results: list[list[Candidate]] = []
        for row, (token_ids, scores) in enumerate(zip(*self._download.wait(), strict=True)):
            if row in self._late_rows or token_ids[0] < 0:
                results.append([])
            else:
                results.append([each for each in map(Candidate, token_ids, scores) if each.score > -math.inf])
        return results


def _best_tokens(
    device: Device,
    logits: Tensor,
    chunks: Sequence[Chunk],
    grammar_masks: Mapping[int, bytes | None],
    count: int,
) -> tuple[Tensor, Tensor]:
    _apply_grammar_masks(device, logits, grammar_masks)
    metadata = _upload_metadata(device, chunks, vocabulary=logits.shape[1])
    penalties = upload_penalties(device, chunks)
    if penalties is None:
        return device.ops.best_tokens(logits, metadata, count)
    originals = device.ops.apply_penalties(logits, penalties)
    best = device.ops.best_tokens(logits, metadata, count)
    # A sampled token's logprob comes from the model's own logit.
    device.ops.undo_penalties(logits, penalties, originals)
    return best


class _Controls(NamedTuple):
    """One row of `SamplingMetadata.controls`."""

    temperature: float
    top_k: int
    top_p: float
    log_min_p: float


def _apply_grammar_masks(device: Device, logits: Tensor, masks: Mapping[int, bytes | None]) -> None:
    ready = {row: mask for row, mask in masks.items() if mask is not None}
    if not ready:
        return
    rows = np.array(list(ready), np.int32)
    words = np.frombuffer(bytearray().join(ready.values()), "<i4").reshape(len(ready), -1)
    device.ops.apply_grammar_mask(logits, device.upload(rows), device.upload(words))


def _upload_metadata(device: Device, chunks: Sequence[Chunk], vocabulary: int) -> SamplingMetadata:
    greedy = _Controls(temperature=0.0, top_k=vocabulary, top_p=1.0, log_min_p=-math.inf)
    controls = [
        _controls(chunk.request.sampling, greedy) if chunk.needs_sampling else greedy for chunk in chunks
    ]
    noise_keys = bytearray().join(_noise_key(chunk.request.seed, chunk.end) for chunk in chunks)
    return SamplingMetadata(
        controls=device.upload(np.array(controls, np.float32)),
        keys=device.upload(np.frombuffer(noise_keys, "<i4").reshape(-1, 2)),
        has_filters=any(
            row.top_k < vocabulary or row.top_p < 1 or row.log_min_p > -math.inf for row in controls
        ),
    )


def _controls(params: SamplingParams, greedy: _Controls) -> _Controls:
    """`greedy` has the values that turn each filter off."""
    temperature = 1.0 if params.temperature is None else params.temperature
    if temperature < _GREEDY_TEMPERATURE:
        return greedy
    return _Controls(
        temperature=temperature,
        top_k=params.top_k if params.top_k and 0 < params.top_k < greedy.top_k else greedy.top_k,
        top_p=greedy.top_p if params.top_p is None else params.top_p,
        log_min_p=math.log(params.min_p) if params.min_p else greedy.log_min_p,
    )


def _noise_key(seed: int, position: int) -> bytes:
    return blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
