"""Prompt lookup: it drafts what followed the last few tokens when they last occurred."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Self

from engine.core.plan import MAX_DRAFT_TOKENS, Level
from engine.core.step import Step
from engine.speculation.draft import Draft
from engine.speculation.proposer import Proposer, ProposerResources, Target

PRIOR_BY_MATCH_LENGTH = {2: 0.3, 4: 0.5, 8: 0.8}
"""The n-gram lengths to search for, and the acceptance rate to assume for each."""
# A chain ends before its chance falls below this.
_MIN_CHANCE = 0.02


class NgramProposer(Proposer):
    """A draft's category is the length of its match."""

    def __init__(self, level: Level) -> None:
        super().__init__(level)
        self._texts: dict[Draft, str] = {}

    @classmethod
    def create(cls, targets: Sequence[Target], resources: ProposerResources) -> list[Self]:
        return [cls(target.level) for target in targets]

    def propose(self, step: Step, drafts: Sequence[Draft]) -> None:
        self._texts = {draft: self._text_of(draft) for draft in drafts}
        for draft, text in self._texts.items():
            draft.category, tokens = find_continuation(text)
            if tokens:
                self._add_chain(draft, tokens)

    def prior_acceptance(self, category: int) -> float:
        return PRIOR_BY_MATCH_LENGTH[category]

    def _add_chain(self, draft: Draft, tokens: list[int]) -> None:
        rate = self._acceptance_rate(draft, draft.category)
        node = draft.root
        for token in tokens:
            node = draft.add_child(node, token, rate)
            is_unlikely = node.chance * rate < _MIN_CHANCE and not self.size_policy.fixed_depth
            if is_unlikely or draft.is_terminal(node):
                break

    def _text_of(self, draft: Draft) -> str:
        """Returns the sequence with a character for each token, so that `str.rfind` can search it."""
        prompt = draft.chunk.request.prompt
        text = self._texts.get(draft) or "".join(map(chr, prompt))
        new_tokens = draft.chunk.output[len(text) - len(prompt) :]
        return text + "".join(map(chr, new_tokens))


def find_continuation(text: str) -> tuple[int, list[int]]:
    """Finds the longest n-gram at the end of the text that also occurs earlier.

    Returns its length and the tokens after its last earlier occurrence, or 0 and no tokens.
    """
    match_length = 0
    match_end = len(text) - 1
    for length in PRIOR_BY_MATCH_LENGTH:
        # A longer match contains a shorter one, so it cannot end later.
        start = text.rfind(text[-length:], 0, match_end)
        if start < 0:
            break
        match_length = length
        match_end = start + length
    if not match_length:
        return 0, []
    # If the continuation runs into the end of the text, the text is assumed to keep repeating.
    continuation = text[match_end : match_end + MAX_DRAFT_TOKENS]
    return match_length, list(islice(cycle(map(ord, continuation)), MAX_DRAFT_TOKENS))
