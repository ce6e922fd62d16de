"""What the scheduler gives the runner for one step, and what the runner returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.core.events import CopyKind, DraftStats, PassTimes, PromptLogprobs, Token
from engine.core.penalty_table import PenaltyTable
from engine.core.request import Request
from engine.core.windows import WindowTables
from engine.grammar.matcher import GrammarMatcher

PLACEHOLDER_TOKEN = 0
"""Stands for a token that the device has not sampled yet. See `Step.is_ahead`."""


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one token."""

    request: Request
    start: int
    """The position of the chunk's first token in the sequence."""
    tokens: list[int]
    block_table: list[int]
    output: list[int]
    """The sequence's committed output. The list is the scheduler's, and grows with each commit."""
    grammar_matcher: GrammarMatcher | None = None
    penalty_table: PenaltyTable = field(default_factory=PenaltyTable)
    """It lasts as long as the sequence, so that each pass adds only what is new."""
    num_lookahead_slots: int = 0
    """How many draft tokens fit in the blocks after a decode's own token."""
    max_draft_depth: int = 0
    """How many tokens may be drafted one after another, before the response reaches its limit."""
    may_branch: bool = False
    """Whether a decode's draft may be a tree. The runner then advances any recurrent state along it."""
    draft_tokens: Sequence[int] = ()
    """The draft tokens that are assumed to follow the output, up to and including this chunk's."""
    tree_slots: Sequence[int] = ()
    """If the chunk is in a draft tree, the slots of its path from the root. The root's slot is 0.

    The KV of slot s is stored as if its position were s after the root's.
    """
    first_state_row: int = 0
    """Where the recurrent layers' buffers for trees hold slot 1 of the chunk's tree."""
    state_blocks: Sequence[int] = ()
    """The blocks of the sequence's recurrent state, if the model has one."""
    state_position: int = 0
    """The position to which the forward pass advances the recurrent state."""
    window_tables: WindowTables | None = None
    """The blocks of the layers that keep only a sliding window, if the model has any."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def root_position(self) -> int:
        """The position of the decode that a draft token follows, or else of the chunk itself."""
        return self.start - len(self.draft_tokens)

    @property
    def kv_start(self) -> int:
        """The position at which the first token's KV is stored. It differs from `start` only in a tree."""
        return self.root_position + self.tree_slots[-1] if self.tree_slots else self.start

    @property
    def needs_sampling(self) -> bool:
        """Whether the chunk reaches the end of the sequence, so that a new token follows it."""
        length = len(self.request.prompt) + len(self.output) + len(self.draft_tokens)
        return self.end >= length

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether the request wants the logprobs of `next_prompt_tokens`."""
        if self.output or not self.request.needs_prompt_logprobs:
            return False
        return self.start + 1 < len(self.request.prompt)

    @property
    def next_prompt_tokens(self) -> list[int]:
        """The prompt token that follows each token of the chunk."""
        return self.request.prompt[self.start + 1 : self.end + 1]

    @property
    def is_decode(self) -> bool:
        """Whether it continues a response. The last token of a prompt is a prefill, even if alone."""
        return len(self.tokens) == 1 and bool(self.output) and self.needs_sampling

    def blocks_at(self, index: int) -> list[int]:
        """Returns the block at this index of each table, starting with the main table."""
        if self.window_tables is None:
            return [self.block_table[index]]
        return [self.block_table[index], *self.window_tables.between(index, index + 1)]


class Copy(NamedTuple):
    """A copy of one block. The kind says which tier the source and the target are in."""

    kind: CopyKind
    source: int
    target: int
    request_id: str | None = None


class Resize(NamedTuple):
    """A change to another level of the plan, which trades resident weights for KV blocks."""

    level_index: int


@dataclass(slots=True)
class Step:
    """Memory moves, and then one forward pass. A step without chunks has no forward pass."""

    chunks: list[Chunk]
    """Chunks of one token come first, because they have their own attention kernel."""
    max_step_s: float | None = None
    """Drafting must not make the step take longer than this."""
    moves: list[Copy | Resize] = field(default_factory=list)
    """The runner makes these in order. "save_ahead" copies come last, and overlap with the pass."""
    is_ahead: bool = False
    """Whether the step was scheduled while the previous step was still running.

    If so, it decodes the same sequences in the same order. Its chunks hold placeholders, and the
    runner replaces those on the device with the tokens that the previous step samples.
    """
    num_prompts: int = 0
    """How many sequences have a prompt to finish, in this step or later."""
    num_tokens: int = field(init=False)
    num_decodes: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_tokens = sum(len(chunk.tokens) for chunk in self.chunks)
        self.num_decodes = sum(chunk.is_decode for chunk in self.chunks)


@dataclass(slots=True)
class StepResult:
    tokens: list[list[Token] | None]
    """The new tokens of each chunk. The KV of all but the last token has been stored.

    The list is empty if the chunk ended inside its prompt, or if its grammar mask was not ready
    in time. It is None if the chunk's logits were not finite.
    """
    times: PassTimes
    draft_stats: DraftStats | None = None
    prompt_logprobs: dict[str, PromptLogprobs | None] = field(default_factory=dict)
    """By request id, for the requests that want them. None if the logits were not finite."""
