"""How many tokens to draft and verify, from measured acceptance and measured times."""

from collections.abc import Sequence
from itertools import accumulate
from math import inf, log

from engine.core.plan import MOST_DRAFT_TOKENS, Plan
from engine.core.step import Step
from engine.planning.meter import CostMeter
from engine.planning.outlook import expected_tokens
from engine.runner.guess import Guess

# A pass that takes up to this much longer than it would without drafts never counts as missing a target.
_FREE_STRETCH = 1.1
_LEAST_CHANCE = 0.02


class Depths:
    def __init__(self, plan: Plan) -> None:
        assert plan.speculation is not None
        self.passes = CostMeter(plan)
        self.draft_steps = CostMeter(plan.draft or plan)
        self._rows = plan.logit_rows
        self._fixed = plan.speculation.depth
        # To draft during a pass, a guess must reach beyond it. Else both would write one slot of KV.
        self._held_back = int(plan.speculation.overlaps)

    def steps(self, step: Step, guesses: Sequence[Guess]) -> int:
        """How many draft steps to run before this step's pass."""
        most = min(-(-self._spare_rows(step) // len(guesses)), self._fixed or MOST_DRAFT_TOKENS)
        needed = max(min(most, each.chunk.room) + self._held_back - len(each.tokens) for each in guesses)
        if most == 0 or needed <= 0:
            return 0
        if self._fixed:
            return needed
        step_s = self.draft_steps.costs.time_s(len(guesses))

        def worth(count: int) -> float:
            depths = [min(self._verifiable(each, count), most) for each in guesses]
            gain = sum(
                expected_tokens(each.acceptance, n) - 1 for each, n in zip(guesses, depths, strict=True)
            )
            return self._worth(step, gain, sum(depths), 0, count * step_s)

        return max(range(needed + 1), key=worth)

    def choose_verified(self, step: Step, guesses: Sequence[Guess], drafted_s: float) -> None:
        """Give the pass's spare rows to the tokens likeliest to be accepted, as far as they pay for them."""
        spare_rows, rows = self._spare_rows(step), list[tuple[float, Guess]]()
        for guess in guesses:
            chance = 1.0
            for _ in range(min(self._verifiable(guess, 0), spare_rows)):
                chance *= guess.acceptance
                if chance < _LEAST_CHANCE and not self._fixed:
                    break
                rows.append((chance, guess))
        if not rows:
            return
        rows = sorted(rows, key=lambda row: -row[0])[:spare_rows]
        count = len(rows)
        if not self._fixed:
            # Passes are padded to a power of two, so only those sizes need be weighed.
            sizes = {0, count, *(2**n - len(step.chunks) for n in range(self._rows.bit_length()))}
            gains = [0, *accumulate(chance for chance, _ in rows)]
            counts = sorted(n for n in sizes if 0 <= n <= count)
            count = max(counts, key=lambda n: self._worth(step, gains[n], n, drafted_s, 0))
        for _, guess in rows[:count]:
            guess.verified += 1

    def _spare_rows(self, step: Step) -> int:
        return self._rows - len(step.chunks)

    def _verifiable(self, guess: Guess, more_tokens: int) -> int:
        tokens = len(guess.tokens) - 1 if guess.closed else len(guess.tokens) + more_tokens - self._held_back
        return max(min(tokens, guess.chunk.room, self._fixed or MOST_DRAFT_TOKENS), 0)

    def _worth(self, step: Step, gained_tokens: float, rows: int, spent_s: float, drafting_s: float) -> float:
        """The sum of the logarithms of the sequences' speeds, so that delaying a prompt counts too."""
        time_s, tokens, decodes = self.passes.costs.time_s, step.token_count, step.decodes
        step_s = spent_s + drafting_s + time_s(tokens + rows)
        if step.most_s is not None and step_s > max(step.most_s, spent_s + _FREE_STRETCH * time_s(tokens)):
            return -inf
        return decodes * log(decodes + gained_tokens) - len(step.chunks) * log(step_s)
