"""How many tokens to draft and verify, from measured acceptance and measured times."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import inf, log, prod

from engine.core.capacity import FREE_STRETCH
from engine.core.plan import MAX_DRAFT_TOKENS, Level
from engine.core.step import Step
from engine.planning.cost import predicted_costs
from engine.planning.decode_estimate import expected_tokens
from engine.planning.meter import CostMeter
from engine.runner.guess import Draft

# What a pass loses by sharing the device with draft steps.
_OVERLAP_STRETCH = 0.05
_MIN_CHANCE = 0.02
# While drafting does not pay, this share of the time goes to single steps that would show a change.
_PROBING_SHARE = 0.02


class DraftLengthPolicy:
    def __init__(self, plan: Level) -> None:
        assert plan.speculation is not None
        costs = predicted_costs(plan)
        self.passes = CostMeter(costs)
        self.draft_steps = CostMeter(predicted_costs(plan.draft) if plan.draft else costs)
        self.overlaps = False
        """Whether to draft during this step's pass. A guess must then reach a token beyond what the pass
        verifies, or both would write one slot of KV."""
        self._may_overlap = plan.speculation.drafts_while_verifying
        self._rows = plan.speculation.max_verified_rows
        self._fixed = plan.speculation.num_draft_tokens
        self._undrafted_s = 0.0

    def steps(self, step: Step, guesses: Sequence[Draft]) -> int:
        """How many draft steps to run before this step's pass. Also decides `overlaps`."""
        most = min(-(-self._spare_rows(step) // len(guesses)), self._fixed or MAX_DRAFT_TOKENS)
        needed = max(min(most, each.chunk.room) - len(each.tokens) for each in guesses)
        if self._fixed:
            self.overlaps = self._may_overlap
            return max(needed + int(self.overlaps), 0)
        step_s = self.draft_steps.costs.time_s(len(guesses))
        pass_s = self.passes.costs.time_s(step.token_count)

        def worth(count: int, overlaps: bool) -> float:
            runs = [(each.acceptance, min(self._verifiable(each, count, overlaps), most)) for each in guesses]
            gain = sum(expected_tokens(acceptance, depth) - 1 for acceptance, depth in runs)
            rows, drafting_s = sum(depth for _, depth in runs), count * step_s
            if self._misses_target(step, rows, drafting_s, 0):
                return -inf
            if overlaps:
                # The next step is spared its drafting only if this pass accepts everything.
                chance = prod(acceptance ** (depth + 1) for acceptance, depth in runs)
                drafting_s += _OVERLAP_STRETCH * pass_s - chance * min(rows / len(runs) * step_s, pass_s / 2)
            return self._worth(step, gain, rows, drafting_s)

        choices = product(range(max(needed, 0) + 2), (False, True) if self._may_overlap else (False,))
        count, self.overlaps = max(choices, key=lambda choice: worth(*choice))
        self._undrafted_s = 0 if count else self._undrafted_s + pass_s
        if _PROBING_SHARE * self._undrafted_s > step_s and not self._misses_target(step, 0, step_s, 0):
            count, self._undrafted_s = 1, 0
        return count

    def choose_verified(self, step: Step, guesses: Sequence[Draft], drafted_s: float) -> None:
        """Give the pass's spare rows to the tokens likeliest to be accepted, as far as they pay for them."""
        spare_rows, rows = self._spare_rows(step), list[tuple[float, Draft]]()
        for guess in guesses:
            chance = 1.0
            for _ in range(min(self._verifiable(guess, 0, self.overlaps), spare_rows)):
                chance *= guess.acceptance
                if chance < _MIN_CHANCE and not self._fixed:
                    break
                rows.append((chance, guess))
        rows = sorted(rows, key=lambda row: -row[0])[:spare_rows]
        count = len(rows)
        if rows and not self._fixed:
            # Passes are padded to a power of two, so only those sizes need be weighed.
            sizes = {count, *(2**n - len(step.chunks) for n in range(self._rows.bit_length()))}
            counts = [
                n for n in sorted(sizes) if 0 < n <= count and not self._misses_target(step, n, 0, drafted_s)
            ]
            gains = [0, *accumulate(chance for chance, _ in rows)]
            count = max([0, *counts], key=lambda n: self._worth(step, gains[n], n, drafted_s))
        for _, guess in rows[:count]:
            guess.verified += 1

    def _spare_rows(self, step: Step) -> int:
        return self._rows - len(step.chunks)

    def _verifiable(self, guess: Draft, steps: int, overlaps: bool) -> int:
        """After so many more draft steps. Nothing follows a closed guess, so its last token needs no row."""
        tokens = len(guess.tokens) - 1 if guess.closed else len(guess.tokens) + steps - int(overlaps)
        return max(min(tokens, guess.chunk.room, self._fixed or MAX_DRAFT_TOKENS), 0)

    def _worth(self, step: Step, gained_tokens: float, rows: int, drafting_s: float) -> float:
        """The sum of the logarithms of the sequences' speeds, so that delaying a prompt counts too."""
        step_s = drafting_s + self.passes.costs.time_s(step.token_count + rows)
        return step.decodes * log(step.decodes + gained_tokens) - len(step.chunks) * log(step_s)

    def _misses_target(self, step: Step, rows: int, drafting_s: float, spent_s: float) -> bool:
        if step.target_s is None:
            return False
        time_s, tokens = self.passes.costs.time_s, step.token_count
        return drafting_s + time_s(tokens + rows) > max(
            step.target_s - spent_s, FREE_STRETCH * time_s(tokens)
        )
