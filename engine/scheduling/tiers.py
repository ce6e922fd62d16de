"""The pool in VRAM, with its tier in host RAM.

Its books change at once, and the copies that make them true are listed in `moves`. The runner makes those
in order before the next pass, so a block may be given away while a listed copy still names it.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from engine.core.events import CopyKind
from engine.core.step import Copy, Resize
from engine.scheduling.blocks import BlockPool


class TieredPool(BlockPool):
    def __init__(self, size: int, host_size: int) -> None:
        super().__init__(size)
        self.host = BlockPool(host_size)
        self.moves: list[Copy | Resize] = []
        self._unsaved: OrderedDict[int, None] = OrderedDict()  # the idle that are still to be saved

    def reach(self, hashes: Iterable[bytes]) -> tuple[int, list[int]]:
        """How many of the leading blocks either tier has, and the host blocks among those that VRAM lacks."""
        count, slots = 0, []
        for digest in hashes:
            if digest not in self._block_of:
                if (slot := self.host.find(digest)) is None:
                    break
                slots.append(slot)
            count += 1
        return count, slots

    def share(self, blocks: Sequence[int]) -> None:
        super().share(blocks)
        for block in blocks:
            self._unsaved.pop(block, None)

    def release(self, blocks: Sequence[int], worth_saving: bool = True) -> None:
        super().release(blocks)
        if worth_saving and self.host.size:
            self._unsaved.update((block, None) for block in reversed(blocks) if block in self._idle)

    def save(self, block: int, digest: bytes, kind: CopyKind, request_id: str | None = None) -> int | None:
        """Hold a host block with this one's content, or return None if all are held."""
        if (slot := self.host.find(digest)) is not None:
            self.host.share([slot])
        elif self.host.available:
            self.host.publish(slot := self.host.allocate(), digest)
            self.moves.append(Copy(kind, block, slot, request_id))
        return slot

    def restore(self, slot: int, block: int, digest: bytes, request_id: str) -> None:
        self.moves.append(Copy("restore", slot, block, request_id))
        self.publish(block, digest)

    def withdraw(self, blocks: Sequence[int]) -> None:
        """Take held blocks out of the cache in VRAM, so that they can be written."""
        for block in blocks:
            self._spare(block, "save")
            self._forget(block)

    def save_ahead(self, most: int) -> None:
        """Save the blocks that are next to go, so that no pass has to wait for that.

        They then take room in both tiers, so they are kept to a quarter of the host's.
        """
        missing = self.host.size // 4 - (self.available - len(self._unsaved))
        for _ in range(min(most, missing, len(self._unsaved))):
            self._spare(next(iter(self._unsaved)), "save_ahead")

    def grow(self, size: int) -> None:
        self._empty[:0] = reversed(range(self.size, size))
        self.holders += [0] * (size - self.size)
        self.size = size

    def shrink(self, size: int) -> dict[int, int]:
        """Evict until the rest fits, and move that below `size`. Returns the new numbers of those."""
        while len(self._empty) < self.size - size:
            self._empty.append(self._evict())
        used = [b for b in range(size, self.size) if self.holders[b] or b in self._idle]
        self._empty = [block for block in self._empty if block < size]
        moved = {block: self._empty.pop() for block in used}
        for old, new in moved.items():
            self.moves.append(Copy("compact", old, new))
            self.holders[new] = self.holders[old]
            if digest := self._hash_of.pop(old, None):
                self._hash_of[new], self._block_of[digest] = digest, new
        self._idle, self._unsaved = (
            OrderedDict.fromkeys(moved.get(block, block) for block in each)
            for each in (self._idle, self._unsaved)
        )
        del self.holders[size:]
        self.size = size
        return moved

    def _evict(self) -> int:
        if (block := next(iter(self._idle))) in self._unsaved:
            self._spare(block, "save")
        return super()._evict()

    def _spare(self, block: int, kind: CopyKind) -> None:
        self._unsaved.pop(block, None)
        if (slot := self.save(block, self._hash_of[block], kind)) is not None:
            self.host.release([slot])
