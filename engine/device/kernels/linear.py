"""Matrix products for a few tokens, where the time goes into reading the weights once.

Layout: `x` is [token, columns] and `out` [token, rows], each with its own row stride; `weight` is contiguous
[rows, columns]. A program owns a few weight rows and sums along them in an order that depends on nothing but
their length. So a matrix gives the same bits whole as tile by tile.
"""

import triton
import triton.language as tl
from torch import Tensor

_MAX_TOKENS = 16


@triton.jit(do_not_specialize=["rows"])
def _one_token(x, weight, bias, out, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    lines = weight + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * columns
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, columns, BLOCK_COLUMNS):
        column = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        values = tl.load(lines + column, mask=column < columns, other=0.0, eviction_policy="evict_first")
        sums += values.to(tl.float32) * tl.load(x + column, mask=column < columns, other=0.0).to(tl.float32)
    result = tl.sum(sums, axis=1)
    if bias is not None:
        result += tl.load(bias + row, mask=row < rows).to(tl.float32)
    tl.store(out + row, result, mask=row < rows)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _few_tokens(
    x,
    weight,
    bias,
    out,
    tokens,
    rows,
    columns,
    x_stride,
    out_stride,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token = tl.arange(0, BLOCK_TOKENS)[None, :]
    column = tl.arange(0, BLOCK_COLUMNS)
    lines = weight + tl.minimum(row, rows - 1).to(tl.int64) * columns + column[None, :]
    inputs = x + token * x_stride + column[:, None]
    result = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for start in range(0, columns, BLOCK_COLUMNS):
        inside = column < columns - start
        values = tl.load(lines + start, mask=inside[None, :], other=0.0, eviction_policy="evict_first")
        result = tl.dot(
            values, tl.load(inputs + start, mask=inside[:, None] & (token < tokens), other=0.0), result
        )
    if bias is not None:
        result += tl.load(bias + row, mask=row < rows).to(tl.float32)
    tl.store(out + token * out_stride + row, result, mask=(row < rows) & (token < tokens))


def serves(x: Tensor) -> bool:
    return len(x) <= _MAX_TOKENS and x.element_size() == 2


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    tokens, (rows, columns) = len(x), weight.shape
    if tokens == 1:
        _one_token[(triton.cdiv(rows, 4),)](x, weight, bias, out, rows, columns, 4, 1024, num_warps=4)
        return
    _few_tokens[(triton.cdiv(rows, 32),)](
        *(x, weight, bias, out, tokens, rows, columns, x.stride(0), out.stride(0)),
        *(16, 32, 256),
        num_warps=4,
        num_stages=4,
    )
