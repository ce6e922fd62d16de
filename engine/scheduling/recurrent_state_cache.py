"""The states of the recurrent layers of a hybrid model, and checkpoints of them.

A state takes a fixed number of blocks from the KV pool, and each forward pass overwrites it. So a
sequence can skip a cached prefix only up to a checkpoint. A checkpoint is a copy of a state's
blocks, cached under hashes that are derived from the prefix's hash.

A sequence leaves a checkpoint near the end of its prompt, one where its prompt branches off from an
earlier prompt, and one when it finishes or is preempted.
"""

from collections.abc import Callable

from engine.core.hashing import state_hashes
from engine.core.plan import BLOCK_TOKENS
from engine.core.state import REPLAY_BUFFER_TOKENS
from engine.core.step import Chunk, Copy
from engine.scheduling.layer_group_cache import CachedBlocks, HashedBlock, LayerGroupCache
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiered_pool import TieredPool

# A checkpoint that would save fewer tokens than this is not worth its blocks.
_MIN_CHECKPOINT_TOKENS = 64
# A checkpoint at a branch must save more, because it shortens a chunk and so may cost a pass.
_MIN_BRANCH_TOKENS = 256
# A chat template may rewrite this many tokens at the end of a prompt for the next turn.
_REWRITTEN_TOKENS = 8


def _round_down_to_block(position: int) -> int:
    return position // BLOCK_TOKENS * BLOCK_TOKENS


def _prompt_checkpoint_position(sequence: Sequence) -> int:
    return _round_down_to_block(max(len(sequence.request.prompt) - _REWRITTEN_TOKENS, 0))


class RecurrentStateCache(LayerGroupCache):
    can_resume_at_any_block = False
    survives_interrupted_pass = False

    def __init__(self, pool: TieredPool, num_state_blocks: int) -> None:
        self._pool = pool
        self._num_state_blocks = num_state_blocks

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return sequence.state_blocks

    def num_blocks_to_reserve(self, sequence: Sequence) -> int:
        return self._num_state_blocks

    def num_missing_blocks(self, sequence: Sequence, length: int) -> int:
        return 0

    def free_last_position(self, sequence: Sequence) -> None:
        """Does nothing, because a state takes no blocks for draft tokens."""

    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        """Returns the position of the last checkpoint, in blocks.

        If the other groups have cached much more than that, the sequence will leave a checkpoint
        where their hit ends.
        """
        num_blocks = max_blocks
        while num_blocks > sequence.num_computed_blocks and not self._has_checkpoint(sequence, num_blocks):
            num_blocks -= 1
        if (max_blocks - num_blocks) * BLOCK_TOKENS >= _MIN_BRANCH_TOKENS:
            sequence.branch_position = max_blocks * BLOCK_TOKENS
        return num_blocks

    def hashes_to_resume(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        if num_blocks == 0:
            return []
        prefix_hash = sequence.block_hash(num_blocks - 1)
        return list(state_hashes(prefix_hash, self._num_state_blocks))

    def resume(self, sequence: Sequence, num_blocks: int, cached: CachedBlocks) -> None:
        pool = self._pool
        request_id = sequence.request.id
        hashes = self.hashes_to_resume(sequence, num_blocks)
        blocks_in_vram = [cached.in_vram[block_hash] for block_hash in hashes if block_hash in cached.in_vram]
        if pool.num_free_blocks >= self._num_state_blocks:
            state_blocks = [pool.allocate() for _ in range(self._num_state_blocks)]
            for block_hash, block in zip(hashes, state_blocks, strict=False):
                if block_hash in cached.in_vram:
                    pool.moves.append(Copy("fork", cached.in_vram[block_hash], block, request_id))
            pool.release(blocks_in_vram)
        else:
            # There is no room for a copy, so the sequence takes over the checkpoint's own blocks.
            pool.make_writable(blocks_in_vram)
            state_blocks = [
                cached.in_vram[block_hash] if block_hash in cached.in_vram else pool.allocate()
                for block_hash in hashes
            ]
        for block_hash, block in zip(hashes, state_blocks, strict=False):
            if block_hash in cached.in_host:
                pool.moves.append(Copy("restore", cached.in_host[block_hash], block, request_id))
        sequence.state_blocks = state_blocks
        sequence.state_position = num_blocks * BLOCK_TOKENS

    def next_cache_key(self, sequence: Sequence) -> bytes | None:
        if sequence.output or not sequence.can_use_cache:
            return None
        position = _prompt_checkpoint_position(sequence)
        if position < sequence.num_computed_tokens or not self._is_worth_checkpoint(sequence, position):
            return None
        return sequence.block_hash(position // BLOCK_TOKENS - 1)

    def prepare_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        prompt_checkpoint = _prompt_checkpoint_position(sequence)
        branch = sequence.branch_position
        if sequence.state_position < branch < prompt_checkpoint and chunk.start <= branch:
            # The chunk must end in the block after the branch, so that the state stops there.
            del chunk.tokens[branch + BLOCK_TOKENS - chunk.start :]

        # The state stays behind the chunk's last token, because that token may have to run again.
        position = _round_down_to_block(chunk.end - 1)
        if not sequence.output:
            position = min(position, prompt_checkpoint)
        sequence.state_position = max(position, sequence.state_position)

        chunk.state_blocks = sequence.state_blocks
        chunk.state_position = sequence.state_position
        # A chain of draft tokens goes into the replay buffer. Trees have buffers of their own.
        if not chunk.may_branch:
            replay_buffer_room = chunk.state_position + REPLAY_BUFFER_TOKENS - chunk.end
            chunk.num_lookahead_slots = min(chunk.num_lookahead_slots, replay_buffer_room)

    def commit_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Follows the state along a tree's accepted tokens. A state is cached only by a checkpoint."""
        if chunk.may_branch:
            position = _round_down_to_block(sequence.num_computed_tokens - 1)
            sequence.state_position = max(position, sequence.state_position)

    def checkpoint(self, sequence: Sequence, chunk: Chunk, count_spare_blocks: Callable[[], int]) -> None:
        """Copies the state if the chunk has brought it to a checkpoint's position."""
        position = chunk.state_position
        is_due = position in (_prompt_checkpoint_position(sequence), sequence.branch_position)
        if not is_due or position < chunk.start or not self._is_worth_checkpoint(sequence, position):
            return

        pool = self._pool
        request_id = sequence.request.id
        missing = [each for each in self._hashed_state(sequence) if pool.find(each.block_hash) is None]
        if len(missing) <= min(count_spare_blocks(), pool.num_free_blocks):
            copies = [pool.allocate() for _ in missing]
            for (block, block_hash), copy in zip(missing, copies, strict=True):
                pool.moves.append(Copy("fork", block, copy, request_id))
                pool.add_to_cache(copy, block_hash)
            pool.release(copies)
        elif len(missing) <= pool.host.num_free_blocks:
            saved = [pool.save(block, block_hash, "save", request_id) for block, block_hash in missing]
            pool.host.release([host_block for host_block in saved if host_block is not None])

    def cache_before_release(self, sequence: Sequence) -> None:
        """Makes the state itself a checkpoint."""
        for block, block_hash in self._hashed_state(sequence):
            self._pool.add_to_cache(block, block_hash)

    def blocks_to_swap(self, sequence: Sequence) -> list[HashedBlock]:
        return self._hashed_state(sequence)

    def _hashed_state(self, sequence: Sequence) -> list[HashedBlock]:
        """Returns the state's blocks with their hashes as a checkpoint, or nothing at position 0."""
        hashes = self.hashes_to_resume(sequence, sequence.state_position // BLOCK_TOKENS)
        return [HashedBlock(*pair) for pair in zip(sequence.state_blocks, hashes, strict=False)]

    def _has_checkpoint(self, sequence: Sequence, num_blocks: int) -> bool:
        hashes = state_hashes(sequence.block_hash(num_blocks - 1), self._num_state_blocks)
        return self._pool.match_both_tiers(hashes).num_blocks == self._num_state_blocks

    def _is_worth_checkpoint(self, sequence: Sequence, position: int) -> bool:
        return position - sequence.num_hit_tokens >= _MIN_CHECKPOINT_TOKENS
