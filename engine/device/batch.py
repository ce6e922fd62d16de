"""A step's inputs as the ops read them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The chunks' tokens lie end to end. All tensors are int32 and on the device."""

    # For each token:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where its KV goes: block * BLOCK_TOKENS + offset, or -1 for padding."""

    # For each chunk:
    last_rows: Tensor
    counts: Tensor
    lengths: Tensor
    """Tokens in the sequence up to the chunk's end, or 0 for padding."""
    table_starts: Tensor
    """Where its list of blocks begins in `block_tables`."""

    block_tables: Tensor
    decodes: int
    """How many chunks, at the front, have one token."""
    longest: int
    """The most tokens in one chunk."""
    runs: Tensor | None = None
    """For recurrent layers, a row for each sequence's consecutive tokens, drafted ones included: their first
    row, their count, the first one's position, the boundary at which to leave the state, and where the
    state's blocks begin in `block_tables`. Padding has a count of 0."""


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample each row of logits."""

    controls: Tensor
    """float32 [row, 4]: temperature, top-k, top-p and log(min-p)."""
    keys: Tensor
    """int32 [row, 2]: the 64 bits that select the row's noise."""
    filtered: bool
    """Whether any row uses top-k, top-p or min-p."""
