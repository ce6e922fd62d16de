"""The grammar masks of a pass's rows, made while the device computes their logits."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from time import perf_counter

from torch import Tensor

from engine.core.step import Chunk
from engine.device.base import Device, Work
from engine.grammar.matcher import MaskWorkers

# Waiting ends at this share of the last pass's time, so that sampling is queued before the device is idle.
_PATIENCE = 0.6
_POLL_S = 0.002
# When no row could be sampled anyway. Short, since a request may arrive meanwhile.
_IDLE_WAIT_S = 0.02


def run_with_masks(
    device: Device,
    forward: Callable[[Sequence[Chunk], Work], Tensor],
    chunks: Sequence[Chunk],
    meanwhile: Work,
    last_pass_s: float,
) -> tuple[Tensor, dict[int, bytes | None]]:
    """The logits, and for each row under a grammar its mask, or None if that is late."""
    rows = {row: (chunk.guide, chunk) for row, chunk in enumerate(chunks) if chunk.guide and chunk.samples}
    if not rows:
        return forward(chunks, meanwhile), {}
    deepest, crew = dict(rows.values()), MaskWorkers()  # a sequence's drafts follow its decode

    def begin() -> None:
        crew.begin([guide for guide, last in deepest.items() if guide.prepare(last.output, last.guessed)])
        meanwhile()

    def ready() -> dict[int, bytes | None]:
        return {row: guide.mask(chunk.output, chunk.guessed) for row, (guide, chunk) in rows.items()}

    deadline_s = perf_counter() + _PATIENCE * last_pass_s
    logits, finished = forward(chunks, begin), device.record_event()
    while (left_s := deadline_s - perf_counter()) > 0 and not finished.query():
        if not wait(crew.jobs, min(left_s, _POLL_S)).not_done:
            break
    crew.spread()
    masks = ready()
    if len(rows) == len(chunks) and not any(masks.values()):
        wait({guide.job for guide in deepest if guide.job}, _IDLE_WAIT_S, FIRST_COMPLETED)
        masks = ready()
    return logits, masks
