"""The model's own logprobs, of sampled tokens and of a prompt's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, islice
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.core.events import Scores, Token
from engine.core.plan import SAMPLING_SLICE_ROWS
from engine.core.step import Chunk
from engine.device.base import Device


class Logprobs:
    """Of some rows of logits, as they are now. Later masks do not matter to the tokens that they allow."""

    def __init__(self, device: Device, logits: Tensor, alternatives: Mapping[int, int]) -> None:
        """`alternatives` says for each row how many of the likeliest ids to give."""
        self._device, self._logits, self._counts = device, logits, alternatives.values()
        self.rows = device.upload(np.fromiter(alternatives, np.int64))
        copies, most = (logits[part] for part in self.rows.split(SAMPLING_SLICE_ROWS)), max(self._counts)
        slices = [_summarise(values, most) for values in copies]
        self._totals, self._top_logits, self._top_ids = map(torch.cat, zip(*slices, strict=True))

    def of(self, ids: Tensor) -> Callable[[], list[Token]]:
        """One id for each row. The function returned waits for the device."""
        own, totals = self._logits[self.rows, ids.clamp(min=0)], self._totals
        columns = ids, own - totals, self._top_ids, self._top_logits - totals[:, None]
        return lambda: _tokens(self._device.download(*columns), self._counts)


class PromptScorer:
    """Scores every token of a pass from slices of the vocabulary, so whole rows of logits never exist.

    Call `take` with each slice, while the device is active, and then `collect`.
    """

    def __init__(self, device: Device, chunks: Sequence[Chunk]) -> None:
        self._device = device
        starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        self._scored = [(start, chunk) for start, chunk in zip(starts, chunks, strict=False) if chunk.scores]
        targets = np.zeros(sum(len(chunk.tokens) for chunk in chunks), np.int64)
        for start, chunk in self._scored:
            targets[start : start + len(chunk.predicted)] = chunk.predicted
        self._targets = device.upload(targets)
        self._most = max(chunk.request.sampling.prompt_logprobs or 0 for _, chunk in self._scored)
        self._state: tuple[Tensor, Tensor, Tensor, Tensor] | None = None

    def take(self, first_id: int, logits: Tensor) -> None:
        """`logits` has a row for each token and a column for each id from the first on. It is overwritten."""
        places = self._targets - first_id
        own = logits.gather(1, places.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        totals, top_logits, top_ids = _summarise(logits, self._most)
        top_ids += first_id
        if self._state is not None:
            old_own, old_totals, old_logits, old_ids = self._state
            own, totals = torch.where(places >= 0, own, old_own), torch.logaddexp(totals, old_totals)
            top_logits, kept = _best(torch.cat([old_logits, top_logits], dim=1), self._most)
            top_ids = torch.cat([old_ids, top_ids], dim=1).gather(1, kept)
        self._state = own, totals, top_logits, top_ids

    def collect(self) -> dict[str, Scores | None]:
        """For each chunk that scores, the prompt's tokens that it predicts, or None if not finite."""
        assert self._state is not None
        own, totals, top_logits, top_ids = self._state
        columns = self._device.download(own - totals, top_ids, top_logits - totals[:, None])
        scores: dict[str, Scores | None] = {}
        for start, chunk in self._scored:
            ids, count = chunk.predicted, chunk.request.sampling.prompt_logprobs or 0
            logprobs, *top = (column[start : start + len(ids)] for column in columns)
            tokens = _tokens([ids, logprobs, *top], [count] * len(ids))
            is_finite = all(map(isfinite, logprobs))
            scores[chunk.request.id] = dict(enumerate(tokens, chunk.start + 1)) if is_finite else None
        return scores


def _best(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At least one from each row, with their places. `max` is far quicker than `topk`."""
    return values.topk(min(count, values.shape[1])) if count > 1 else values.max(dim=1, keepdim=True)


def _summarise(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's logsumexp, its best logits and their places. It works in place."""
    best, places = _best(logits, count)
    return logits.sub_(best[:, :1]).exp_().sum(dim=1).log_().add_(best[:, 0]), best, places


def _tokens(columns: list[list[Any]], counts: Iterable[int]) -> list[Token]:
    """From lists of ids, their logprobs, the likeliest ids, and theirs."""
    return [
        Token(token, logprob, tuple(islice(zip(others, theirs, strict=True), count)))
        for token, logprob, others, theirs, count in zip(*columns, counts, strict=True)
    ]
