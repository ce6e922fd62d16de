"""The grammar masks of a pass's rows, made while the device computes their logits."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from engine.core.step import Chunk
from engine.device.base import Device

_POLL_S = 0.0005
# When no row could be sampled anyway. Short, since a request may arrive meanwhile.
_IDLE_WAIT_S = 0.02


class Masks:
    """Create it before the pass is launched, and `collect` after."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._rows = {
            row: (chunk.guide, chunk) for row, chunk in enumerate(chunks) if chunk.guide and chunk.samples
        }
        self._all_guided = len(self._rows) == len(chunks)
        deepest = dict(self._rows.values())  # a sequence's drafts follow its decode
        # A job that was already late for an earlier pass is not waited for.
        self._jobs = [g.job for g, c in deepest.items() if g.prepare(c.output, c.guessed) and g.job]

    def collect(self, device: Device) -> dict[int, bytes | None]:
        """For each guided row its mask, or None if the device has finished before it."""
        if self._jobs:
            finished = device.mark()
            while wait(self._jobs, _POLL_S).not_done and not finished.query():
                pass
        masks = self._ready()
        if self._all_guided and not any(masks.values()):
            wait({guide.job for guide, _ in self._rows.values() if guide.job}, _IDLE_WAIT_S, FIRST_COMPLETED)
            masks = self._ready()
        return masks

    def _ready(self) -> dict[int, bytes | None]:
        return {row: guide.mask(chunk.output, chunk.guessed) for row, (guide, chunk) in self._rows.items()}
