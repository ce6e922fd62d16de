"""Matrix products with raw weights for a few tokens, where the time goes into reading the weights once.

Shapes:
    x       [num_tokens, num_columns], with its own row stride
    weight  [num_rows, num_columns], contiguous
    bias    [num_rows], or None
    out     [num_tokens, num_rows], with its own row stride

A program owns a few weight rows, and sums along them in an order that depends only on their length. The
result therefore has the same bits whether a matrix is multiplied whole or tile by tile.
"""

import triton
import triton.language as tl
from torch import Tensor

_MAX_TOKENS = 16


@triton.jit(do_not_specialize=["num_rows"])
def _gemv_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    num_rows,
    num_columns,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Computes weight @ x + bias for one token. A program computes BLOCK_ROWS outputs."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    # Rows past the end read the last row again, so that the loads need no row mask.
    clamped_rows = tl.minimum(rows, num_rows - 1).to(tl.int64)
    row_ptrs = weight_ptr + clamped_rows[:, None] * num_columns

    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, num_columns, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        column_mask = columns < num_columns
        weight = tl.load(
            row_ptrs + columns,
            mask=column_mask,
            other=0.0,
            eviction_policy="evict_first",  # each weight is read only once
        ).to(tl.float32)
        x = tl.load(x_ptr + columns, mask=column_mask, other=0.0).to(tl.float32)
        accumulator += weight * x

    result = tl.sum(accumulator, axis=1)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + rows, mask=rows < num_rows).to(tl.float32)
    tl.store(out_ptr + rows, result, mask=rows < num_rows)


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def _small_gemm_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    num_rows,
    num_columns,
    x_stride,
    out_stride,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Computes x @ weight.T + bias on tensor cores, for at most BLOCK_TOKENS tokens.

    A program computes BLOCK_ROWS outputs of every token, as a [row, token] block.
    """
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tokens = tl.arange(0, BLOCK_TOKENS)[None, :]
    columns = tl.arange(0, BLOCK_COLUMNS)
    # Rows past the end read the last row again, so that the loads need no row mask.
    clamped_rows = tl.minimum(rows, num_rows - 1).to(tl.int64)
    weight_ptrs = weight_ptr + clamped_rows * num_columns + columns[None, :]
    x_ptrs = x_ptr + tokens * x_stride + columns[:, None]

    result = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for start in range(0, num_columns, BLOCK_COLUMNS):
        column_mask = columns < num_columns - start
        weight = tl.load(
            weight_ptrs + start,
            mask=column_mask[None, :],
            other=0.0,
            eviction_policy="evict_first",  # each weight is read only once
        )
        x_mask = column_mask[:, None] & (tokens < num_tokens)
        x = tl.load(x_ptrs + start, mask=x_mask, other=0.0)
        result = tl.dot(weight, x, result)

    if bias_ptr is not None:
        result += tl.load(bias_ptr + rows, mask=rows < num_rows).to(tl.float32)
    out_mask = (rows < num_rows) & (tokens < num_tokens)
    tl.store(out_ptr + tokens * out_stride + rows, result, mask=out_mask)


def serves(x: Tensor) -> bool:
    """Returns whether `linear` supports this input: a few tokens of a 16-bit type."""
    return len(x) <= _MAX_TOKENS and x.element_size() == 2


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Writes x @ weight.T + bias to `out`."""
    num_tokens = len(x)
    num_rows, num_columns = weight.shape

    if num_tokens == 1:
        block_rows = 4
        _gemv_kernel[(triton.cdiv(num_rows, block_rows),)](
            x_ptr=x,
            weight_ptr=weight,
            bias_ptr=bias,
            out_ptr=out,
            num_rows=num_rows,
            num_columns=num_columns,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=1024,
            num_warps=4,
        )
    else:
        block_rows = 32
        _small_gemm_kernel[(triton.cdiv(num_rows, block_rows),)](
            x_ptr=x,
            weight_ptr=weight,
            bias_ptr=bias,
            out_ptr=out,
            num_tokens=num_tokens,
            num_rows=num_rows,
            num_columns=num_columns,
            x_stride=x.stride(0),
            out_stride=out.stride(0),
            BLOCK_TOKENS=_MAX_TOKENS,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=256,
            num_warps=4,
            num_stages=4,
        )
