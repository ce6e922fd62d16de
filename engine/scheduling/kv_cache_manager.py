"""Gives sequences their blocks, for every group of layers.

It finds cache hits, restores them from host RAM, swaps preempted sequences out, and resizes the
pool. The scheduler decides which sequences run, and knows nothing of the kinds of layers.
"""

from dataclasses import dataclass

from engine.core.capacity import Capacity
from engine.core.events import Totals
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.step import Chunk, Copy, Resize
from engine.scheduling.attention_cache import AttentionCache
from engine.scheduling.layer_group_cache import CachedBlocks, LayerGroupCache
from engine.scheduling.level_policy import IDLE_SHRINK_S, LevelPolicy
from engine.scheduling.recurrent_state_cache import RecurrentStateCache
from engine.scheduling.sequence import Sequence
from engine.scheduling.sliding_window_cache import SlidingWindowCache
from engine.scheduling.tiered_pool import TieredPool
from engine.scheduling.transfer_budget import is_swap_faster, max_blocks_to_save

# Near the end of a response, a tree gets at most this many slots for each token that is left.
_SLOTS_PER_DEPTH = 8


@dataclass(frozen=True, slots=True)
class CacheHit:
    """The longest prefix of a sequence that every layer group has cached."""

    num_blocks: int
    vram_blocks: list[int]
    """The leading blocks, as far as VRAM has all of them."""
    host_blocks: list[int]
    """Where host RAM has the blocks that VRAM lacks."""


class KVCacheManager:
    def __init__(self, capacity: Capacity, totals: Totals) -> None:
        """The manager counts cache hits and swaps in `totals`."""
        self.pool = TieredPool(capacity.levels[0].num_blocks, capacity.num_host_blocks)
        self.level_policy = LevelPolicy(capacity)
        self._capacity = capacity
        self._totals = totals
        # This is the same at every level, or else the need to grow could vanish with growing.
        max_tree_slots = max(level.num_tree_slots for level in capacity.levels)
        self._max_tree_blocks = blocks_for(max_tree_slots) * capacity.windows.blocks_per_position
        # The sequences that have blocks.
        self._sequences: dict[Sequence, None] = {}

        # The order matters, because each group may shorten the cache hit of the one before it.
        # The main table can resume at any cached block, a sliding window only after a cached window,
        # and a recurrent state only at a checkpoint. No plan has both of the last two.
        self._attention = AttentionCache(self.pool)
        self._groups: list[LayerGroupCache] = [self._attention]
        if capacity.windows.num_tables:
            self._groups.append(SlidingWindowCache(self.pool, capacity))
        if capacity.num_state_blocks:
            self._groups.append(RecurrentStateCache(self.pool, capacity.num_state_blocks))
        self._restores_gradually = all(group.can_resume_at_any_block for group in self._groups)
        self.survives_interrupted_pass = all(group.survives_interrupted_pass for group in self._groups)

    # Admission

    def find_hit(self, sequence: Sequence) -> CacheHit:
        """Looks up a sequence that has no blocks yet, and notes in it how long the hit is."""
        num_blocks = self._longest_hit(sequence)
        sequence.num_hit_tokens = num_blocks * BLOCK_TOKENS
        hashes = self._attention.hashes_to_resume(sequence, num_blocks)
        return CacheHit(
            num_blocks=num_blocks,
            vram_blocks=self.pool.match(hashes),
            host_blocks=self.pool.match_both_tiers(hashes).host_blocks,
        )

    def can_allocate(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Returns whether the pool can hold this sequence too, if it grows as far as it may."""
        return self._num_needed_blocks_with(sequence, hit) <= self.max_pool_blocks(sequence)

    def allocate(self, sequence: Sequence, hit: CacheHit) -> None:
        """Gives a sequence its blocks, and skips what it can of the cached prefix."""
        self._grow_pool_to(self._num_needed_blocks_with(sequence, hit))
        if self._restores_gradually:
            # `skip_cached_blocks` restores the rest of the hit over the next steps.
            self._hold_host_blocks(sequence, hit.host_blocks)
            self._resume(sequence, len(hit.vram_blocks))
        else:
            self._resume(sequence, hit.num_blocks)
            self._hold_host_blocks(sequence, [])
        self._sequences[sequence] = None

    def num_needed_blocks(self) -> int:
        """Returns the blocks that sequences hold now, plus those reserved for their growth and trees."""
        num_reserved_blocks = 0
        num_tree_blocks = 0
        for group in self._groups:
            for sequence in self._sequences:
                num_missing = group.num_blocks_to_reserve(sequence) - len(group.blocks_of(sequence))
                num_reserved_blocks += max(num_missing, 0)
                num_tree_blocks += max(-num_missing, 0)
        if self._sequences:
            num_reserved_blocks += max(self._max_tree_blocks - num_tree_blocks, 0)
        return self.pool.num_held_blocks + num_reserved_blocks

    def max_pool_blocks(self, *new_sequences: Sequence) -> int:
        """Returns how far the pool may grow for the sequences that have blocks, and any new ones."""
        sequences = [*self._sequences, *new_sequences]
        longest = max(map(self._num_blocks_to_reserve, sequences), default=0)
        return self.level_policy.max_pool_blocks(longest)

    # Scheduling a step

    def num_missing_blocks(self, sequence: Sequence, length: int) -> int:
        """Returns how many more blocks a running sequence needs to hold so many tokens."""
        return sum([group.num_missing_blocks(sequence, length) for group in self._groups])

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Adds blocks until a sequence can hold so many tokens. Returns False if they run out."""
        num_missing = self.num_missing_blocks(sequence, length)
        if not num_missing:
            return True
        while num_missing > self.pool.num_free_blocks:
            # Drafts never cause a preemption.
            if not any(self._free_lookahead(each, each.length) for each in reversed(self._sequences)):
                return False
        for group in self._groups:
            for _ in range(group.num_missing_blocks(sequence, length)):
                group.blocks_of(sequence).append(self.pool.allocate())
        return True

    def skip_cached_blocks(self, sequence: Sequence, max_restored_blocks: int) -> int | None:
        """Advances a prompt over the blocks that the cache has for it by now.

        Returns how many of `max_restored_blocks` it used up. Returns None if it used all of them and
        has more to restore, so that the prompt must wait for the next step.
        """
        if not self._restores_gradually:
            num_blocks = self._longest_hit(sequence)
            is_further = num_blocks > sequence.num_computed_blocks
            if is_further and all(group.prepare_to_skip(sequence, num_blocks) for group in self._groups):
                self._resume(sequence, num_blocks)
                sequence.num_hit_tokens = num_blocks * BLOCK_TOKENS
            return 0

        num_restored = 0
        for index, block_hash in enumerate(sequence.uncomputed_hashes(), sequence.num_computed_blocks):
            if not self.pool.share_cached_block(sequence.block_table, index, block_hash):
                host_block = self.pool.host.find(block_hash)
                if host_block is None:
                    break
                if num_restored == max_restored_blocks:
                    return None
                self.pool.restore(host_block, sequence.block_table[index], block_hash, sequence.request.id)
                self._count_restored(sequence, num_blocks=1)
                num_restored += 1
            self._skip_to(sequence, index + 1)
        self._hold_host_blocks(sequence, [])
        return num_restored

    def next_cache_key(self, sequence: Sequence) -> bytes | None:
        """Returns the hash of the next prefix that a prompt will make available to others, if any."""
        return self._groups[-1].next_cache_key(sequence)

    def prepare_chunk(self, sequence: Sequence, chunk: Chunk, num_decodes: int) -> None:
        """Gives a chunk room for draft tokens, and lets each group complete or shorten it."""
        level = self.level_policy.level
        if sequence.is_decoding and (level.lookahead_tokens or level.num_tree_slots):
            # The last token of a response is never fed back to the model.
            chunk.max_draft_depth = max(sequence.max_length - 1 - sequence.length, 0)
            chunk.may_branch = level.num_tree_slots > 0
            if chunk.may_branch:
                max_slots = min(level.num_tree_slots // num_decodes, _SLOTS_PER_DEPTH * chunk.max_draft_depth)
            else:
                max_slots = min(level.lookahead_tokens, chunk.max_draft_depth)
            chunk.num_lookahead_slots = self._allocate_lookahead_slots(sequence, max_slots)
        for group in self._groups:
            group.prepare_chunk(sequence, chunk)

    def take_moves(self, num_step_tokens: int) -> list[Copy | Resize]:
        """Returns the moves for the next step, with the saves that its forward pass can hide."""
        level = self.level_policy.level
        self.pool.save_ahead(max_blocks_to_save(self._capacity, level, num_step_tokens))
        return self.pool.take_moves()

    # Committing a step

    def commit_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Caches what a chunk computed. The sequence's `num_computed_tokens` must include it."""
        for group in self._groups:
            group.commit_chunk(sequence, chunk)
        if not self._restores_gradually:
            # The sequence may have recomputed KV that was cached beyond the point where it resumed.
            # It holds the cached copy instead of its own, so that the prefix stays in the cache.
            for index in range(chunk.start // BLOCK_TOKENS, sequence.num_computed_blocks):
                self.pool.share_cached_block(sequence.block_table, index, sequence.block_hash(index))

    def checkpoint(self, sequence: Sequence, chunk: Chunk) -> None:
        """Lets each group copy into the cache what the sequence's next chunk would overwrite."""
        for group in self._groups:
            group.checkpoint(sequence, chunk, lambda: self.pool.num_blocks - self.num_needed_blocks())

    def free(self, sequence: Sequence) -> None:
        """Releases all the blocks of a sequence that has ended. They stay in the prefix cache."""
        for group in self._groups:
            group.cache_before_release(sequence)
        self._release_blocks(sequence)
        self._hold_host_blocks(sequence, [])

    def preempt(self, sequence: Sequence) -> None:
        """Releases a sequence's VRAM. It is swapped to host RAM if that is faster than recomputing."""
        for group in self._groups:
            group.cache_before_release(sequence)
        blocks = [block for group in self._groups for block in group.blocks_to_swap(sequence)]
        fits_in_host = len(blocks) <= self.pool.host.num_free_blocks
        level = self.level_policy.level
        if fits_in_host and is_swap_faster(
            self._capacity,
            level,
            num_blocks=len(self._attention.blocks_to_swap(sequence)),
            num_decodes=len(self._sequences) - 1,
        ):
            for block, block_hash in blocks:
                host_block = self.pool.save(block, block_hash, "swap", sequence.request.id)
                if host_block is not None:
                    sequence.host_blocks.append(host_block)
            self._totals.swaps += 1
        self._release_blocks(sequence, save_on_eviction=False)

    def discard_doubtful_blocks(self, sequence: Sequence) -> None:
        """Releases, without caching them, the blocks that a failed or interrupted pass may have spoilt."""
        for group in self._groups:
            if not group.survives_interrupted_pass:
                self.pool.release(group.blocks_of(sequence))
                group.blocks_of(sequence).clear()

    # Resizing the pool

    @property
    def can_resize(self) -> bool:
        return len(self._capacity.levels) > 1

    def set_level(self, index: int) -> None:
        """Changes to a level that can hold the running sequences. The next step makes the moves."""
        if index == self.level_policy.level_index:
            return
        self.level_policy.set_level(index)
        num_blocks = self.level_policy.level.num_blocks
        if num_blocks > self.pool.num_blocks:
            self.pool.grow(num_blocks)
        else:
            new_numbers = self.pool.shrink(num_blocks)
            for group in self._groups:
                for sequence in self._sequences:
                    blocks = group.blocks_of(sequence)
                    blocks[:] = [new_numbers.get(block, block) for block in blocks]
        self.pool.moves.append(Resize(index))

    def resize_for_load(self, may_shrink: bool) -> None:
        """Grows the pool if the running sequences need that, or shrinks it if that has become faster."""
        if not self.can_resize:
            return
        num_needed = self.num_needed_blocks()
        self._grow_pool_to(min(num_needed, self.max_pool_blocks()))
        if may_shrink:
            index = self.level_policy.next_level(
                num_needed_blocks=max(num_needed, self.pool.num_held_blocks),
                num_used_blocks=max(num_needed, self.pool.num_cached_blocks),
            )
            self.set_level(index)

    def may_resize_soon(self) -> bool:
        """Returns whether the next call of `resize_for_load` might change the level."""
        if not self.can_resize:
            return False
        return self.level_policy.level_index > 0 or self.num_needed_blocks() > self.pool.num_blocks

    def shrink_if_idle(self, idle_s: float) -> None:
        """Moves an idle engine toward the base level, unless cached blocks would be lost."""
        policy = self.level_policy
        if policy.level_index == 0 or idle_s < IDLE_SHRINK_S:
            return
        if not policy.num_dropped_blocks(0, self.pool.num_cached_blocks):
            self.set_level(policy.next_stage_toward(0))

    def _grow_pool_to(self, num_blocks: int) -> None:
        if num_blocks > self.pool.num_blocks:
            self.set_level(self.level_policy.lowest_level_with(num_blocks))

    def _num_blocks_to_reserve(self, sequence: Sequence) -> int:
        return sum(group.num_blocks_to_reserve(sequence) for group in self._groups)

    def _num_needed_blocks_with(self, sequence: Sequence, hit: CacheHit) -> int:
        num_shared = self.pool.count_held(hit.vram_blocks)
        return self.num_needed_blocks() + self._num_blocks_to_reserve(sequence) - num_shared

    def _longest_hit(self, sequence: Sequence) -> int:
        num_blocks = blocks_for(sequence.length)
        for group in self._groups:
            num_blocks = group.longest_hit(sequence, max_blocks=num_blocks)
        return num_blocks

    def _resume(self, sequence: Sequence, num_blocks: int) -> None:
        """Gives a sequence new blocks, in which a cached prefix of `num_blocks` is already computed."""
        pool = self.pool
        for group in reversed(self._groups):
            pool.release(group.blocks_of(sequence))

        cached = CachedBlocks(in_vram={}, in_host={})
        for group in self._groups:
            for block_hash in group.hashes_to_resume(sequence, num_blocks):
                if (block := pool.find(block_hash)) is not None:
                    cached.in_vram[block_hash] = block
                elif (host_block := pool.host.find(block_hash)) is not None:
                    cached.in_host[block_hash] = host_block

        # Every source is held first, or making room for one block could evict another.
        host_blocks = list(cached.in_host.values())
        pool.acquire(list(cached.in_vram.values()))
        pool.host.acquire(host_blocks)
        # A recurrent state goes first, because it frees its checkpoint's blocks for the KV.
        for group in reversed(self._groups):
            group.resume(sequence, num_blocks, cached)
        pool.host.release(host_blocks)

        prefix_hashes = self._attention.hashes_to_resume(sequence, num_blocks)
        self._count_restored(sequence, sum(block_hash in cached.in_host for block_hash in prefix_hashes))
        self._skip_to(sequence, num_blocks)

    def _skip_to(self, sequence: Sequence, num_blocks: int) -> None:
        num_skipped_tokens = num_blocks * BLOCK_TOKENS - sequence.num_computed_tokens
        sequence.num_computed_tokens += num_skipped_tokens
        if sequence.is_new:
            sequence.num_cached_tokens += num_skipped_tokens
            self._totals.cached_tokens += num_skipped_tokens

    def _count_restored(self, sequence: Sequence, num_blocks: int) -> None:
        if sequence.is_new:
            self._totals.restored_tokens += num_blocks * BLOCK_TOKENS

    def _allocate_lookahead_slots(self, sequence: Sequence, max_slots: int) -> int:
        """Gives a decoding sequence free blocks for draft tokens. Returns how many tokens fit."""
        wanted_length = sequence.length + max_slots
        # Its share of the slots shrinks as other sequences start to decode.
        while self._free_lookahead(sequence, wanted_length):
            pass
        num_free_positions = self.pool.num_free_blocks // self._capacity.windows.blocks_per_position
        length = min(wanted_length, (len(sequence.block_table) + num_free_positions) * BLOCK_TOKENS)
        self.extend(sequence, length)
        return length - sequence.length

    def _free_lookahead(self, sequence: Sequence, kept_length: int) -> bool:
        """Frees a sequence's last 16 positions. Returns False if it has none beyond that length."""
        if len(sequence.block_table) <= blocks_for(kept_length):
            return False
        for group in self._groups:
            group.free_last_position(sequence)
        return True

    def _release_blocks(self, sequence: Sequence, save_on_eviction: bool = True) -> None:
        # A window or a checkpoint is useless without the KV before it, so the last group is evicted first.
        for group in reversed(self._groups):
            self.pool.release(group.blocks_of(sequence), save_on_eviction)
            group.blocks_of(sequence).clear()
        self._sequences.pop(sequence, None)

    def _hold_host_blocks(self, sequence: Sequence, host_blocks: list[int]) -> None:
        """Replaces the host blocks that a sequence holds."""
        self.pool.host.acquire(host_blocks)
        self.pool.host.release(sequence.host_blocks)
        sequence.host_blocks = host_blocks
