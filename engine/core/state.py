"""Where a sequence's recurrent state lies in the blocks that it takes from the KV pool.

For each gated-delta layer it holds the heads' matrices as they were at a block boundary, that position, and
a tape of the layer's inputs from just before there. Every pass replays the tape from the boundary. So a
rejected draft needs no undoing, and a state is always a checkpoint of its boundary.
"""

from dataclasses import dataclass

from engine.core.sizes import ITEM_BYTES, DType, round_up
from engine.core.spec import GatedDeltaConfig

REPLAY_BUFFER_TOKENS = 32
"""How far beyond its boundary a sequence may compute, drafts included."""


@dataclass(frozen=True, slots=True)
class StateLayout:
    """Offsets count through the pages of a state, which are the starts of its blocks."""

    shape: GatedDeltaConfig
    dtype: DType
    """Of the tape. The matrices and the position are float32."""
    layers: int
    block_bytes: int
    first_page: int = 0
    """A draft model's state follows the model's."""

    @property
    def line(self) -> int:
        """No run of so many values that starts at a multiple of this spans two pages."""
        return max(self.shape.key_size, self.shape.value_size)

    @property
    def page_bytes(self) -> int:
        return self.block_bytes // (4 * self.line) * 4 * self.line

    @property
    def replay_rows(self) -> int:
        """A token's row is its position modulo this."""
        return REPLAY_BUFFER_TOKENS + self.shape.taps - 1

    @property
    def replay_columns(self) -> int:
        """The channels, each head's writing rate, each head's decay rate, and padding."""
        return round_up(self.shape.channels + 2 * self.shape.value_heads, self.line)

    @property
    def position_offset_bytes(self) -> int:
        """Within a layer, as the next is."""
        return 4 * self.shape.values * self.shape.key_size

    @property
    def replay_offset_bytes(self) -> int:
        return self.position_offset_bytes + 4 * self.line

    @property
    def layer_bytes(self) -> int:
        tape_bytes = self.replay_rows * self.replay_columns * ITEM_BYTES[self.dtype]
        return round_up(self.replay_offset_bytes + tape_bytes, 4 * self.line)

    @property
    def end_page(self) -> int:
        return self.first_page + -(-self.layers * self.layer_bytes // self.page_bytes)

    def offset_bytes(self, layer: int) -> int:
        """`layer` counts only the recurrent ones."""
        return self.first_page * self.page_bytes + layer * self.layer_bytes
