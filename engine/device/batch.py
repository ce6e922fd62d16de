"""A step's inputs, as the kernels read them."""

from dataclasses import dataclass

from torch import Tensor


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
    """For recurrent layers. A run is all of one sequence's tokens in the batch, including drafts.

    Each run has five fields: its first row, its length, its first position, the position to advance
    the state to, and where the state's blocks start in `block_tables`. Padding has a length of 0.
    """


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample each row of logits."""

    controls: Tensor
    """float32 [row, 4]: the temperature, top-k, top-p and log(min-p)."""
    keys: Tensor
    """int32 [row, 2]: the 64 bits that select the row's random noise."""
    has_filters: bool
    """Whether any row uses top-k, top-p or min-p."""
