"""A step's inputs, as the kernels read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

NOT_AN_ANCESTOR = 255


class TreeRow(NamedTuple):
    """The first fields of a row of `Trees.fields`. They are the same for all rows of one tree."""

    first_row: int
    """The tree's rows in this pass are consecutive, and no row comes before an ancestor's."""
    num_rows: int
    root_position: int
    num_slots: int
    """One more than the highest slot that these rows see. It is 0 for padding."""
    first_state_row: int
    """Where `TreeStates` holds slot 1."""
    state_table_start: int
    """Where the blocks of the sequence's recurrent state start in `Batch.block_tables`."""


@dataclass(frozen=True, slots=True)
class Trees:
    """The draft trees of a pass, with a row for each decode. A decode without a draft is a lone root.

    A row sees all positions before its root, and its ancestors' slots. The KV of slot s is stored as if
    its position were s after the root's.
    """

    fields: Tensor
    """int32 [row, field]: a `TreeRow`, and then the slots of the row, its parent, and so on.

    Those are for the convolution of recurrent layers. Beyond the root's 0 they go on with -1, -2 and so on.
    """
    draft_starts: Tensor
    """int32 [row], with the stride of `fields`: the first row of each tree that has draft tokens, then -1."""
    distances: Tensor
    """uint8 [row, slot]: 0 at the row's own slot, 1 at its parent's, and so on, or NOT_AN_ANCESTOR."""

    def each(self) -> list[TreeRow]:
        """Returns each tree's fields, without the padding. It waits for the device."""
        rows = map(TreeRow._make, self.fields[:, : len(TreeRow._fields)].tolist())
        return [tree for index, tree in enumerate(rows) if tree.first_row == index and tree.num_slots]


@dataclass(frozen=True, slots=True)
class Batch:
    """The chunks' tokens lie end to end, a row for each. All tensors are int32 and on the device."""

    # These have an entry for each token.
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where the token's KV goes: block * BLOCK_TOKENS + offset. It is -1 for padding."""

    # These have an entry for each chunk.
    last_rows: Tensor
    """The row of the chunk's last token."""
    query_lengths: Tensor
    """The tokens in the chunk."""
    sequence_lengths: Tensor
    """The tokens in the sequence, up to the chunk's end. It is 0 for padding."""
    table_starts: Tensor
    """Where the sequence's block table starts in `block_tables`."""

    block_tables: Tensor
    num_decodes: int
    """The first so many chunks have one token each."""
    max_query_length: int
    runs: Tensor | None = None
    """For recurrent layers. A run is all of one sequence's tokens in the batch, including a chain of
    draft tokens. Of a tree, it has only the root.

    Each run has five fields: its first row, its length, its first position, the position to advance
    the state to, and where the state's blocks start in `block_tables`. Padding has a length of 0.
    """
    trees: Trees | None = None
    by_layer: Mapping[int, "Batch"] = field(default_factory=dict)
    """For the layers of window tables. Their entries for blocks before the window may be anything."""

    def for_layer(self, layer: int) -> "Batch":
        """Returns the batch with the KV slots and block tables of this attention layer."""
        return self.by_layer.get(layer, self)


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample each row of logits."""

    controls: Tensor
    """float32 [row, 4]: the temperature, top-k, top-p and log(min-p)."""
    keys: Tensor
    """int32 [row, 2]: the 64 bits that select the row's random noise."""
    has_filters: bool
    """Whether any row uses top-k, top-p or min-p."""


@dataclass(frozen=True, slots=True)
class Penalties:
    """How to change some rows of logits before sampling. Each tensor but `entries` has a row for each."""

    entries: Tensor
    """int32 [entry, column]: the sequences' `PenaltyTable`s, end to end."""
    rows: Tensor
    """int32 [row, 4]: the row of logits, its first entry, its number of entries, and 1 to ban stop ids."""
    strengths: Tensor
    """float32 [row, 3]: the repetition, presence and frequency penalties."""
    draft_tokens: Tensor
    """int32 [row, token]: what is assumed to follow the output, padded with -1."""
    max_entries: int
