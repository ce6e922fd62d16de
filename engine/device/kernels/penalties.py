"""Penalties, `logit_bias` and `min_tokens`, applied to the few logits that they change.

`logits` is contiguous float32 [num_rows, vocab_size]. `Penalties` describes the other arguments. A program
handles some entries of one row, and the grid is (entry block, row).
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.core import penalty_table
from engine.device.batch import Penalties

_BLOCK_ENTRIES = tl.constexpr(512)
_NUM_COLUMNS = tl.constexpr(penalty_table.NUM_COLUMNS)
_TOKEN_ID = tl.constexpr(penalty_table.TOKEN_ID)
_OUTPUT_COUNT = tl.constexpr(penalty_table.OUTPUT_COUNT)
_FLAGS = tl.constexpr(penalty_table.FLAGS)
_BIAS = tl.constexpr(penalty_table.BIAS)
_IN_PROMPT = tl.constexpr(penalty_table.IN_PROMPT)
_IS_STOP = tl.constexpr(penalty_table.IS_STOP)
_NUM_ROW_FIELDS = tl.constexpr(4)
_NUM_STRENGTHS = tl.constexpr(3)


@triton.jit
def _locate(logits_ptr, entries_ptr, rows_ptr, originals_ptr, max_entries, VOCAB_SIZE: tl.constexpr):
    """Points to this program's entries, their logits and their saved logits. Also returns ids and a mask."""
    row_ptr = rows_ptr + tl.program_id(1) * _NUM_ROW_FIELDS
    entries = tl.program_id(0) * _BLOCK_ENTRIES + tl.arange(0, _BLOCK_ENTRIES)
    entry_ptrs = entries_ptr + (tl.load(row_ptr + 1) + entries) * _NUM_COLUMNS
    token_ids = tl.load(entry_ptrs + _TOKEN_ID, mask=entries < tl.load(row_ptr + 2), other=VOCAB_SIZE)
    logit_ptrs = logits_ptr + tl.load(row_ptr).to(tl.int64) * VOCAB_SIZE + token_ids
    original_ptrs = originals_ptr + tl.program_id(1) * max_entries + entries
    # A draft model's vocabulary may lack the last few ids, and a config may name any stop id.
    return entry_ptrs, logit_ptrs, original_ptrs, token_ids, (token_ids >= 0) & (token_ids < VOCAB_SIZE)


@triton.jit(do_not_specialize=["max_entries", "max_depth"])
def _apply_penalties_kernel(
    logits_ptr,
    entries_ptr,
    rows_ptr,
    strengths_ptr,
    draft_tokens_ptr,
    originals_ptr,
    max_entries,
    max_depth,
    VOCAB_SIZE: tl.constexpr,
):
    row = tl.program_id(1)
    entry_ptrs, logit_ptrs, original_ptrs, token_ids, mask = _locate(
        logits_ptr, entries_ptr, rows_ptr, originals_ptr, max_entries, VOCAB_SIZE
    )
    logits = tl.load(logit_ptrs, mask=mask)
    tl.store(original_ptrs, logits, mask=mask)
    flags = tl.load(entry_ptrs + _FLAGS, mask=mask)
    counts = tl.load(entry_ptrs + _OUTPUT_COUNT, mask=mask)
    for depth in range(max_depth):
        counts += (token_ids == tl.load(draft_tokens_ptr + row * max_depth + depth)).to(tl.int32)

    repetition = tl.load(strengths_ptr + row * _NUM_STRENGTHS)
    presence = tl.load(strengths_ptr + row * _NUM_STRENGTHS + 1)
    frequency = tl.load(strengths_ptr + row * _NUM_STRENGTHS + 2)
    is_seen = (counts > 0) | ((flags & _IN_PROMPT) > 0)
    logits = tl.where(is_seen, tl.where(logits > 0, logits / repetition, logits * repetition), logits)
    biases = tl.load(entry_ptrs + _BIAS, mask=mask).to(tl.float32, bitcast=True)
    logits += biases - frequency * counts - tl.where(counts > 0, presence, 0.0)
    bans_stops = tl.load(rows_ptr + row * _NUM_ROW_FIELDS + 3)
    logits += tl.where((flags & _IS_STOP) * bans_stops > 0, float("-inf"), 0.0)
    tl.store(logit_ptrs, logits, mask=mask)


@triton.jit(do_not_specialize=["max_entries"])
def _undo_penalties_kernel(
    logits_ptr, entries_ptr, rows_ptr, originals_ptr, max_entries, VOCAB_SIZE: tl.constexpr
):
    _, logit_ptrs, original_ptrs, _, mask = _locate(
        logits_ptr, entries_ptr, rows_ptr, originals_ptr, max_entries, VOCAB_SIZE
    )
    tl.store(logit_ptrs, tl.load(original_ptrs, mask=mask), mask=mask)


def _grid(penalties: Penalties) -> tuple[int, int]:
    return triton.cdiv(penalties.max_entries, _BLOCK_ENTRIES.value), len(penalties.rows)


def apply_penalties(logits: Tensor, penalties: Penalties) -> Tensor:
    originals = logits.new_empty(len(penalties.rows), penalties.max_entries)
    _apply_penalties_kernel[_grid(penalties)](
        logits_ptr=logits,
        entries_ptr=penalties.entries,
        rows_ptr=penalties.rows,
        strengths_ptr=penalties.strengths,
        draft_tokens_ptr=penalties.draft_tokens,
        originals_ptr=originals,
        max_entries=penalties.max_entries,
        max_depth=penalties.draft_tokens.shape[1],
        VOCAB_SIZE=logits.shape[1],
    )
    return originals


def undo_penalties(logits: Tensor, penalties: Penalties, originals: Tensor) -> None:
    _undo_penalties_kernel[_grid(penalties)](
        logits_ptr=logits,
        entries_ptr=penalties.entries,
        rows_ptr=penalties.rows,
        originals_ptr=originals,
        max_entries=penalties.max_entries,
        VOCAB_SIZE=logits.shape[1],
    )
