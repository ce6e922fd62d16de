"""The scheduler's record of one request."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.core.events import FinishReason
from engine.core.hashing import hash_block
from engine.core.penalty_table import PenaltyTable
from engine.core.plan import BLOCK_TOKENS
from engine.core.request import Request
from engine.core.windows import WindowTables
from engine.grammar.matcher import GrammarMatcher


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    max_length: int
    root_hash: bytes
    output: list[int]
    grammar_matcher: GrammarMatcher | None = None
    penalty_table: PenaltyTable = field(default_factory=PenaltyTable)
    num_computed_tokens: int = 0
    """The tokens whose KV is stored. Those of a step count only once the step is committed."""
    num_chunks_in_flight: int = 0
    """How many of its chunks are scheduled but not yet committed."""
    is_removed: bool = False
    """Whether it has finished or was aborted. It keeps its blocks while it has chunks in flight."""
    is_new: bool = True
    """True until its first token or preemption. Only a new sequence's cache hits are counted."""

    num_hit_tokens: int = 0
    """The length of the cached prefix that was last found for it, in VRAM and host RAM together."""
    num_cached_tokens: int = 0
    """The prompt tokens that it took from the cache, as reported to the user."""
    branch_position: int = 0
    """Where its prompt branches off from a cached prompt, if only the main table's KV is cached there."""
    host_blocks: list[int] = field(default_factory=list)
    """Host blocks that it holds, after a swap or a cache hit, until they are restored to VRAM."""

    # `AttentionCache` manages this field.
    block_table: list[int] = field(default_factory=list)

    # `SlidingWindowCache` manages this field.
    window_tables: WindowTables = field(default_factory=WindowTables)

    # `RecurrentStateCache` manages these fields.
    state_blocks: list[int] = field(default_factory=list)
    state_position: int = 0
    """The position of its recurrent state, once its chunks in flight have run."""

    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.length - self.num_computed_tokens

    @property
    def num_uncached_tokens(self) -> int:
        """The tokens that it has left to compute, apart from those that are still to be restored."""
        return self.length - max(self.num_computed_tokens, self.num_hit_tokens)

    @property
    def num_computed_blocks(self) -> int:
        """The number of full blocks."""
        return self.num_computed_tokens // BLOCK_TOKENS

    @property
    def is_decoding(self) -> bool:
        return bool(self.output) and self.num_uncomputed_tokens == 1

    @property
    def can_use_cache(self) -> bool:
        """False while it needs logits for its whole prompt, which the cache cannot give."""
        return bool(self.output) or not self.request.needs_prompt_logprobs

    def uncomputed_hashes(self) -> Iterator[bytes]:
        """Yields the hashes of the further blocks that it could take from the cache."""
        if self.can_use_cache:
            # The last token is always computed, because its logits are needed.
            end = (self.length - 1) // BLOCK_TOKENS
            yield from map(self.block_hash, range(self.num_computed_blocks, end))

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.request.prompt
        output_start = max(start - len(prompt), 0)
        output_end = max(end - len(prompt), 0)
        return prompt[start:end] + self.output[output_start:output_end]

    def block_hash(self, index: int) -> bytes:
        """Returns the hash of a full block. It covers all the tokens up to the block's end."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * BLOCK_TOKENS
            parent = hashes[-1] if hashes else self.root_hash
            hashes.append(hash_block(parent, self.tokens(start, start + BLOCK_TOKENS)))
        return hashes[index]

    def append(self, token: int) -> FinishReason | None:
        """Adds a token to the output. Returns a finish reason if it is the last."""
        self.output.append(token)
        self.is_new = False
        if token in self.request.stop_ids:
            return "stop"
        if self.length >= self.max_length:
            return "length"
        return None
