"""The block pool in VRAM, with a second pool in host RAM for the blocks that it evicts.

The pool only does the accounting. It lists the copies that this calls for in `moves`, and the
runner makes them in order before the next forward pass. So it is safe to give a block to a new
owner while a listed copy still reads it.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.core.events import CopyKind
from engine.core.step import Copy, Resize
from engine.scheduling.block_pool import BlockPool

# A block that is saved ahead takes room in both tiers. So saving stops once the VRAM blocks that are
# empty or already saved amount to this fraction of the host tier.
_MAX_SAVED_AHEAD_FRACTION = 1 / 4


class TieredMatch(NamedTuple):
    """The longest prefix whose every block is cached in one tier or the other."""

    num_blocks: int
    host_blocks: list[int]
    """Where host RAM has those of the blocks that VRAM lacks."""


class TieredPool(BlockPool):
    def __init__(self, num_blocks: int, num_host_blocks: int) -> None:
        super().__init__(num_blocks)
        self.host = BlockPool(num_host_blocks)
        self.moves: list[Copy | Resize] = []
        # The idle blocks that must be saved to host RAM before they are evicted.
        self._unsaved: OrderedDict[int, None] = OrderedDict()

    def is_cached(self, block_hash: bytes) -> bool:
        """Returns whether either tier has the block."""
        return block_hash in self._block_by_hash or self.host.find(block_hash) is not None

    def match_both_tiers(self, hashes: Iterable[bytes]) -> TieredMatch:
        num_blocks = 0
        host_blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_by_hash:
                host_block = self.host.find(block_hash)
                if host_block is None:
                    break
                host_blocks.append(host_block)
            num_blocks += 1
        return TieredMatch(num_blocks, host_blocks)

    def acquire(self, blocks: Sequence[int]) -> None:
        super().acquire(blocks)
        for block in blocks:
            self._unsaved.pop(block, None)

    def release(self, blocks: Sequence[int], save_on_eviction: bool = True) -> None:
        super().release(blocks)
        if save_on_eviction and self.host.num_blocks:
            for block in reversed(blocks):
                if block in self._idle:
                    self._unsaved[block] = None

    def release_to_evict_first(self, blocks: Sequence[int]) -> None:
        """Releases blocks that are unlikely to be hit. They are evicted before all others, and not saved."""
        self.release(blocks, save_on_eviction=False)
        for block in blocks:
            if block in self._idle:
                self._idle.move_to_end(block, last=False)

    def take_moves(self) -> list[Copy | Resize]:
        moves = self.moves
        self.moves = []
        return moves

    def save(
        self, block: int, block_hash: bytes, kind: CopyKind, request_id: str | None = None
    ) -> int | None:
        """Returns a host block with this block's content. The caller must release it.

        Returns None if host RAM has no such block and no free one.
        """
        host_block = self.host.find(block_hash)
        if host_block is not None:
            self.host.acquire([host_block])
        elif self.host.num_free_blocks:
            host_block = self.host.allocate()
            self.host.add_to_cache(host_block, block_hash)
            self.moves.append(Copy(kind, block, host_block, request_id))
        return host_block

    def restore(self, host_block: int, block: int, block_hash: bytes, request_id: str) -> None:
        """Copies a host block into a block in VRAM, and caches it there."""
        self.moves.append(Copy("restore", host_block, block, request_id))
        self.add_to_cache(block, block_hash)

    def make_writable(self, blocks: Sequence[int]) -> None:
        """Takes held blocks out of the cache in VRAM. Host RAM keeps their content if it can."""
        for block in blocks:
            self._cache_in_host(block, "save")
            self._remove_from_cache(block)

    def save_ahead(self, max_blocks: int) -> None:
        """Saves the blocks that are next to be evicted, so that no pass has to wait for that."""
        target = int(self.host.num_blocks * _MAX_SAVED_AHEAD_FRACTION)
        num_ready_to_reuse = self.num_free_blocks - len(self._unsaved)
        for _ in range(min(max_blocks, target - num_ready_to_reuse, len(self._unsaved))):
            self._cache_in_host(next(iter(self._unsaved)), "save_ahead")

    def grow(self, num_blocks: int) -> None:
        # The new blocks are used last, so that a later shrink has little to move.
        self._empty[:0] = reversed(range(self.num_blocks, num_blocks))
        self.ref_counts += [0] * (num_blocks - self.num_blocks)
        self.num_blocks = num_blocks

    def shrink(self, num_blocks: int) -> dict[int, int]:
        """Evicts blocks until the rest fit, and moves those into the part of the pool that stays.

        Returns the new number of each block that moved.
        """
        while len(self._empty) < self.num_blocks - num_blocks:
            self._empty.append(self._evict())
        self._empty = [block for block in self._empty if block < num_blocks]

        new_numbers = {}
        for block in range(num_blocks, self.num_blocks):
            if self.ref_counts[block] or block in self._idle:
                new_numbers[block] = self._empty.pop()
        for old, new in new_numbers.items():
            self.moves.append(Copy("compact", old, new))
            self.ref_counts[new] = self.ref_counts[old]
            if block_hash := self._hash_by_block.pop(old, None):
                self._hash_by_block[new] = block_hash
                self._block_by_hash[block_hash] = new
        self._idle = OrderedDict.fromkeys(new_numbers.get(block, block) for block in self._idle)
        self._unsaved = OrderedDict.fromkeys(new_numbers.get(block, block) for block in self._unsaved)
        del self.ref_counts[num_blocks:]
        self.num_blocks = num_blocks
        return new_numbers

    def _evict(self) -> int:
        block = next(iter(self._idle))
        if block in self._unsaved:
            self._cache_in_host(block, "save")
        return super()._evict()

    def _cache_in_host(self, block: int, kind: CopyKind) -> None:
        self._unsaved.pop(block, None)
        host_block = self.save(block, self._hash_by_block[block], kind)
        if host_block is not None:
            self.host.release([host_block])
