"""The layout of a sequence's recurrent state in the blocks that it takes from the KV pool.

For each gated delta layer, the state holds three things:

- each head's matrix, as it was at a block boundary;
- the position of that boundary;
- a replay buffer with the layer's inputs from just before the boundary onward.

Every forward pass replays the buffer from the boundary. So a rejected draft token needs no undoing,
and a state is always a valid checkpoint for its boundary.
"""

from dataclasses import dataclass

from engine.core.sizes import ITEM_BYTES, DType, round_up
from engine.core.spec import GatedDeltaConfig

REPLAY_BUFFER_TOKENS = 32
"""How many tokens beyond its state's position a sequence may compute, including draft tokens."""
_FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True)
class StateLayout:
    """A page is the usable part of one block. Offsets count through a state's pages, end to end."""

    config: GatedDeltaConfig
    dtype: DType
    """The dtype of the replay buffer. The matrices and the position are float32."""
    num_layers: int
    block_bytes: int
    first_page: int = 0
    """A draft model's state starts after the target model's."""

    @property
    def alignment(self) -> int:
        """Everything is aligned to this many values, so that no head's vector spans two pages."""
        return max(self.config.key_size, self.config.value_size)

    @property
    def alignment_bytes(self) -> int:
        return _FLOAT32_BYTES * self.alignment

    @property
    def page_bytes(self) -> int:
        return self.block_bytes // self.alignment_bytes * self.alignment_bytes

    @property
    def replay_rows(self) -> int:
        """A token's row in the replay buffer is its position modulo this."""
        return REPLAY_BUFFER_TOKENS + self.config.taps - 1

    @property
    def replay_columns(self) -> int:
        """A row has the convolution's channels, each head's beta, each head's decay, and padding."""
        return round_up(self.config.channels + 2 * self.config.value_heads, self.alignment)

    @property
    def position_offset_bytes(self) -> int:
        """Where the position is, from the start of a layer's state."""
        return _FLOAT32_BYTES * self.config.values * self.config.key_size

    @property
    def replay_offset_bytes(self) -> int:
        """Where the replay buffer is, from the start of a layer's state."""
        return self.position_offset_bytes + self.alignment_bytes

    @property
    def layer_bytes(self) -> int:
        replay_bytes = self.replay_rows * self.replay_columns * ITEM_BYTES[self.dtype]
        return round_up(self.replay_offset_bytes + replay_bytes, self.alignment_bytes)

    @property
    def end_page(self) -> int:
        state_bytes = round_up(self.num_layers * self.layer_bytes, self.page_bytes)
        return self.first_page + state_bytes // self.page_bytes

    def offset_bytes(self, layer: int) -> int:
        """Returns where a layer's state starts. `layer` counts only the recurrent layers."""
        return self.first_page * self.page_bytes + layer * self.layer_bytes
