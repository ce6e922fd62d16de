"""Drafts with a model: the top planes, or a small model of its own.

A draft step is an ordinary decode with the ordinary sampler. So a draft has the noise, the filters, the
penalties and the grammar that the exact model will have at that position, and differs only by its logits.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

from engine.core.step import Chunk
from engine.device.base import Event
from engine.runner.forward import Forward
from engine.runner.guess import Draft
from engine.runner.masks import run_with_masks
from engine.runner.sampler import Collect, begin_sampling


class Drafter:
    """It has its own queue on the device, and at most one step under way."""

    def __init__(self, model: Forward, own_kv: bool) -> None:
        self.model = model
        self._own_kv = own_kv
        self._under_way: tuple[list[Draft], Collect, Event] | None = None

    @property
    def is_busy(self) -> bool:
        return self._under_way is not None and not self._under_way[2].query()

    def launch(self, guesses: Iterable[Draft]) -> int:
        """Start on one more token for each guess that has room for it. Returns how many do."""
        growing = [each for each in guesses if not each.closed and len(each.tokens) <= each.chunk.room]
        if growing:
            device, chunks = self.model.device, self._in_vocabulary(g.row(len(g.tokens)) for g in growing)
            with device.active():
                logits, masks = run_with_masks(device, self.model.run, chunks, lambda: None, inf)
                collect = begin_sampling(device, logits, chunks, masks, scored=False)
                self._under_way = growing, collect, device.record_event()
        return len(growing)

    def finish(self, vocabulary: int) -> None:
        """Wait for all queued work, and extend the guesses. `vocabulary` is the exact model's."""
        under_way, self._under_way = self._under_way, None
        with self.model.device.active():
            if under_way is None:
                self.model.device.download()
                return
            growing, collect, _ = under_way
            for guess, tokens in zip(growing, collect(), strict=True):
                if tokens and tokens[0].id < vocabulary:
                    guess.tokens.append(tokens[0].id)
                    guess.closed = tokens[0].id in guess.chunk.request.stop_ids
                else:
                    guess.closed = True

    def follow(self, chunks: Iterable[Chunk]) -> None:
        """Store a draft model's KV for tokens that the exact model is about to take. Blocks hold both."""
        if self._own_kv:
            with self.model.device.active():
                self.model.run(self._in_vocabulary(chunks))

    def _in_vocabulary(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """A draft model may lack the last few ids, which are padding. Any other will do in their place."""
        size = self.model.plan.spec.vocabulary
        return [
            c if max(c.tokens) < size else replace(c, tokens=[t % size for t in c.tokens]) for c in chunks
        ]
