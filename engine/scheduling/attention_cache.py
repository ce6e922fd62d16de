"""Paged KV in the main block table, which keeps every token of a sequence.

A block holds the keys and values of 16 tokens for all the attention layers that are in no window
table, and for any draft model's.
"""

from collections.abc import Callable

from engine.core.capacity import num_blocks_to_reserve
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.step import Chunk
from engine.scheduling.layer_group_cache import CachedBlocks, HashedBlock, LayerGroupCache
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiered_pool import TieredPool


class AttentionCache(LayerGroupCache):
    can_resume_at_any_block = True
    survives_interrupted_pass = True

    def __init__(self, pool: TieredPool) -> None:
        self._pool = pool

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return sequence.block_table

    def num_blocks_to_reserve(self, sequence: Sequence) -> int:
        return num_blocks_to_reserve(sequence.length, sequence.max_length)

    def num_missing_blocks(self, sequence: Sequence, length: int) -> int:
        return max(blocks_for(length) - len(sequence.block_table), 0)

    def free_last_position(self, sequence: Sequence) -> None:
        self._pool.release([sequence.block_table.pop()])

    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        match = self._pool.match_both_tiers(sequence.uncomputed_hashes())
        return min(sequence.num_computed_blocks + match.num_blocks, max_blocks)

    def hashes_to_resume(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        return [sequence.block_hash(index) for index in range(num_blocks)]

    def resume(self, sequence: Sequence, num_blocks: int, cached: CachedBlocks) -> None:
        sequence.block_table = cached.take(
            self._pool,
            hashes=self.hashes_to_resume(sequence, num_blocks),
            num_blocks=blocks_for(sequence.length),
            request_id=sequence.request.id,
        )

    def next_cache_key(self, sequence: Sequence) -> bytes | None:
        return next(sequence.uncomputed_hashes(), None)

    def prepare_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Does nothing, because every chunk is made with its block table."""

    def commit_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        for index in range(chunk.start // BLOCK_TOKENS, sequence.num_computed_blocks):
            self._pool.add_to_cache(sequence.block_table[index], sequence.block_hash(index))

    def checkpoint(self, sequence: Sequence, chunk: Chunk, count_spare_blocks: Callable[[], int]) -> None:
        """Does nothing, because a full block is never overwritten."""

    def cache_before_release(self, sequence: Sequence) -> None:
        """Does nothing, because each block was cached when it became full."""

    def blocks_to_swap(self, sequence: Sequence) -> list[HashedBlock]:
        """Returns the full blocks that no other sequence holds."""
        if not sequence.can_use_cache:
            return []
        full_blocks = sequence.block_table[: sequence.num_computed_blocks]
        return [
            HashedBlock(block, sequence.block_hash(index))
            for index, block in enumerate(full_blocks)
            if self._pool.ref_counts[block] == 1
        ]
