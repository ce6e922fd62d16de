"""A pool of KV blocks, which is also a prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from engine.core.events import note_cache_change


class BlockPool:
    """A block is held by sequences, or idle but still cached under its hash, or empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._hash_of)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in hashes:
            if digest not in self._block_of:
                break
            blocks.append(self._block_of[digest])
        return blocks

    def count_held(self, blocks: Sequence[int]) -> int:
        return sum(self.holders[block] > 0 for block in blocks)

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self.holders[block] += 1

    def allocate(self) -> int:
        block = self._empty.pop() if self._empty else self._evict()
        self.holders[block] = 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block to later requests. Of two blocks with the same content, the first serves."""
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._hash_of[block] = digest
            note_cache_change(self._changes, digest, cached=True)

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, because a cached block is useless once one before it is evicted.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block] > 0:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have come (True) or gone (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._forget(block)
        return block

    def _forget(self, block: int) -> None:
        digest = self._hash_of.pop(block)
        del self._block_of[digest]
        note_cache_change(self._changes, digest, cached=False)
