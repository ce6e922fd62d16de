"""Paged KV for the layers that free what has left their sliding window.

A sequence gets its blocks chunk by chunk, and releases them as its window moves on. It can skip a
cached prefix only if the last window of that prefix is cached too.

Blocks that have left a window stay cached, but are the first to be evicted. The exceptions are the
windows at which a later prompt is likely to resume: at the end of the prompt, at the end of the
sequence, and where the prompt branches off from an earlier one.
"""

from collections.abc import Callable

from engine.core.capacity import Capacity, num_blocks_to_reserve, num_window_blocks_to_reserve
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.step import Chunk
from engine.core.windows import MIN_CHUNK_BLOCKS, WindowTables
from engine.scheduling.layer_group_cache import CachedBlocks, HashedBlock, LayerGroupCache
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiered_pool import TieredPool


class SlidingWindowCache(LayerGroupCache):
    can_resume_at_any_block = False
    survives_interrupted_pass = True

    def __init__(self, pool: TieredPool, capacity: Capacity) -> None:
        self._pool = pool
        self._capacity = capacity
        self._layout = capacity.windows
        self._min_chunk_tokens = min(MIN_CHUNK_BLOCKS * BLOCK_TOKENS, capacity.max_step_tokens)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return sequence.window_tables.blocks

    def num_blocks_to_reserve(self, sequence: Sequence) -> int:
        return num_window_blocks_to_reserve(
            self._layout,
            num_main_blocks=num_blocks_to_reserve(sequence.length, sequence.max_length),
            chunk_tokens=min(sequence.num_uncached_tokens, self._capacity.max_step_tokens),
            num_top_blocks=self._capacity.levels[-1].num_blocks,
        )

    def num_missing_blocks(self, sequence: Sequence, length: int) -> int:
        """A prompt needs blocks only for its shortest chunk. `prepare_chunk` adds what it can."""
        if not sequence.is_decoding:
            length = min(length, sequence.num_computed_tokens + self._min_chunk_tokens)
        return max(blocks_for(length) - sequence.window_tables.end, 0) * self._layout.num_tables

    def free_last_position(self, sequence: Sequence) -> None:
        blocks = sequence.window_tables.blocks
        self._pool.release([blocks.pop() for _ in range(self._layout.num_tables)])

    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        """If the main table has a longer hit, the sequence will leave the window for that one cached."""
        if max_blocks == sequence.num_computed_blocks:
            return max_blocks
        num_blocks = self._layout.longest_hit(max_blocks, sequence.block_hash, self._pool.is_cached)
        if num_blocks < max_blocks:
            sequence.branch_position = max(sequence.branch_position, max_blocks * BLOCK_TOKENS)
        return num_blocks

    def hashes_to_resume(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        return self._hashes(sequence, self._layout.window_before(num_blocks))

    def prepare_to_skip(self, sequence: Sequence, num_blocks: int) -> bool:
        """The window after the prefix may be longer than the one that the sequence has now."""
        num_own_blocks = sum(self._pool.ref_counts[block] == 1 for block in self.blocks_of(sequence))
        num_positions = len(self._positions_after_resume(sequence, num_blocks))
        if num_positions * self._layout.num_tables > self._pool.num_free_blocks + num_own_blocks:
            return False
        self._slide(sequence, num_blocks, num_hit_blocks=num_blocks)
        return True

    def resume(self, sequence: Sequence, num_blocks: int, cached: CachedBlocks) -> None:
        positions = self._positions_after_resume(sequence, num_blocks)
        blocks = cached.take(
            self._pool,
            hashes=self.hashes_to_resume(sequence, num_blocks),
            num_blocks=len(positions) * self._layout.num_tables,
            request_id=sequence.request.id,
        )
        sequence.window_tables = WindowTables(self._layout.num_tables, positions.start, blocks)

    def next_cache_key(self, sequence: Sequence) -> bytes | None:
        return next(sequence.uncomputed_hashes(), None)

    def prepare_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Gives a prompt's chunk its blocks, and shortens it if too few are free."""
        pool = self._pool
        tables = sequence.window_tables
        chunk.window_tables = tables
        while tables.end * BLOCK_TOKENS < chunk.end and pool.num_free_blocks >= tables.num_tables:
            tables.blocks += [pool.allocate() for _ in range(tables.num_tables)]
        del chunk.tokens[tables.end * BLOCK_TOKENS - chunk.start :]

    def commit_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        filled = range(chunk.start // BLOCK_TOKENS, sequence.num_computed_blocks)
        if not filled:
            return
        tables = sequence.window_tables
        first_index = (filled.start - tables.start) * tables.num_tables
        for index, block_hash in enumerate(self._hashes(sequence, filled), first_index):
            # It holds any cached copy instead of its own, so that its whole window stays in the cache.
            self._pool.add_to_cache(tables.blocks[index], block_hash)
            self._pool.share_cached_block(tables.blocks, index, block_hash)
        self._slide(sequence, sequence.num_computed_blocks, sequence.num_hit_tokens // BLOCK_TOKENS)

    def checkpoint(self, sequence: Sequence, chunk: Chunk, count_spare_blocks: Callable[[], int]) -> None:
        """Does nothing, because a full block is never overwritten."""

    def cache_before_release(self, sequence: Sequence) -> None:
        """Does nothing, because each block was cached when it became full."""

    def blocks_to_swap(self, sequence: Sequence) -> list[HashedBlock]:
        """Returns the last window. Another sequence that holds a part of it will soon move on."""
        if not sequence.can_use_cache:
            return []
        hashes = self.hashes_to_resume(sequence, sequence.num_computed_blocks)
        return [HashedBlock(*pair) for pair in zip(self.blocks_of(sequence), hashes, strict=False)]

    def _hashes(self, sequence: Sequence, positions: range) -> list[bytes]:
        return self._layout.hashes(map(sequence.block_hash, positions))

    def _positions_after_resume(self, sequence: Sequence, num_blocks: int) -> range:
        """Returns the window before the end of a prefix, and the shortest chunk after it."""
        chunk_end = min(sequence.length, num_blocks * BLOCK_TOKENS + self._min_chunk_tokens)
        return range(self._layout.window_before(num_blocks).start, blocks_for(chunk_end))

    def _slide(self, sequence: Sequence, num_blocks: int, num_hit_blocks: int) -> None:
        """Releases the blocks that no token after this prefix can see."""
        tables = sequence.window_tables
        new_start = min(self._layout.window_before(num_blocks).start, tables.end)
        likely_hits = self._likely_hits(sequence, num_hit_blocks)
        # The earliest blocks are released last, so that they are evicted first.
        for position in reversed(range(tables.start, new_start)):
            blocks = tables.between(position, position + 1)
            if any(position in window for window in likely_hits):
                self._pool.release(blocks)
            else:
                self._pool.release_to_evict_first(blocks)
        del tables.blocks[: (new_start - tables.start) * tables.num_tables]
        tables.start = new_start

    def _likely_hits(self, sequence: Sequence, num_hit_blocks: int) -> list[range]:
        """Returns the windows that later prompts are likely to need."""
        prompt_blocks = len(sequence.request.prompt) // BLOCK_TOKENS
        prefix_lengths = (
            prompt_blocks,
            # A chat template may rewrite the last tokens of a prompt for the next turn.
            prompt_blocks - 1,
            num_hit_blocks,
            sequence.branch_position // BLOCK_TOKENS,
        )
        return [self._layout.window_before(length) for length in prefix_lengths]
