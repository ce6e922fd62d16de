"""A pool of KV blocks, which is also a prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from engine.core.events import note_cache_change


class BlockPool:
    """Counts references to blocks, and finds full blocks by their hash.

    A block is in one of three states:

    - held: something refers to it.
    - idle: nothing refers to it, but it is cached until its room is needed.
    - empty.

    Idle and empty blocks are both free.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        # The least recently used block comes first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_held_blocks(self) -> int:
        return self.num_blocks - self.num_free_blocks

    @property
    def num_cached_blocks(self) -> int:
        return len(self._hash_by_block)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the longest cached prefix."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[block_hash])
        return blocks

    def count_held(self, blocks: Sequence[int]) -> int:
        return sum(self.ref_counts[block] > 0 for block in blocks)

    def allocate(self) -> int:
        """Returns a free block with one reference. It evicts an idle block if none is empty."""
        block = self._empty.pop() if self._empty else self._evict()
        self.ref_counts[block] = 1
        return block

    def acquire(self, blocks: Sequence[int]) -> None:
        """Adds a reference to each of these cached blocks."""
        for block in blocks:
            self._idle.pop(block, None)
            self.ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Drops a reference to each block."""
        # The last block is evicted first, because a block is useless without those before it.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] > 0:
                continue
            if block in self._hash_by_block:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def add_to_cache(self, block: int, block_hash: bytes) -> None:
        """Makes a full block available to later requests, unless another block has that hash."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
            note_cache_change(self._changes, block_hash, is_cached=True)

    def share_cached_block(self, blocks: list[int], index: int, block_hash: bytes) -> bool:
        """Replaces a held block in the list with the one that is cached under this hash.

        Returns False if there is no such block.
        """
        block = self.find(block_hash)
        if block is None:
            return False
        if block != blocks[index]:
            self.acquire([block])
            self.release([blocks[index]])
            blocks[index] = block
        return True

    def take_changes(self) -> dict[bytes, bool]:
        """Returns the hashes that entered (True) or left (False) the cache since the last call."""
        changes = self._changes
        self._changes = {}
        return changes

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._remove_from_cache(block)
        return block

    def _remove_from_cache(self, block: int) -> None:
        block_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[block_hash]
        note_cache_change(self._changes, block_hash, is_cached=False)
