"""What speculation is expected to yield, before anything has been measured."""

from dataclasses import dataclass
from math import sqrt

from engine.core.plan import MAX_DRAFT_TOKENS, Level, Speculation
from engine.planning.cost import pass_time_s, tile_times_s

# How often a draft picks another token than the model, by the bits that it reads; see docs/speculation.md.
_PLANE_MISSES = {8: 0.03, 7: 0.07, 6: 0.15}
_DRAFT_MODEL_MISSES = 0.2


@dataclass(frozen=True, slots=True)
class DecodeEstimate:
    tokens_per_s: float
    depth: int
    tokens_per_pass: float
    """For each stream."""


def expected_acceptance(speculation: Speculation) -> float:
    """Whether text repeats cannot be foreseen, so n-grams count for nothing."""
    if speculation.draft is None:
        return 0
    if speculation.source == "draft":
        return 1 - _DRAFT_MODEL_MISSES
    # Misses follow the size of the draft's error, to which each matrix adds its variance.
    tiles = [tile for tile in speculation.draft.tiles if tile.packed]
    variance = sum(tile.weights * _PLANE_MISSES[tile.bits] ** 2 for tile in tiles)
    return 1 - sqrt(variance / sum(tile.weights for tile in speculation.draft.tiles))


def expected_tokens(acceptance: float, depth: int) -> float:
    """From a pass that verifies `depth` drafted tokens: those accepted, and the model's own next."""
    return depth + 1 if acceptance >= 1 else (1 - acceptance ** (depth + 1)) / (1 - acceptance)


def estimate_decode(plan: Level, streams: int, context: int) -> DecodeEstimate:
    """The steady speed at the best depth, or at the one that was set."""
    plain = DecodeEstimate(streams / pass_time_s(plan, streams, context), 0, 1)
    speculation = plan.speculation
    if speculation is None or speculation.draft is None or streams > speculation.draft.max_sequences:
        return plain
    acceptance, step_s = expected_acceptance(speculation), pass_time_s(speculation.draft, streams, context)

    def at(depth: int) -> DecodeEstimate:
        pass_s, steps = pass_time_s(plan, streams, context, depth=depth), float(depth)
        if speculation.drafts_while_verifying:
            # Steps drafted during the last pass count if that pass accepted everything.
            ahead = (pass_s - sum(tile_times_s(plan, streams, context, depth=depth))) // step_s
            steps += 1 - min(ahead, depth + 1) * acceptance ** (streams * (depth + 1))
        elif speculation.source == "draft":
            steps += 1  # a draft model follows every pass
        tokens = expected_tokens(acceptance, depth)
        return DecodeEstimate(streams * tokens / (pass_s + steps * step_s), depth, tokens)

    most = min(max(speculation.max_verified_rows // streams - 1, 0), MAX_DRAFT_TOKENS)
    if speculation.num_draft_tokens is not None:
        return at(min(speculation.num_draft_tokens, most)) if most else plain
    return max(
        [plain if speculation.source == "planes" else at(0), *map(at, range(1, most + 1))],
        key=lambda each: each.tokens_per_s,
    )
