"""The logprobs of sampled tokens and of prompt tokens, before any penalty, mask or temperature."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.core.events import PromptLogprobs, Token
from engine.core.plan import SAMPLING_SLICE_ROWS
from engine.core.step import Chunk
from engine.device.base import Device


class _Summary(NamedTuple):
    """What logprobs need to know of each row of logits."""

    logsumexp: Tensor
    top_logits: Tensor
    top_ids: Tensor

    @property
    def top_logprobs(self) -> Tensor:
        return self.top_logits - self.logsumexp[:, None]


class SampledLogprobs:
    """Make it before sampling. Then call `start_download` with the sampled ids, and `wait`."""

    def __init__(self, device: Device, logits: Tensor, num_top_by_row: Mapping[int, int]) -> None:
        """`num_top_by_row` says which rows want logprobs, and how many of the likeliest ids."""
        self._device = device
        self._logits = logits
        self._num_top_by_row = num_top_by_row
        self._rows = device.upload(np.fromiter(num_top_by_row, np.int64))
        # Summarising overwrites a copy of the logits. Copying a few rows at a time saves memory.
        num_top = max(num_top_by_row.values())
        parts = [_summarise(logits[rows], num_top) for rows in self._rows.split(SAMPLING_SLICE_ROWS)]
        self._summary = _Summary(
            logsumexp=torch.cat([part.logsumexp for part in parts]),
            top_logits=torch.cat([part.top_logits for part in parts]),
            top_ids=torch.cat([part.top_ids for part in parts]),
        )

    def start_download(self, sampled_ids: Tensor) -> None:
        """`sampled_ids` has an id for every row of the logits."""
        summary = self._summary
        token_ids = sampled_ids[self._rows]
        # A grammar mask leaves the logits of the tokens that it allows as they were.
        logprobs = self._logits[self._rows, token_ids.clamp(min=0)] - summary.logsumexp
        self._download = self._device.start_download(
            token_ids, logprobs, summary.top_ids, summary.top_logprobs
        )

    def wait(self) -> dict[int, Token]:
        """Returns the sampled token of each row that wants logprobs."""
        token_ids, logprobs, top_ids, top_logprobs = self._download.wait()
        return {
            row: _token(token_ids[index], logprobs[index], top_ids[index][:num_top], top_logprobs[index])
            for index, (row, num_top) in enumerate(self._num_top_by_row.items())
        }


class PromptScorer:
    """Computes the logprobs of prompt tokens.

    It takes the logits of all tokens in slices of the vocabulary, because whole rows would need too
    much memory. Call `add_slice` with each slice while the device is active, and then `wait`.
    """

    def __init__(self, device: Device, chunks: Sequence[Chunk]) -> None:
        self._device = device
        self._chunk_by_first_row: dict[int, Chunk] = {}
        target_ids = np.zeros(sum(len(chunk.tokens) for chunk in chunks), np.int64)
        row = 0
        for chunk in chunks:
            if chunk.needs_prompt_logprobs:
                self._chunk_by_first_row[row] = chunk
                target_ids[row : row + len(chunk.next_prompt_tokens)] = chunk.next_prompt_tokens
            row += len(chunk.tokens)
        self._target_ids = device.upload(target_ids)
        self._num_top = max(_num_top(chunk) for chunk in self._chunk_by_first_row.values())
        # The logit of each row's target id, and a summary of the slices so far.
        self._so_far: tuple[Tensor, _Summary] | None = None

    def add_slice(self, first_id: int, logits: Tensor) -> None:
        """`logits` has a row for each token and a column for each id from `first_id`. It is overwritten."""
        columns = self._target_ids - first_id
        target_logits = logits.gather(1, columns.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        summary = _summarise(logits, self._num_top)
        summary.top_ids.add_(first_id)
        if self._so_far is not None:
            earlier_target_logits, earlier_summary = self._so_far
            target_logits = torch.where(columns >= 0, target_logits, earlier_target_logits)
            summary = _merge(earlier_summary, summary, self._num_top)
        self._so_far = (target_logits, summary)

    def wait(self) -> dict[str, PromptLogprobs | None]:
        """Returns the logprobs by request id. They are None for a request whose logits are not finite."""
        assert self._so_far is not None
        target_logits, summary = self._so_far
        logprobs, top_ids, top_logprobs = self._device.download(
            target_logits - summary.logsumexp, summary.top_ids, summary.top_logprobs
        )
        results: dict[str, PromptLogprobs | None] = {}
        for first_row, chunk in self._chunk_by_first_row.items():
            tokens = {}
            is_finite = True
            for offset, token_id in enumerate(chunk.next_prompt_tokens):
                row = first_row + offset
                token = _token(token_id, logprobs[row], top_ids[row][: _num_top(chunk)], top_logprobs[row])
                tokens[chunk.start + offset + 1] = token
                is_finite = is_finite and isfinite(logprobs[row])
            results[chunk.request.id] = tokens if is_finite else None
        return results


def _num_top(chunk: Chunk) -> int:
    return chunk.request.sampling.prompt_logprobs or 0


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the largest values of each row, at least one, and their columns."""
    if count <= 1:
        # This is far quicker than topk(1).
        return values.max(dim=1, keepdim=True)
    return values.topk(min(count, values.shape[1]))


def _summarise(logits: Tensor, num_top: int) -> _Summary:
    """Overwrites `logits`."""
    top_logits, top_ids = _top(logits, num_top)
    largest = top_logits[:, :1]
    logsumexp = logits.sub_(largest).exp_().sum(dim=1).log_().add_(largest[:, 0])
    return _Summary(logsumexp, top_logits, top_ids)


def _merge(first: _Summary, second: _Summary, num_top: int) -> _Summary:
    top_logits, columns = _top(torch.cat([first.top_logits, second.top_logits], dim=1), num_top)
    top_ids = torch.cat([first.top_ids, second.top_ids], dim=1).gather(1, columns)
    return _Summary(torch.logaddexp(second.logsumexp, first.logsumexp), top_logits, top_ids)


def _token(token_id: int, logprob: float, top_ids: list[int], top_logprobs: list[float]) -> Token:
    """Keeps as many of `top_logprobs` as there are `top_ids`."""
    return Token(token_id, logprob, top=tuple(zip(top_ids, top_logprobs, strict=False)))
