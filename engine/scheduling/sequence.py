"""A request's progress through the scheduler."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.core.capacity import wanted_blocks
from engine.core.events import FinishReason
from engine.core.hashing import block_hash
from engine.core.plan import BLOCK_TOKENS
from engine.core.request import Request
from engine.grammar.matcher import GrammarMatcher

MIN_CHECKPOINT_TOKENS = 64
"""A checkpoint that would save fewer is not worth its room."""
_REWRITTEN_TOKENS = 8


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    max_length: int
    root_hash: bytes
    output: list[int]
    guide: GrammarMatcher | None = None
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """Tokens whose KV is committed. Tokens in a running step count only once it returns."""
    host_blocks: list[int] = field(default_factory=list)
    """Held from a swap or from admission, until they have been restored."""
    supplied: int = 0
    """How far the cache reached on admission."""
    cached_tokens: int = 0
    """Prompt tokens that the cache supplied."""
    is_new: bool = True
    """Until its first token, here or elsewhere, or a preemption. Later hits are not counted as savings."""
    state_blocks: int = 0
    """How many its recurrent state takes. The next three are for a model that has one."""
    state: list[int] = field(default_factory=list)
    boundary: int | None = 0
    """The position that the state is a checkpoint of. None while a pass may be changing it."""
    junction: int = 0
    """Where its prompt leaves a cached one that has no checkpoint there."""
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def is_decoding(self) -> bool:
        return bool(self.output) and self.pending == 1

    @property
    def wanted_blocks(self) -> int:
        return wanted_blocks(self.length, self.max_length) + self.state_blocks

    @property
    def takes_from_cache(self) -> bool:
        return bool(self.output) or not self.request.scores

    @property
    def mark(self) -> int:
        """Where its prompt leaves a checkpoint. A chat's next turn may rewrite the last few tokens."""
        return max(len(self.request.prompt) - _REWRITTEN_TOKENS, 0) // BLOCK_TOKENS * BLOCK_TOKENS

    def awaited(self) -> object:
        """What would let it skip ahead, were another sequence to compute it."""
        if not self.state_blocks:
            return next(self.uncomputed_hashes(), self)
        waits = not (self.output or self.request.scores) and self.mark >= max(
            self.computed, self.supplied + MIN_CHECKPOINT_TOKENS
        )
        return self.hash_of(self.mark // BLOCK_TOKENS - 1) if waits else self

    def uncomputed_hashes(self) -> Iterator[bytes]:
        """Of the blocks that a cache could supply. The last token is always computed, for its logits."""
        end = (self.length - 1) // BLOCK_TOKENS if self.takes_from_cache else 0
        return map(self.hash_of, range(self.computed // BLOCK_TOKENS, end))

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.request.prompt
        return prompt[start:end] + self.output[max(start - len(prompt), 0) : max(end - len(prompt), 0)]

    def hash_of(self, index: int) -> bytes:
        """The chained hash of a full block."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * BLOCK_TOKENS
            parent = self._hashes[-1] if self._hashes else self.root_hash
            self._hashes.append(block_hash(parent, self.tokens(start, start + BLOCK_TOKENS)))
        return self._hashes[index]

    def append(self, token: int) -> FinishReason | None:
        self.output.append(token)
        self.is_new = False
        if token in self.request.stop_ids:
            return "stop"
        return "length" if self.length >= self.max_length else None
