"""The interface between the KV cache manager and one kind of layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from engine.core.step import Chunk
from engine.scheduling.sequence import Sequence
from engine.scheduling.tiered_pool import TieredPool


class HashedBlock(NamedTuple):
    block: int
    block_hash: bytes


@dataclass(frozen=True, slots=True)
class CachedBlocks:
    """Where the blocks of a cache hit are, by hash. Each is in one of the two maps."""

    in_vram: dict[bytes, int]
    in_host: dict[bytes, int]

    def take(self, pool: TieredPool, hashes: list[bytes], num_blocks: int, request_id: str) -> list[int]:
        """Returns so many blocks in VRAM. The first ones have the KV of `hashes`, and the rest are new."""
        # All blocks are allocated first, so that the saves and the restores each form one batch.
        blocks = [
            self.in_vram[block_hash] if block_hash in self.in_vram else pool.allocate()
            for block_hash in hashes
        ]
        blocks += [pool.allocate() for _ in range(len(hashes), num_blocks)]
        for block_hash, block in zip(hashes, blocks, strict=False):
            if block_hash in self.in_host:
                pool.restore(self.in_host[block_hash], block, block_hash, request_id)
        return blocks


class LayerGroupCache(ABC):
    """Manages the blocks in which a group of layers remembers each sequence's past.

    All groups take their blocks from one pool, and share one prefix cache.
    """

    can_resume_at_any_block: ClassVar[bool]
    """Whether a sequence can skip a cached prefix one block at a time."""
    survives_interrupted_pass: ClassVar[bool]
    """Whether a forward pass that stopped half way can simply be run again."""

    @abstractmethod
    def blocks_of(self, sequence: Sequence) -> list[int]:
        """Returns the sequence's own list of its blocks in this group."""

    @abstractmethod
    def num_blocks_to_reserve(self, sequence: Sequence) -> int:
        """Returns how many blocks admission must count for the sequence."""

    @abstractmethod
    def num_missing_blocks(self, sequence: Sequence, length: int) -> int:
        """Returns how many blocks to append to a running sequence's, so that it can reach this length."""

    @abstractmethod
    def free_last_position(self, sequence: Sequence) -> None:
        """Releases the blocks of the last 16 positions, which hold only draft tokens."""

    @abstractmethod
    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        """Returns the length in blocks of the longest prefix after which this group can resume.

        The result is at most `max_blocks`, and at least what the sequence has computed.
        """

    @abstractmethod
    def hashes_to_resume(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        """Returns the hashes of the cached blocks that it needs to resume after that prefix."""

    def prepare_to_skip(self, sequence: Sequence, num_blocks: int) -> bool:
        """Is called before a running sequence resumes further on. Returns False if it lacks room for that."""
        return True

    @abstractmethod
    def resume(self, sequence: Sequence, num_blocks: int, cached: CachedBlocks) -> None:
        """Gives the sequence its blocks, so that it continues after a prefix of so many blocks.

        The group takes over one reference to each of its blocks in `cached.in_vram`.
        """

    @abstractmethod
    def next_cache_key(self, sequence: Sequence) -> bytes | None:
        """Returns the hash of the next prefix that the sequence will make resumable, if any."""

    @abstractmethod
    def prepare_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Fills in the group's fields of a chunk. It may shorten the chunk."""

    @abstractmethod
    def commit_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        """Adds to the cache what a chunk has computed."""

    @abstractmethod
    def checkpoint(self, sequence: Sequence, chunk: Chunk, count_spare_blocks: Callable[[], int]) -> None:
        """Copies into the cache anything that the sequence's next chunk would overwrite."""

    @abstractmethod
    def cache_before_release(self, sequence: Sequence) -> None:
        """Adds to the cache what becomes reusable now that the sequence stops running."""

    @abstractmethod
    def blocks_to_swap(self, sequence: Sequence) -> list[HashedBlock]:
        """Returns the blocks to keep in host RAM, so that a preempted sequence need not recompute."""
