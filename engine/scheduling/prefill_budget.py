"""How prompts share the tokens of a pass, so that a long one neither starves nor holds up short ones."""

from engine.scheduling.sequence import Sequence


def share_pass(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    """Half goes to the oldest prompt, which is the first, and the rest to those nearest their end.

    A prompt whose next block an older one is about to compute waits to take it from the cache, unless the
    pass has room to finish it anyway.
    """
    leaders: list[Sequence] = []
    followers: list[Sequence] = []
    claimed: set[object] = set()
    for sequence in prompts:
        digest = sequence.awaited()
        (followers if digest in claimed else leaders).append(sequence)
        claimed.add(digest)

    oldest = leaders[0]
    counts = {oldest: min(oldest.pending, (budget + 1) // 2)}
    budget -= counts[oldest]
    for sequence in sorted(leaders, key=lambda each: each.pending):
        if more := min(sequence.pending - counts.get(sequence, 0), budget):
            counts[sequence] = counts.get(sequence, 0) + more
            budget -= more
    for sequence in followers:
        if sequence.pending <= budget:
            counts[sequence] = sequence.pending
            budget -= sequence.pending
    return counts
