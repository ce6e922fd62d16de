"""Makes synthetic weights accept drafts as real ones did. For benchmarks only: it changes the replies.

Run as a module, it plays the record through chains and through small trees.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from engine.core.events import PassTimes, Token
from engine.core.plan import Level, Plan
from engine.core.step import Step, StepResult
from engine.planning.summary import summarise
from engine.runner.drafter import Drafter
from engine.runner.speculator import Sampled, Speculator

RECORD = Path(__file__).with_name("agreement.json")


def recorded(bits: float) -> tuple[float, str]:
    """The widest greedy record within so many bits: its width, and the marks of all its replies."""
    rows = [row for row in json.loads(RECORD.read_text()) if row["temperature"] == 0 and row["bits"] <= bits]
    widest = max(rows, key=lambda row: row["bits"])
    return widest["bits"], "".join(widest["replies"])


class Replayed(Speculator):
    """Drafts and verifies as ever. Then each sample is made to equal its guess or not, as the record says."""

    def __init__(self, plan: Level, drafter: Drafter | None, marks: str) -> None:
        super().__init__(plan, drafter)
        self._marks = marks

    @classmethod
    def as_recorded(cls, plan: Level, drafter: Drafter | None) -> Speculator:
        """With the record for the width of the plan's draft. Drafts from elsewhere have no record."""
        if plan.speculation is None or plan.speculation.source != "planes":
            return Speculator(plan, drafter)
        return cls(plan, drafter, recorded(summarise(Plan(levels=(plan,)))["speculation"]["draft_bits"])[1])

    def settle(self, step: Step, sampled: Sequence[Sampled], times: PassTimes) -> StepResult:
        rows, first = list(sampled), 0
        for chunk in step.chunks:
            guess = self.guesses.get(chunk.request.id)
            count = 1 + (guess.verified if guess else 0)
            for index, token in enumerate(guess.tokens[:count] if guess else ()):
                # A request's seed says where in the record it starts.
                mark = self._marks[(chunk.request.seed + len(chunk.output) + index) % len(self._marks)]
                rows[first + index] = [Token(token if mark == "." else token ^ 1)]
            first += count
        return super().settle(step, rows, times)


def tokens_per_pass(marks: str, depth: int, second_choices: bool = False) -> float:
    """For chains of this depth. With `second_choices`, each token has its runner-up beside it as a leaf."""
    position = passes = 0
    while position < len(marks):
        run = marks[position : position + depth]
        accepted = len(run) - len(run.lstrip("."))
        position += accepted + 1 + (second_choices and run[accepted : accepted + 1] == "2")
        passes += 1
    return position / passes


if __name__ == "__main__":
    for row in json.loads(RECORD.read_text()):
        if row["temperature"] == 0:
            chain, tree = (
                tokens_per_pass("".join(row["replies"]), row["depth"], each) for each in (False, True)
            )
            print(f"{row['bits']} bits: {chain:.2f} tokens a pass as a chain, {tree:.2f} with second choices")
