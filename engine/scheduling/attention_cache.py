"""Paged KV for the attention layers.

A block holds the keys and values of 16 tokens for every attention layer, whatever its window, head
count and head size. So layers with full attention and layers with a sliding window share one block
table, and a sliding-window layer keeps the KV that has left its window.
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

    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        match = self._pool.match_both_tiers(sequence.uncomputed_hashes())
        return min(sequence.num_computed_blocks + match.num_blocks, max_blocks)

    def hashes_to_resume(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        return [sequence.block_hash(index) for index in range(num_blocks)]

    def resume(self, sequence: Sequence, num_blocks: int, cached: CachedBlocks) -> None:
        pool = self._pool
        hashes = self.hashes_to_resume(sequence, num_blocks)
        # All blocks are allocated first, so that the saves and the restores each form one batch.
        block_table = [
            cached.in_vram[block_hash] if block_hash in cached.in_vram else pool.allocate()
            for block_hash in hashes
        ]
        block_table += [pool.allocate() for _ in range(num_blocks, blocks_for(sequence.length))]
        for block_hash, block in zip(hashes, block_table, strict=False):
            if block_hash in cached.in_host:
                pool.restore(cached.in_host[block_hash], block, block_hash, sequence.request.id)
        sequence.block_table = block_table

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

    def share_cached_block(self, sequence: Sequence, index: int) -> bool:
        """Replaces a block of the sequence with the one that VRAM has cached for the same tokens.

        Returns False if VRAM has no such block.
        """
        block = self._pool.find(sequence.block_hash(index))
        if block is None:
            return False
        if block != sequence.block_table[index]:
            self._pool.acquire([block])
            self._pool.release([sequence.block_table[index]])
            sequence.block_table[index] = block
        return True

    def allocate_lookahead_slots(self, sequence: Sequence, max_slots: int) -> int:
        """Gives a decoding sequence free blocks for draft tokens. Returns how many tokens fit."""
        block_table = sequence.block_table
        wanted_length = sequence.length + max_slots
        # Its share of the slots shrinks as other sequences start to decode.
        while len(block_table) > blocks_for(wanted_length):
            self.free_lookahead_block(sequence)
        while len(block_table) * BLOCK_TOKENS < wanted_length and self._pool.num_free_blocks:
            block_table.append(self._pool.allocate())
        return min(wanted_length, len(block_table) * BLOCK_TOKENS) - sequence.length

    def free_lookahead_block(self, sequence: Sequence) -> bool:
        """Frees a block that holds only draft tokens. Returns False if the sequence has none."""
        if len(sequence.block_table) <= blocks_for(sequence.length):
            return False
        self._pool.release([sequence.block_table.pop()])
        return True
