"""Products straight from quantised rows, and unpacking for cuBLAS.

Layout: `engine.device.quantised` has the rows, which are read here as 32-bit words. `x` is [token, columns]
and `out` [token, rows], each with its own row stride. A program owns a few rows and walks along them, so a
matrix gives the same bits whole as tile by tile.
"""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.quantised import ZERO_MASK, Quantised

_ZERO_MASK = tl.constexpr(ZERO_MASK)
_TWO_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def _values(lines, start, FORMAT: tl.constexpr, BLOCK: tl.constexpr):
    """float32 [row, word, field] for BLOCK columns from `start`. `lines` is [row, 1], and points to each."""
    COLUMNS: tl.constexpr = FORMAT[0]
    FIELDS: tl.constexpr = 32 // FORMAT[1]
    word = start // FIELDS + tl.arange(0, BLOCK // FIELDS)[None, :]
    inside = word < COLUMNS // FIELDS
    codes = tl.load(lines + word, mask=inside, other=0)[:, :, None]
    scale = tl.load(lines + COLUMNS // FIELDS + word // (FORMAT[2] // FIELDS), mask=inside, other=0)[
        :, :, None
    ]
    codes = codes >> tl.arange(0, FIELDS)[None, None, :] * FORMAT[1]
    if FORMAT[3]:
        # Below a float16's sign and top exponent bit, an e4m3 code spells a 256th of its value.
        halves = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * (scale.to(tl.float32, bitcast=True) * 256)
    else:
        # A small integer in the mantissa of 2**23 needs no conversion.
        code = (codes & (1 << FORMAT[1]) - 1 | _TWO_TO_23).to(tl.float32, bitcast=True)
        zero = (scale & _ZERO_MASK | _TWO_TO_23).to(tl.float32, bitcast=True)
        values = (code - zero) * (scale & ~_ZERO_MASK).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _halves(pairs, DTYPE: tl.constexpr):
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def _unscaled(lines, first, word, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """[row, column] of the group that starts at `first`, before its scale. Any float type holds that exactly.

    Codes become floats by where their bits are put, two at a time if they can, since conversions are slow.
    """
    BRAIN: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if BRAIN else tl.float16
    pair = first // 2 + tl.arange(0, FORMAT[2] // 2)[None, :]
    if FORMAT[1] == 4:
        BASE: tl.constexpr = 0x4300 if BRAIN else 0x6400  # the power of two whose last bit is worth one
        codes = tl.load(lines.to(tl.pointer_type(tl.uint8)) + pair).to(tl.uint32)
        zero = (word & _ZERO_MASK | BASE).to(tl.uint16).to(HALF, bitcast=True)
        values = _halves(codes * 0x1001 & 0xF000F | BASE * 0x10001, HALF) - zero
    elif FORMAT[3]:
        GAP: tl.constexpr = 4 if BRAIN else 1  # the exponent bits that e4m3 lacks
        codes = tl.load(lines.to(tl.pointer_type(tl.uint16)) + pair).to(tl.uint32)
        codes = codes << 8 & 0xFF00 | codes << 16
        values = _halves(codes & 0x80008000 | (codes & 0x7F007F00) >> GAP, HALF)
        values *= tl.full([], 2.0**120 if BRAIN else 256.0, HALF)
    else:
        codes = tl.load(lines.to(tl.pointer_type(tl.uint16)) + pair).to(tl.int32)
        zero = (word & _ZERO_MASK | _TWO_TO_23).to(tl.float32, bitcast=True)
        values = (tl.interleave(codes & 0xFF, codes >> 8) | _TWO_TO_23).to(tl.float32, bitcast=True) - zero
    return values.to(DTYPE)


@triton.jit
def product(inputs, present, lines, FORMAT: tl.constexpr, BLOCK: tl.constexpr):
    """[row, token], where `inputs` is [1, token] and points to each that is `present`.

    It multiplies by a group's codes, and applies the scale to the sum. BLOCK divides the row.
    """
    GROUP: tl.constexpr = FORMAT[2]
    result = tl.zeros([lines.shape[0], inputs.shape[1]], tl.float32)
    for start in range(0, FORMAT[0], BLOCK):
        for offset in tl.static_range(0, BLOCK, GROUP):
            first = start + offset
            word = tl.load(lines + FORMAT[0] * FORMAT[1] // 32 + first // GROUP)
            x = tl.load(inputs + first + tl.arange(0, GROUP)[:, None], mask=present, other=0.0)
            sums = tl.dot(_unscaled(lines, first, word, FORMAT, x.dtype), x, input_precision="ieee")
            result += sums * (word if FORMAT[3] else word & ~_ZERO_MASK).to(tl.float32, bitcast=True)
    return result


@triton.jit(do_not_specialize=["rows"])
def _one_token_quantised(
    x, words, bias, out, rows, stride, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    FIELDS: tl.constexpr = 32 // FORMAT[1]
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    lines = words + (row % rows).to(tl.int64)[:, None] * stride
    column = (tl.arange(0, BLOCK // FIELDS)[:, None] * FIELDS + tl.arange(0, FIELDS)[None, :])[None, :, :]
    sums = tl.zeros([BLOCK_ROWS, BLOCK // FIELDS], tl.float32)
    for start in range(0, FORMAT[0], BLOCK):
        factors = tl.load(x + start + column, mask=start + column < FORMAT[0], other=0.0).to(tl.float32)
        sums += tl.sum(_values(lines, start, FORMAT, BLOCK) * factors, axis=2)
    result = tl.sum(sums, axis=1)
    if bias is not None:
        result += tl.load(bias + row % rows).to(tl.float32)
    tl.store(out + row, result, mask=row < rows)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _multiply_quantised(
    x,
    words,
    bias,
    out,
    tokens,
    rows,
    stride,
    x_stride,
    out_stride,
    FORMAT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :]
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lines = words + (row % rows).to(tl.int64) * stride
    result = product(x + token * x_stride, token < tokens, lines, FORMAT, BLOCK)
    if bias is not None:
        result += tl.load(bias + row % rows).to(tl.float32)
    tl.store(out + token * out_stride + row, result, mask=(row < rows) & (token < tokens))


@triton.jit(do_not_specialize=["rows"])
def _dequantise(
    words, out, rows, stride, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """`out` is contiguous."""
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    start = tl.program_id(0) * BLOCK
    column = start + tl.arange(0, BLOCK)[None, :]
    values = tl.reshape(_values(words + row % rows * stride, start, FORMAT, BLOCK), [BLOCK_ROWS, BLOCK])
    tl.store(out + row * FORMAT[0] + column, values, mask=(row < rows) & (column < FORMAT[0]))


def format_of(weight: Quantised) -> tuple[int, int, int, bool]:
    """A row's columns, a code's bits, a group's columns, and whether the codes are fp8."""
    return weight.columns, weight.scheme.bits, weight.scheme.group, weight.scheme.kind == "fp8"


def block_columns(weight: Quantised, x: Tensor) -> int:
    return gcd(weight.columns, 512 // x.element_size())


def _blocks(tokens: int) -> tuple[int, int, int, int]:
    """A program's tokens, rows, warps and pipeline stages: the fastest on an H100."""
    return (8, 16, 1, 3) if tokens <= 8 else (16 if tokens <= 16 else 32, 32, 2, 3)


def multiply(x: Tensor, weight: Quantised, bias: Tensor | None, out: Tensor) -> None:
    tokens, rows, words = len(x), len(weight.lines), weight.lines.view(torch.int32)
    if tokens == 1:
        _one_token_quantised[(triton.cdiv(rows, 8),)](
            x, words, bias, out, rows, words.stride(0), format_of(weight), 8, 1024, num_warps=4
        )
        return
    block_tokens, block_rows, warps, stages = _blocks(tokens)
    _multiply_quantised[(triton.cdiv(tokens, block_tokens), triton.cdiv(rows, block_rows))](
        *(x, words, bias, out, tokens, rows, words.stride(0), x.stride(0), out.stride(0)),
        *(format_of(weight), block_tokens, block_rows, block_columns(weight, x)),
        num_warps=warps,
        num_stages=stages,
    )


def unpack(weight: Quantised, out: Tensor) -> None:
    (rows, columns), words = out.shape, weight.lines.view(torch.int32)
    _dequantise[(triton.cdiv(columns, 512), triton.cdiv(rows, 8))](
        words, out, rows, words.stride(0), format_of(weight), 8, 512
    )
