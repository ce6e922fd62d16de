"""Chooses which nodes to expand and which to verify, from their chances and from measured times.

A row is one row of the target's logits. Every chunk takes one, and so does each verified draft token.
The tokens that a pass gains, on average, are the sum of the verified nodes' chances. So the likeliest
nodes always come first, and the only question is how many are worth their time.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import log
from typing import NamedTuple

from engine.core.capacity import NEGLIGIBLE_SLOWDOWN
from engine.core.plan import MAX_TREE_DEPTH, ROWS_PER_FIXED_DRAFT_TOKEN, Level
from engine.core.step import Step
from engine.planning.cost import predicted_costs
from engine.planning.meter import CostMeter
from engine.speculation.draft import Draft, Node

MIN_CHANCE = 0.003
"""A draft token with a lower chance than this is not worth a row."""
# A node is expanded only if its chance is at least this, divided by the rows that its sequence can have.
# About so many nodes then qualify as fit in those rows.
_CHANCE_TIMES_ROWS = 2
_MAX_MIN_CHANCE = 0.3
# This fraction of a tree's slots is kept for leaves, which are verified but not expanded.
_LEAF_FRACTION = 0.2
# Drafting during the target's pass stops once a draft pass would gain each sequence fewer tokens than this.
_MIN_OVERLAPPED_GAIN = 0.15
# While drafting does not pay, this fraction of the time goes to draft passes that would show a change.
_PROBING_FRACTION = 0.02


class Choice(NamedTuple):
    draft: Draft
    node: Node


class DraftSizePolicy:
    def __init__(self, level: Level) -> None:
        assert level.speculation is not None
        costs = predicted_costs(level)
        self.target_costs = CostMeter(costs)
        self.draft_costs = CostMeter(predicted_costs(level.draft) if level.draft else costs)
        self.fixed_depth = level.speculation.num_draft_tokens
        self._max_rows = level.speculation.max_verified_rows
        self._max_draft_rows = level.draft.num_logit_rows if level.draft else 0
        self._max_depth = self.fixed_depth or MAX_TREE_DEPTH
        # A separate model must compute every verified node, to keep its own KV. It adds one leaf at the end.
        self._max_leaves = 1 if level.draft and level.draft.is_separate_model else self._max_rows
        self._time_without_drafts_s = 0.0

    def num_spare_rows(self, step: Step) -> int:
        return self._max_rows - len(step.chunks)

    def choose_to_expand(
        self, step: Step, drafts: Sequence[Draft], num_passes: int, spent_s: float
    ) -> list[Choice]:
        """Returns the rows of the next draft pass, or none if the target's pass should come now.

        `num_passes` draft passes have run in this step, and have taken `spent_s`.
        """
        rows_per_draft = self._rows_per_draft(step, len(drafts))
        min_chance = min(_CHANCE_TIMES_ROWS / rows_per_draft, _MAX_MIN_CHANCE)
        if self.fixed_depth:
            if num_passes >= min(self.fixed_depth, rows_per_draft):
                return []
            return self._expandable(
                drafts, min_chance, self._max_depth - 1, num_kept_slots=self.fixed_depth - num_passes
            )
        # Drafting would delay all those prompts for the sake of a few decodes.
        if step.num_prompts > 1:
            return []

        choices = self._expandable(drafts, min_chance, self._max_depth - 1)
        count = self._best_num_to_expand(step, drafts, choices, min_chance, spent_s)
        if not count and not num_passes and self._is_time_to_probe(step, len(choices)):
            count = len(choices)
        if count:
            self._time_without_drafts_s = 0
        return choices[:count]

    def choose_to_expand_during_pass(self, drafts: Sequence[Draft]) -> list[Choice]:
        """Returns the rows of a draft pass beside the target's. They help if the response comes that way."""
        choices = self._expandable(drafts, _MIN_OVERLAPPED_GAIN / 4, 2 * self._max_depth, num_kept_slots=0)
        # The target's pass is writing the root's KV.
        choices = [choice for choice in choices if choice.node.depth]
        gain = sum(choice.node.chance for choice in choices)
        return choices if gain >= _MIN_OVERLAPPED_GAIN * len(drafts) else []

    def choose_to_verify(self, step: Step, drafts: Sequence[Draft], spent_s: float) -> list[Choice]:
        """Returns the nodes that get the spare rows. No node comes before its parent."""
        choices = []
        for draft in drafts:
            choices += self._verifiable(draft, self._rows_per_draft(step, 1))
        choices = self._by_priority(choices, drafts)[: self.num_spare_rows(step)]
        if choices and not self.fixed_depth:
            del choices[self._best_num_to_verify(step, choices, spent_s) :]
        return choices

    def _rows_per_draft(self, step: Step, num_drafts: int) -> int:
        num_rows = max(self.num_spare_rows(step) // num_drafts, 1)
        return min(num_rows, ROWS_PER_FIXED_DRAFT_TOKEN * self.fixed_depth) if self.fixed_depth else num_rows

    def _expandable(
        self, drafts: Sequence[Draft], min_chance: float, max_depth: int, num_kept_slots: int | None = None
    ) -> list[Choice]:
        """Returns the nodes that have room in a draft pass and in their trees, likeliest first."""
        choices = []
        for draft in drafts:
            if draft.root.candidates is None:
                choices.append(Choice(draft, draft.root))
                continue
            nodes = [node for node in draft.nodes if node.candidates is None and node.chance >= min_chance]
            nodes.sort(key=lambda node: -node.chance)
            if self.fixed_depth and (tip := draft.likeliest_path()[-1]).candidates is None:
                nodes = [tip, *(node for node in nodes if node is not tip)]
            nodes = [node for node in nodes if node.depth <= max_depth and not draft.is_terminal(node)]

            num_kept = (
                int(_LEAF_FRACTION * draft.chunk.num_lookahead_slots)
                if num_kept_slots is None
                else num_kept_slots
            )
            # The likeliest path goes on until only one slot is left.
            num_slots = max(draft.num_free_slots - num_kept, min(draft.num_free_slots - 1, 1), 0)
            choices += [Choice(draft, node) for node in nodes[:num_slots]]
        return self._by_priority(choices, drafts)[: self._max_draft_rows]

    def _verifiable(self, draft: Draft, max_rows: int) -> list[Choice]:
        """Returns the draft's nodes that have a slot or can get one, likeliest first."""
        num_leaves = min(draft.num_free_slots, self._max_leaves)
        choices: list[Choice] = []
        for _, node in self._by_priority([Choice(draft, node) for node in draft.nodes], [draft]):
            if len(choices) == max_rows or (node.chance < MIN_CHANCE and not self.fixed_depth):
                break
            if node.depth > self._max_depth or draft.is_terminal(node):
                continue
            if not node.slots:
                if not num_leaves:
                    continue
                num_leaves -= 1
            choices.append(Choice(draft, node))
        return choices

    def _by_priority(self, choices: list[Choice], drafts: Sequence[Draft]) -> list[Choice]:
        """Puts the likeliest first. The sort is stable, so a parent stays before a child just as likely.

        A fixed depth promises each draft's likeliest path, however low its chance, so those paths lead.
        """
        promised = (
            {node for draft in drafts for node in draft.likeliest_path()} if self.fixed_depth else set()
        )
        return sorted(choices, key=lambda choice: (choice.node not in promised, -choice.node.chance))

    def _best_num_to_expand(
        self, step: Step, drafts: Sequence[Draft], choices: list[Choice], min_chance: float, spent_s: float
    ) -> int:
        """Each pass gains less than the one before, so it is enough to look one pass ahead."""
        chances = [node.chance for draft in drafts for node in draft.nodes if node.chance >= min_chance]
        chances = sorted(chances, reverse=True)[: self.num_spare_rows(step)]
        gains = [sum(chances), *(draft.first_choice_chance * node.chance for draft, node in choices)]
        gained_tokens = list(accumulate(gains))

        scores = {0: self._score(step, gained_tokens[0], len(chances), spent_s)}
        for count in _padded_counts(len(choices), num_other_rows=0):
            num_rows = min(len(chances) + count, self.num_spare_rows(step))
            draft_pass_s = self.draft_costs.costs.time_s(count)
            if self._meets_time_limit(step, num_rows, draft_pass_s, spent_s):
                # With all rows taken, a new node would take the place of the least likely.
                lost_tokens = sum(chances[max(num_rows - count, 0) :])
                scores[count] = self._score(
                    step, gained_tokens[count] - lost_tokens, num_rows, spent_s + draft_pass_s
                )
        return max(scores, key=scores.__getitem__)

    def _best_num_to_verify(self, step: Step, choices: list[Choice], spent_s: float) -> int:
        counts = [0]
        for count in _padded_counts(len(choices), num_other_rows=len(step.chunks)):
            if self._meets_time_limit(step, count, spent_s=spent_s):
                counts.append(count)
        gained_tokens = [0, *accumulate(choice.node.chance for choice in choices)]
        return max(counts, key=lambda count: self._score(step, gained_tokens[count], count, spent_s))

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

    def _meets_time_limit(
        self, step: Step, num_rows: int, planned_drafting_s: float = 0, spent_s: float = 0
    ) -> bool:
        """Whether the time spent, a further draft pass and the target's pass fit in the step's time limit.

        A negligible slowdown is always allowed, and so are rows that cause no more than that.
        """
        if step.max_step_s is None:
            return True
        costs = self.target_costs.costs
        negligible_s = NEGLIGIBLE_SLOWDOWN * costs.time_s(step.num_tokens)
        pass_s = costs.time_s(step.num_tokens + num_rows)
        if not planned_drafting_s and pass_s <= negligible_s:
            return True
        return spent_s + planned_drafting_s + pass_s <= max(step.max_step_s, negligible_s)


def _padded_counts(max_count: int, num_other_rows: int) -> list[int]:
    """Returns the numbers of rows worth comparing: all there are, and those that fill a padded pass.

    A pass of up to 64 rows is padded to a power of two. Larger ones are not, but these counts serve too.
    """
    full_counts = {2**power - num_other_rows for power in range((max_count + num_other_rows).bit_length())}
    return sorted(count for count in {max_count, *full_counts} if 0 < count <= max_count)
