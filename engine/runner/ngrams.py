"""Drafts by looking back: what followed the last few tokens the last time that they occurred.

Tokens are held as characters, so that the search is `str.rfind` and needs no index.
"""

from engine.core.plan import MAX_DRAFT_TOKENS
from engine.runner.guess import Draft

MATCH_PRIORS = {2: 0.3, 4: 0.5, 8: 0.8}
"""The lengths of match that are sought, and the acceptance assumed of each until it is measured."""


def look_back(guess: Draft) -> None:
    """Set the guess's tokens, and as its kind the length of their match."""
    prompt, output = guess.chunk.request.prompt, guess.chunk.output
    text = guess.text or "".join(map(chr, prompt))
    text = guess.text = text + "".join(map(chr, output[len(text) - len(prompt) :]))
    end, guess.kind, guess.tokens = len(text) - 1, 0, []
    for length in MATCH_PRIORS:
        # A longer match holds a shorter one, so it cannot end later.
        if (found := text.rfind(text[-length:], 0, end)) < 0:
            break
        end, guess.kind = found + length, length
    if guess.kind:
        period = text[end : end + MAX_DRAFT_TOKENS]
        guess.tokens = list(map(ord, (period * (MAX_DRAFT_TOKENS // len(period) + 1))[:MAX_DRAFT_TOKENS]))
