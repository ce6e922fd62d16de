"""For benchmarks only: makes synthetic weights accept drafts as real ones did, which changes the output.

Run as a module, it shows how many tokens a pass would give with chains and with small trees of drafts.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.core.events import Token
from engine.core.plan import Plan
from engine.core.step import Step, StepResult
from engine.planning.summary import summarise
from engine.speculation.proposer import Proposer
from engine.speculation.speculator import Speculator

RECORD = Path(__file__).with_name("agreement.json")
"""`acceptance.py` writes this file, and describes its marks."""


def greedy_records() -> list[dict[str, Any]]:
    return [record for record in json.loads(RECORD.read_text()) if record["temperature"] == 0]


def recorded(bits: float) -> tuple[float, str]:
    """Returns the width and all the marks of the widest greedy record that has at most so many bits."""
    records = [record for record in greedy_records() if record["bits"] <= bits]
    widest = max(records, key=lambda record: record["bits"])
    return widest["bits"], "".join(widest["replies"])


class ReplayingSpeculator(Speculator):
    """Drafts and verifies as usual. Then it makes each sample match its draft or not, as the marks say."""

    def __init__(self, proposer: Proposer, marks: str) -> None:
        super().__init__(proposer)
        self._marks = marks

    @classmethod
    def as_recorded(cls, proposer: Proposer) -> Speculator:
        """Uses the record for the width of the level's draft. Only drafts from planes have records."""
        level = proposer.level
        if level.speculation is None or level.speculation.source != "planes":
            return Speculator(proposer)
        draft_bits = summarise(Plan(levels=(level,)))["speculation"]["draft_bits"]
        _, marks = recorded(draft_bits)
        return cls(proposer, marks)

    def verify(self, step: Step, result: StepResult) -> StepResult:
        rows = list(result.tokens)
        first_row = 0
        for chunk in step.chunks:
            draft = self.drafts.get(chunk.request.id)
            if draft is None:
                first_row += 1
                continue
            num_rows = 1 + draft.num_to_verify
            # A request's seed says where in the record it starts.
            first_mark = chunk.request.seed + len(chunk.output)
            for index, token in enumerate(draft.tokens[:num_rows]):
                is_accepted = self._marks[(first_mark + index) % len(self._marks)] == "."
                # Flipping the lowest bit gives a different token, which rejects the draft.
                sampled_token = token if is_accepted else token ^ 1
                rows[first_row + index] = [Token(sampled_token)]
            first_row += num_rows
        return super().verify(step, replace(result, tokens=rows))


def tokens_per_pass(marks: str, draft_length: int, second_choices: bool = False) -> float:
    """With `second_choices`, each draft token has its runner-up beside it, as a leaf of a tree."""
    position = 0
    num_passes = 0
    while position < len(marks):
        draft = marks[position : position + draft_length]
        rejected = draft.lstrip(".")
        position += len(draft) - len(rejected) + 1
        if second_choices and rejected.startswith("2"):
            position += 1
        num_passes += 1
    return position / num_passes


def main() -> None:
    for record in greedy_records():
        marks = "".join(record["replies"])
        chain = tokens_per_pass(marks, record["depth"])
        tree = tokens_per_pass(marks, record["depth"], second_choices=True)
        print(f"{record['bits']} bits: {chain:.2f} tokens a pass as a chain, {tree:.2f} with second choices")


if __name__ == "__main__":
    main()
