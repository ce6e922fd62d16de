"""The grammar masks for one forward pass. Threads compute them while the device computes the logits."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from time import perf_counter

from engine.core.step import Chunk
from engine.device.base import Device
from engine.grammar.matcher import GrammarMatcher, MaskWorkers

# The wait ends after this fraction of the pass, so that sampling is queued before the device is idle.
_MAX_WAIT_FRACTION = 0.6
_POLL_S = 0.002
# The further wait if no chunk could be sampled at all. It is short, because a request may arrive.
_IDLE_WAIT_S = 0.02


class GrammarMasks:
    """Call `start` near the launch of the forward pass, and `wait` after it."""

    def __init__(self, device: Device, chunks: Sequence[Chunk], expected_pass_s: float) -> None:
        self._device = device
        self._chunks = chunks
        self._deadline_s = perf_counter() + _MAX_WAIT_FRACTION * expected_pass_s
        self._matcher_by_row = {
            row: chunk.grammar_matcher
            for row, chunk in enumerate(chunks)
            if chunk.grammar_matcher and chunk.needs_sampling
        }
        self.are_needed = bool(self._matcher_by_row)

    def start(self) -> None:
        if not self.are_needed:
            return
        chunks_by_matcher: dict[GrammarMatcher, list[Chunk]] = {}
        for row, matcher in self._matcher_by_row.items():
            chunks_by_matcher.setdefault(matcher, []).append(self._chunks[row])
        matchers_with_work = []
        for matcher, chunks in chunks_by_matcher.items():
            if matcher.prepare(chunks[0].output, [chunk.draft_tokens for chunk in chunks]):
                matchers_with_work.append(matcher)
        self._workers = MaskWorkers()
        self._workers.start(matchers_with_work)

    def wait(self) -> dict[int, bytes | None]:
        """Returns the mask for each row that has a grammar, or None if the mask is not ready in time.

        A slow grammar so delays only its own sequence, which runs the same token again next step.
        """
        if not self.are_needed:
            return {}
        forward_end = self._device.record_event()
        while (remaining_s := self._deadline_s - perf_counter()) > 0 and not forward_end.query():
            if not wait(self._workers.jobs, timeout=min(remaining_s, _POLL_S)).not_done:
                break
        self._workers.start_queued_jobs()

        masks = self._ready_masks()
        if len(masks) == len(self._chunks) and not any(masks.values()):
            jobs = {matcher.job for matcher in self._matcher_by_row.values() if matcher.job}
            wait(jobs, timeout=_IDLE_WAIT_S, return_when=FIRST_COMPLETED)
            masks = self._ready_masks()
        return masks

    def _ready_masks(self) -> dict[int, bytes | None]:
        return {
            row: matcher.mask(self._chunks[row].output, self._chunks[row].draft_tokens)
            for row, matcher in self._matcher_by_row.items()
        }
