"""Chooses how many tokens to draft and to verify, from measured acceptance and measured times.

A row is one row of the target's logits. Every chunk takes one, and so does each draft token.
"""

from collections.abc import Sequence
from itertools import accumulate, product
from math import ceil, inf, log, prod
from typing import NamedTuple

from engine.core.capacity import NEGLIGIBLE_SLOWDOWN
from engine.core.plan import MAX_DRAFT_TOKENS, Level
from engine.core.step import Step
from engine.planning.cost import predicted_costs
from engine.planning.decode_estimate import expected_tokens
from engine.planning.meter import CostMeter
from engine.speculation.draft import Draft

# The target's pass takes this fraction longer if draft passes run beside it.
_OVERLAP_SLOWDOWN = 0.05
# This fraction of the target's pass is assumed to be free for the draft passes beside it.
_OVERLAP_FREE_FRACTION = 0.5
# A draft token is not verified if its chance of being accepted is lower than this.
_MIN_ACCEPTANCE_CHANCE = 0.02
# While drafting does not pay, this fraction of the time goes to draft passes that would show a change.
_PROBING_FRACTION = 0.02


class _Candidate(NamedTuple):
    """A draft token that could be verified."""

    acceptance_chance: float
    draft: Draft


class DraftLengthPolicy:
    def __init__(self, level: Level) -> None:
        assert level.speculation is not None
        costs = predicted_costs(level)
        self.target_costs = CostMeter(costs)
        self.draft_costs = CostMeter(predicted_costs(level.draft) if level.draft else costs)
        self.overlaps_drafting = False
        """Whether to keep drafting during the target's pass in this step.

        If so, each draft's last token is not verified, or both passes would write its KV.
        """
        self._can_overlap_drafting = level.speculation.can_overlap_drafting
        self._max_rows = level.speculation.max_verified_rows
        self._fixed_length = level.speculation.num_draft_tokens
        self._max_length = self._fixed_length or MAX_DRAFT_TOKENS
        self._time_without_drafts_s = 0.0

    def num_spare_rows(self, step: Step) -> int:
        return self._max_rows - len(step.chunks)

    def choose_num_passes(self, step: Step, drafts: Sequence[Draft]) -> int:
        """Returns how many draft passes to run before the target's pass, and sets `overlaps_drafting`."""
        max_length = min(ceil(self.num_spare_rows(step) / len(drafts)), self._max_length)
        num_missing = max(
            min(max_length, draft.chunk.num_lookahead_slots) - len(draft.tokens) for draft in drafts
        )
        if self._fixed_length:
            self.overlaps_drafting = self._can_overlap_drafting
            return max(num_missing + 1 if self.overlaps_drafting else num_missing, 0)

        # Overlapped drafting needs one token more than is verified.
        pass_counts = range(max(num_missing, 0) + 2)
        overlap_options = (False, True) if self._can_overlap_drafting else (False,)
        num_passes, self.overlaps_drafting = max(
            product(pass_counts, overlap_options),
            key=lambda choice: self._score_drafting(step, drafts, max_length, *choice),
        )
        if num_passes or self._is_time_to_probe(step, len(drafts)):
            self._time_without_drafts_s = 0
            return max(num_passes, 1)
        return 0

    def choose_num_to_verify(self, step: Step, drafts: Sequence[Draft], spent_s: float) -> None:
        """Sets each draft's `num_to_verify`. `spent_s` is the time that this step has taken so far.

        The spare rows go to the tokens that are likeliest to be accepted, as far as that pays.
        """
        num_spare_rows = self.num_spare_rows(step)
        candidates = []
        for draft in drafts:
            chance = 1.0
            for _ in range(min(self._num_verifiable(draft, 0, self.overlaps_drafting), num_spare_rows)):
                chance *= draft.acceptance_rate
                if chance < _MIN_ACCEPTANCE_CHANCE and not self._fixed_length:
                    break
                candidates.append(_Candidate(chance, draft))
        candidates.sort(key=lambda candidate: -candidate.acceptance_chance)
        del candidates[num_spare_rows:]

        if candidates and not self._fixed_length:
            del candidates[self._best_num_rows(step, candidates, spent_s) :]
        for candidate in candidates:
            candidate.draft.num_to_verify += 1

    def _best_num_rows(self, step: Step, candidates: list[_Candidate], spent_s: float) -> int:
        # A pass of up to 64 rows is padded to a power of two, so only the counts that fill one are
        # compared. Larger passes are not padded, but these counts are close enough for them too.
        full_counts = {2**power - len(step.chunks) for power in range(self._max_rows.bit_length())}
        counts = [0]
        for count in sorted({len(candidates), *full_counts}):
            if 0 < count <= len(candidates) and self._meets_time_limit(step, count, spent_s=spent_s):
                counts.append(count)
        gained_tokens = [0, *accumulate(candidate.acceptance_chance for candidate in candidates)]
        return max(counts, key=lambda count: self._score(step, gained_tokens[count], count, spent_s))

    def _score_drafting(
        self, step: Step, drafts: Sequence[Draft], max_length: int, num_passes: int, overlaps_drafting: bool
    ) -> float:
        draft_pass_s = self.draft_costs.costs.time_s(len(drafts))
        drafting_s = num_passes * draft_pass_s
        lengths = {
            draft: min(self._num_verifiable(draft, num_passes, overlaps_drafting), max_length)
            for draft in drafts
        }
        num_rows = sum(lengths.values())
        if not self._meets_time_limit(step, num_rows, planned_drafting_s=drafting_s):
            return -inf

        if overlaps_drafting:
            # Overlapped drafting saves the next step's drafting, but only if every token is accepted.
            target_pass_s = self.target_costs.costs.time_s(step.num_tokens)
            chance = prod(draft.acceptance_rate ** (length + 1) for draft, length in lengths.items())
            saved_s = min(num_rows / len(drafts) * draft_pass_s, _OVERLAP_FREE_FRACTION * target_pass_s)
            drafting_s += _OVERLAP_SLOWDOWN * target_pass_s - chance * saved_s
        gained_tokens = sum(
            expected_tokens(draft.acceptance_rate, length) - 1 for draft, length in lengths.items()
        )
        return self._score(step, gained_tokens, num_rows, drafting_s)

    def _score(self, step: Step, gained_tokens: float, num_rows: int, drafting_s: float) -> float:
        """Returns about the sum of the logarithms of the sequences' speeds.

        The first term is the tokens that the decodes gain, as if all gained equally. The second is
        the step's time, which slows every chunk, so that delaying a prompt counts too.
        """
        step_s = drafting_s + self.target_costs.costs.time_s(step.num_tokens + num_rows)
        return step.num_decodes * log(step.num_decodes + gained_tokens) - len(step.chunks) * log(step_s)

    def _is_time_to_probe(self, step: Step, num_drafts: int) -> bool:
        """Counts a step without drafting. Returns whether there were enough to pay for one draft pass."""
        self._time_without_drafts_s += self.target_costs.costs.time_s(step.num_tokens)
        draft_pass_s = self.draft_costs.costs.time_s(num_drafts)
        is_due = _PROBING_FRACTION * self._time_without_drafts_s > draft_pass_s
        return is_due and self._meets_time_limit(step, num_rows=0, planned_drafting_s=draft_pass_s)

    def _num_verifiable(self, draft: Draft, num_passes: int, overlaps_drafting: bool) -> int:
        """Returns how many of a draft's tokens could be verified after so many more draft passes."""
        if draft.is_finished:
            # Nothing is sampled after the last token, so it needs no row.
            num_tokens = len(draft.tokens) - 1
        elif overlaps_drafting:
            num_tokens = len(draft.tokens) + num_passes - 1
        else:
            num_tokens = len(draft.tokens) + num_passes
        return max(min(num_tokens, draft.chunk.num_lookahead_slots, self._max_length), 0)

    def _meets_time_limit(
        self, step: Step, num_rows: int, planned_drafting_s: float = 0, spent_s: float = 0
    ) -> bool:
        """Whether the draft passes still to run, and then the target's pass, fit in the step's time limit.

        The time already spent shortens the limit, but a negligible slowdown is always allowed.
        """
        if step.max_step_s is None:
            return True
        costs = self.target_costs.costs
        allowed_s = max(step.max_step_s - spent_s, NEGLIGIBLE_SLOWDOWN * costs.time_s(step.num_tokens))
        return planned_drafting_s + costs.time_s(step.num_tokens + num_rows) <= allowed_s
