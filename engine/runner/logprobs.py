"""The model's own logprobs, of sampled tokens and of a prompt's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from math import isfinite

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
        most, slices = min(max(self._counts), logits.shape[1]), []
        for part in self.rows.split(SAMPLING_SLICE_ROWS):
            values = logits[part]
            top = values.topk(most) if most > 1 else values.max(dim=1, keepdim=True)  # which is far quicker
            slices.append((values.logsumexp(dim=1), top.values, top.indices))
        self._totals, top_logits, self._top_ids = (torch.cat(each) for each in zip(*slices, strict=True))
        self._top_logprobs = top_logits - self._totals[:, None]

    def of(self, ids: Tensor) -> Callable[[], list[Token]]:
        """One id for each row. The function returned waits for the device."""
        logprobs = self._logits[self.rows, ids.clamp(min=0)] - self._totals

        def collect() -> list[Token]:
            columns = self._device.download(ids, logprobs, self._top_ids, self._top_logprobs)
            return [
                Token(token, logprob, tuple(islice(zip(top_ids, top_logprobs, strict=True), count)))
                for token, logprob, top_ids, top_logprobs, count in zip(*columns, self._counts, strict=True)
            ]

        return collect


def begin_scoring(
    device: Device, logits: Tensor, chunks: Sequence[Chunk]
) -> Callable[[], dict[str, Scores | None]]:
    """For each chunk that scores, the prompt's tokens that its tokens predict, or None if not finite.

    `logits` has a row for each chunk's last token, and then the chunks' extra rows in order.
    """
    ids: list[int] = []
    alternatives: dict[int, int] = {}
    positions, extra = {}, len(chunks)
    for row, chunk in enumerate(chunks):
        if chunk.scores and (predicted := chunk.request.prompt[chunk.start + 1 : chunk.end + 1]):
            positions[chunk.request.id] = range(chunk.start + 1, chunk.start + 1 + len(predicted))
            rows = [*range(extra, extra + chunk.extra_rows), row][: len(predicted)]
            ids += predicted
            alternatives |= dict.fromkeys(rows, chunk.request.sampling.prompt_logprobs or 0)
            extra += chunk.extra_rows
    if not ids:
        return dict
    scored = Logprobs(device, logits, alternatives).of(device.upload(np.array(ids, np.int64)))

    def collect() -> dict[str, Scores | None]:
        tokens = iter(scored())
        scores = {name: dict(zip(span, tokens, strict=False)) for name, span in positions.items()}
        return {
            name: own if all(isfinite(each.logprob or 0) for each in own.values()) else None
            for name, own in scores.items()
        }

    return collect
