"""Predicts decode speed with speculation, before any acceptance rate has been measured."""

from dataclasses import dataclass
from math import sqrt

from engine.core.plan import MAX_DRAFT_TOKENS, DraftPlan, Level, Speculation
from engine.planning.cost import PassLoad, decode_time_s, pass_and_compute_times_s

# How often a draft model is assumed to pick another token than the target model.
_DRAFT_MODEL_MISS_RATE = 0.2
# What sampling and the host add to each forward pass of a draft.
_DRAFT_PASS_OVERHEAD_S = 0.3e-3
# Speed rises with the draft's length and then falls, with small bumps. The search for the best
# length stops this many tokens after the best so far.
_MAX_TOKENS_PAST_BEST = 3


@dataclass(frozen=True, slots=True)
class DecodeEstimate:
    tokens_per_s: float
    """For all streams together."""
    num_draft_tokens: int
    """How many tokens are drafted for each stream before a pass."""
    tokens_per_pass: float
    """How many tokens each stream gains from a pass."""


def expected_acceptance(speculation: Speculation) -> float:
    """Returns the chance that a draft token is accepted, if those before it were."""
    draft = speculation.draft
    if draft is None:
        # Whether text repeats cannot be foreseen, so n-grams count for nothing.
        return 0
    if draft.is_separate_model:
        return 1 - _DRAFT_MODEL_MISS_RATE
    # Misses follow the size of the draft's error, to which each matrix adds its variance.
    variance = sum(tile.num_weights * tile.format.draft_miss_rate**2 for tile in draft.tiles)
    num_weights = sum(tile.num_weights for tile in draft.tiles)
    return 1 - sqrt(variance / num_weights)


def expected_tokens(acceptance: float, num_draft_tokens: int) -> float:
    """Returns what a pass yields: the draft tokens that are accepted, and the model's own next."""
    if acceptance >= 1:
        return num_draft_tokens + 1
    return (1 - acceptance ** (num_draft_tokens + 1)) / (1 - acceptance)


def estimate_decode(level: Level, num_streams: int, context_tokens: int = 0) -> DecodeEstimate:
    """Returns the steady decode speed at the best draft length, or at the one that was set."""
    without_drafts = DecodeEstimate(
        tokens_per_s=num_streams / decode_time_s(level, num_streams, context_tokens),
        num_draft_tokens=0,
        tokens_per_pass=1,
    )
    speculation = level.speculation
    if speculation is None or speculation.draft is None or num_streams > speculation.draft.max_sequences:
        return without_drafts

    estimator = _DraftingEstimator(level, speculation, speculation.draft, num_streams, context_tokens)
    max_draft_tokens = min(speculation.max_verified_rows // num_streams - 1, MAX_DRAFT_TOKENS)
    if speculation.num_draft_tokens is not None:
        if max_draft_tokens <= 0:
            return without_drafts
        return estimator.estimate(min(speculation.num_draft_tokens, max_draft_tokens))

    # A draft model runs after every pass to keep its KV current, even if it proposes nothing.
    best = estimator.estimate(0) if speculation.draft.is_separate_model else without_drafts
    for num_draft_tokens in range(1, max_draft_tokens + 1):
        if num_draft_tokens > best.num_draft_tokens + _MAX_TOKENS_PAST_BEST:
            break
        estimate = estimator.estimate(num_draft_tokens)
        if estimate.tokens_per_s > best.tokens_per_s:
            best = estimate
    return best


class _DraftingEstimator:
    """Predicts one load's decode speed at any draft length."""

    def __init__(
        self, level: Level, speculation: Speculation, draft: DraftPlan, num_streams: int, context_tokens: int
    ) -> None:
        self._level = level
        self._num_streams = num_streams
        self._context_tokens = context_tokens
        self._can_overlap_drafting = speculation.can_overlap_drafting
        self._is_separate_model = draft.is_separate_model
        self._acceptance = expected_acceptance(speculation)
        self._draft_pass_s = decode_time_s(draft, num_streams, context_tokens) + _DRAFT_PASS_OVERHEAD_S

    def estimate(self, num_draft_tokens: int) -> DecodeEstimate:
        load = PassLoad(
            num_streams=self._num_streams,
            context_tokens=self._context_tokens,
            num_draft_tokens=num_draft_tokens,
        )
        pass_s, compute_s = pass_and_compute_times_s(self._level, load)

        num_draft_passes = float(num_draft_tokens)
        if self._can_overlap_drafting:
            idle_s = pass_s - compute_s
            num_overlapped_passes = min(idle_s // self._draft_pass_s, num_draft_tokens + 1)
            # The tokens that were drafted during the last pass count only if it accepted everything.
            all_accepted = self._acceptance**load.num_decode_tokens
            num_draft_passes += 1 - num_overlapped_passes * all_accepted
        elif self._is_separate_model:
            num_draft_passes += 1

        tokens_per_pass = expected_tokens(self._acceptance, num_draft_tokens)
        round_s = pass_s + num_draft_passes * self._draft_pass_s
        return DecodeEstimate(
            tokens_per_s=self._num_streams * tokens_per_pass / round_s,
            num_draft_tokens=num_draft_tokens,
            tokens_per_pass=tokens_per_pass,
        )
