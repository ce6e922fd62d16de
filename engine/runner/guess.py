"""What is drafted for one sequence, and how often its drafts have been right."""

from dataclasses import dataclass, field

from engine.core.step import Chunk

# A prior counts as this many drafted tokens, and evidence fades over about so many.
_PRIOR_TOKENS, _MEMORY_TOKENS = 32, 400


@dataclass(slots=True)
class AcceptanceStats:
    hits: float = 0
    trials: float = 0

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_TOKENS * prior) / (self.trials + _PRIOR_TOKENS)

    def add(self, hits: int, trials: int) -> None:
        self.fade(trials)
        self.hits += hits
        self.trials += trials

    def fade(self, tokens: int) -> None:
        kept = (1 - 1 / _MEMORY_TOKENS) ** tokens
        self.hits *= kept
        self.trials *= kept


@dataclass(slots=True, eq=False)
class Draft:
    chunk: Chunk
    """The sequence's decode in this step."""
    tokens: list[int] = field(default_factory=list)
    """What may follow it. A drafter has stored KV for the decode's token and all of these but the last."""
    closed: bool = False
    """Whether nothing can follow the last."""
    verified: int = 0
    """How many of them this step's pass takes."""
    acceptance: float = 0
    """The chance that one is right if those before it are."""
    kind: int = 0
    """The length of an n-gram's match, or 0 for a model's draft. Acceptance is tallied by kind."""
    tallies: dict[int, AcceptanceStats] = field(default_factory=dict)
    text: str = ""
    """For n-grams: the sequence, a character for each token."""

    def row(self, count: int) -> Chunk:
        """The decode that would come next if the first `count` tokens were right."""
        chunk, before = self.chunk, self.tokens[:count]
        tokens = before[-1:] or chunk.tokens
        return Chunk(
            chunk.request,
            chunk.start + count,
            tokens,
            chunk.blocks,
            chunk.output,
            chunk.guide,
            guessed=before,
            state=chunk.state,
            boundary=chunk.boundary,
        )
