"""The draft tokens of one sequence."""

from collections import defaultdict
from dataclasses import dataclass, field

from engine.core.step import Chunk
from engine.speculation.acceptance import AcceptanceStats


@dataclass(slots=True, eq=False)
class Draft:
    """It lasts from step to step, for as long as its sequence is drafted for."""

    chunk: Chunk
    """The sequence's decode in this step."""
    tokens: list[int] = field(default_factory=list)
    """What may follow the decode. A draft model has stored the KV of all but the last."""
    is_finished: bool = False
    """Whether no token can follow the last, as after a stop token."""
    num_to_verify: int = 0
    """How many of the tokens this step's forward pass verifies."""
    acceptance_rate: float = 0
    """The estimated chance that a token is accepted, given that those before it are."""
    category: int = 0
    """A proposer may sort its drafts into categories, whose acceptance is measured separately."""
    stats_by_category: defaultdict[int, AcceptanceStats] = field(
        default_factory=lambda: defaultdict(AcceptanceStats)
    )
    """The acceptance that was measured for this sequence."""

    def chunk_after(self, num_tokens: int) -> Chunk:
        """Returns the decode that would come next if the first `num_tokens` tokens were accepted."""
        chunk = self.chunk
        assumed_tokens = self.tokens[:num_tokens]
        return Chunk(
            request=chunk.request,
            start=chunk.start + num_tokens,
            tokens=assumed_tokens[-1:] if assumed_tokens else chunk.tokens,
            block_table=chunk.block_table,
            output=chunk.output,
            grammar_matcher=chunk.grammar_matcher,
            draft_tokens=assumed_tokens,
            state_blocks=chunk.state_blocks,
            state_position=chunk.state_position,
        )
