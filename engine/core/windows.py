"""The block tables of the layers with a sliding window, which free the KV that has left it.

All blocks have one size, and a block holds 16 tokens of the layers of one table. A sequence's main
table keeps all its blocks. Its window tables keep only the last window, and slide together. Every
length and position in this module is in blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from engine.core.spec import AttentionGroup, ModelSpec

MIN_CHUNK_BLOCKS = 8
"""A prompt's chunks may shrink to this length, if the pool has no blocks for longer ones."""


@dataclass(frozen=True, slots=True)
class WindowLayout:
    """A model's window tables. By default there are none, and the main table has every layer."""

    layers: tuple[tuple[int, ...], ...] = ()
    """The layers of each window table."""
    window_blocks: int = 0
    """How many blocks before its own a token can see."""

    @property
    def num_tables(self) -> int:
        return len(self.layers)

    @property
    def blocks_per_position(self) -> int:
        """The blocks that hold the same 16 tokens: one in each table, including the main table."""
        return 1 + len(self.layers)

    def groups_by_table(self, spec: ModelSpec) -> list[list[AttentionGroup]]:
        """Returns the part of each attention group that each table has. The main table comes first."""
        table_by_layer = {layer: table for table, layers in enumerate(self.layers, 1) for layer in layers}
        tables: list[list[AttentionGroup]] = [[] for _ in range(self.blocks_per_position)]
        for group in spec.attention_groups:
            for table, groups in enumerate(tables):
                layers = tuple(layer for layer in group.layers if table_by_layer.get(layer, 0) == table)
                if layers:
                    groups.append(replace(group, layers=layers))
        return tables

    def values_by_table(self, spec: ModelSpec) -> list[int]:
        """Returns how many key and value elements one token has in each of those tables."""
        return [sum(group.values_per_token for group in groups) for groups in self.groups_by_table(spec)]

    def window_before(self, position: int) -> range:
        """Returns the earlier blocks that the tokens of the block at this position can see."""
        return range(max(position - self.window_blocks, 0), position)

    def num_blocks_held(self, length: int, chunk_blocks: int = MIN_CHUNK_BLOCKS) -> int:
        """Returns the most blocks that a sequence's window tables hold while it computes such chunks."""
        # A chunk may start in the middle of a block.
        return self.num_tables * min(length, self.window_blocks + chunk_blocks + 1)

    def longest_sequence(self, num_blocks: int) -> int:
        """Returns the length of the longest sequence whose tables all fit in so many blocks."""
        return max(num_blocks // self.blocks_per_position, num_blocks - self.num_blocks_held(num_blocks))

    def hashes(self, block_hashes: Iterable[bytes]) -> list[bytes]:
        """Returns the window tables' hashes for these blocks of the main table, position by position.

        They are one byte longer, so they equal no hash of the main table.
        """
        suffixes = [table.to_bytes() for table in range(self.num_tables)]
        return [block_hash + suffix for block_hash in block_hashes for suffix in suffixes]

    def transfer_hashes(self, block_hashes: Sequence[bytes]) -> list[bytes]:
        """Returns these hashes of the main table, and then those of the window at their end."""
        window_start = self.window_before(len(block_hashes)).start
        return [*block_hashes, *self.hashes(block_hashes[window_start:])]

    def num_transfer_blocks(self, length: int) -> int:
        """Returns how many hashes `transfer_hashes` gives for so many."""
        return length + self.num_tables * min(length, self.window_blocks)

    def longest_hit(
        self, max_length: int, block_hash: Callable[[int], bytes], is_cached: Callable[[bytes], bool]
    ) -> int:
        """Returns the longest prefix whose last window is cached. `block_hash` takes a position."""
        length = max_length
        while True:
            for position in self.window_before(length):
                if not all(map(is_cached, self.hashes([block_hash(position)]))):
                    # The window of every length in between has this position too.
                    length = position
                    break
            else:
                return length


@dataclass(slots=True, eq=False)
class WindowTables:
    """The blocks that one sequence has in its window tables."""

    num_tables: int = 0
    start: int = 0
    """The position of the first blocks. Those before have been freed."""
    blocks: list[int] = field(default_factory=list)
    """Position by position, a block for each table."""

    @property
    def end(self) -> int:
        return self.start + len(self.blocks) // self.num_tables

    def between(self, start: int, end: int) -> list[int]:
        """Returns the blocks of these positions."""
        assert start >= self.start
        return self.blocks[(start - self.start) * self.num_tables : (end - self.start) * self.num_tables]
