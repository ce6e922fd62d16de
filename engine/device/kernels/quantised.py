"""Matrix products straight from quantised rows, and dequantising for cuBLAS.

`engine.device.quantised` has the layout. These kernels read a row as 32-bit words.

Shapes:
    x    [num_tokens, num_columns], with its own row stride
    out  [num_tokens, num_rows], with its own row stride

A program owns a few rows, and sums along them. The result therefore has the same bits whether a
matrix is multiplied whole or tile by tile.

Conversions from integers to floats are slow. So these kernels place a code's bits into a float's.
"""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.quantised import ZERO_POINT_MASK, Quantised

_ZERO_POINT_MASK = tl.constexpr(ZERO_POINT_MASK)
# The bits of the float32 2**23. With a small integer n in its mantissa, it is 2**23 + n.
_TWO_TO_THE_23 = tl.constexpr(0x4B000000)


@triton.jit
def _plus_two_to_the_23(integers):
    return (integers | _TWO_TO_THE_23).to(tl.float32, bitcast=True)


@triton.jit
def _dequantise_block(
    row_ptrs,
    start,
    NUM_COLUMNS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Returns the weights from column `start` on, as float32 [row, word, code in the word]."""
    CODES_PER_WORD: tl.constexpr = 32 // CODE_BITS
    CODE_WORDS: tl.constexpr = NUM_COLUMNS // CODES_PER_WORD
    words = start // CODES_PER_WORD + tl.arange(0, BLOCK_COLUMNS // CODES_PER_WORD)[None, :]
    groups = words // (GROUP_SIZE // CODES_PER_WORD)
    mask = words < CODE_WORDS
    codes = tl.load(row_ptrs + words, mask=mask, other=0)[:, :, None]
    scale_words = tl.load(row_ptrs + CODE_WORDS + groups, mask=mask, other=0)[:, :, None]

    codes = codes >> (tl.arange(0, CODES_PER_WORD)[None, None, :] * CODE_BITS)
    if IS_FP8:
        # Placed below a float16's sign and top exponent bit, an e4m3 code reads as 1/256 of its value.
        half_bits = ((codes & 0x7F) << 7) | ((codes & 0x80) << 8)
        halves = half_bits.to(tl.uint16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * (scale_words.to(tl.float32, bitcast=True) * 256)
    else:
        levels = _plus_two_to_the_23(codes & ((1 << CODE_BITS) - 1))
        zero_points = _plus_two_to_the_23(scale_words & _ZERO_POINT_MASK)
        scales = (scale_words & ~_ZERO_POINT_MASK).to(tl.float32, bitcast=True)
        values = (levels - zero_points) * scales
    return values


@triton.jit
def _split_words(words, DTYPE: tl.constexpr):
    """Reads each 32-bit word as two 16-bit floats, the low half first."""
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def _unscaled_group(
    row_ptrs,
    start,
    scale_words,
    CODE_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """Returns a group's weights before their scale, as [row, column]. Any float type holds them exactly."""
    IS_BFLOAT16: tl.constexpr = tl.bfloat16 == DTYPE
    HALF_DTYPE: tl.constexpr = tl.bfloat16 if IS_BFLOAT16 else tl.float16
    # Codes are loaded and converted two at a time.
    pairs = start // 2 + tl.arange(0, GROUP_SIZE // 2)[None, :]
    if CODE_BITS == 4:
        # This is the power of two whose last mantissa bit is worth one.
        BASE: tl.constexpr = 0x4300 if IS_BFLOAT16 else 0x6400
        codes = tl.load(row_ptrs.to(tl.pointer_type(tl.uint8)) + pairs).to(tl.uint32)
        zero_points = ((scale_words & _ZERO_POINT_MASK) | BASE).to(tl.uint16).to(HALF_DTYPE, bitcast=True)
        # The multiplication copies the second code to bit 16.
        codes = (codes * 0x1001) & 0x000F000F
        values = _split_words(codes | (BASE * 0x10001), HALF_DTYPE) - zero_points
    elif IS_FP8:
        # HALF_DTYPE has this many more exponent bits than e4m3.
        GAP: tl.constexpr = 4 if IS_BFLOAT16 else 1
        codes = tl.load(row_ptrs.to(tl.pointer_type(tl.uint16)) + pairs).to(tl.uint32)
        # Each code moves to the top byte of a half of the word.
        codes = ((codes << 8) & 0xFF00) | (codes << 16)
        values = _split_words((codes & 0x80008000) | ((codes & 0x7F007F00) >> GAP), HALF_DTYPE)
        # This makes up for the difference between the exponent biases.
        values *= tl.full([], 2.0**120 if IS_BFLOAT16 else 2.0**8, HALF_DTYPE)
    else:
        codes = tl.load(row_ptrs.to(tl.pointer_type(tl.uint16)) + pairs).to(tl.int32)
        zero_points = _plus_two_to_the_23(scale_words & _ZERO_POINT_MASK)
        values = _plus_two_to_the_23(tl.interleave(codes & 0xFF, codes >> 8)) - zero_points
    return values.to(DTYPE)


@triton.jit
def dot(
    x_ptrs,
    token_mask,
    row_ptrs,
    NUM_COLUMNS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Returns weight @ x as [row, token]. `row_ptrs` is [row, 1], and `x_ptrs` is [1, token].

    It multiplies by a group's codes, and scales the sum. BLOCK_COLUMNS must divide NUM_COLUMNS.
    """
    CODE_WORDS: tl.constexpr = NUM_COLUMNS * CODE_BITS // 32
    result = tl.zeros([row_ptrs.shape[0], x_ptrs.shape[1]], tl.float32)
    for block_start in range(0, NUM_COLUMNS, BLOCK_COLUMNS):
        for offset in tl.static_range(0, BLOCK_COLUMNS, GROUP_SIZE):
            start = block_start + offset
            scale_words = tl.load(row_ptrs + CODE_WORDS + start // GROUP_SIZE)
            x = tl.load(x_ptrs + start + tl.arange(0, GROUP_SIZE)[:, None], mask=token_mask, other=0.0)
            weight = _unscaled_group(row_ptrs, start, scale_words, CODE_BITS, GROUP_SIZE, IS_FP8, x.dtype)
            sums = tl.dot(weight, x, input_precision="ieee")
            scale_bits = scale_words if IS_FP8 else scale_words & ~_ZERO_POINT_MASK
            result += sums * scale_bits.to(tl.float32, bitcast=True)
    return result


@triton.jit(do_not_specialize=["num_rows"])
def _quantised_gemv_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    num_rows,
    weight_stride,
    NUM_COLUMNS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Computes weight @ x + bias for one token. A program computes BLOCK_ROWS outputs."""
    CODES_PER_WORD: tl.constexpr = 32 // CODE_BITS
    BLOCK_WORDS: tl.constexpr = BLOCK_COLUMNS // CODES_PER_WORD
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    # Rows past the end wrap around, so that the loads need no row mask.
    wrapped_rows = rows % num_rows
    row_ptrs = weight_ptr + wrapped_rows.to(tl.int64)[:, None] * weight_stride
    columns = tl.arange(0, BLOCK_WORDS)[:, None] * CODES_PER_WORD + tl.arange(0, CODES_PER_WORD)[None, :]
    columns = columns[None, :, :]

    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_WORDS], tl.float32)
    for start in range(0, NUM_COLUMNS, BLOCK_COLUMNS):
        x = tl.load(x_ptr + start + columns, mask=start + columns < NUM_COLUMNS, other=0.0).to(tl.float32)
        weight = _dequantise_block(row_ptrs, start, NUM_COLUMNS, CODE_BITS, GROUP_SIZE, IS_FP8, BLOCK_COLUMNS)
        accumulator += tl.sum(weight * x, axis=2)

    result = tl.sum(accumulator, axis=1)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + wrapped_rows).to(tl.float32)
    tl.store(out_ptr + rows, result, mask=rows < num_rows)


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def _quantised_matmul_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    num_rows,
    weight_stride,
    x_stride,
    out_stride,
    NUM_COLUMNS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Computes x @ weight.T + bias. The grid is (token block, row block)."""
    tokens = tl.program_id(0) * TOKENS_PER_PROGRAM + tl.arange(0, TOKENS_PER_PROGRAM)[None, :]
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    wrapped_rows = rows % num_rows
    row_ptrs = weight_ptr + wrapped_rows.to(tl.int64) * weight_stride
    x_ptrs = x_ptr + tokens * x_stride
    token_mask = tokens < num_tokens

    result = dot(x_ptrs, token_mask, row_ptrs, NUM_COLUMNS, CODE_BITS, GROUP_SIZE, IS_FP8, BLOCK_COLUMNS)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + wrapped_rows).to(tl.float32)
    tl.store(out_ptr + tokens * out_stride + rows, result, mask=(rows < num_rows) & token_mask)


@triton.jit(do_not_specialize=["num_rows"])
def _dequantise_kernel(
    weight_ptr,
    out_ptr,
    num_rows,
    weight_stride,
    NUM_COLUMNS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_FP8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Writes the weights' values to a contiguous matrix. The grid is (column block, row block)."""
    start = tl.program_id(0) * BLOCK_COLUMNS
    columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row_ptrs = weight_ptr + rows % num_rows * weight_stride

    values = _dequantise_block(row_ptrs, start, NUM_COLUMNS, CODE_BITS, GROUP_SIZE, IS_FP8, BLOCK_COLUMNS)
    values = tl.reshape(values, [BLOCK_ROWS, BLOCK_COLUMNS])
    mask = (rows < num_rows) & (columns < NUM_COLUMNS)
    tl.store(out_ptr + rows * NUM_COLUMNS + columns, values, mask=mask)


def format_arguments(weight: Quantised) -> dict[str, int]:
    """Returns the compile-time arguments that describe the weight's format to a kernel."""
    return {
        "CODE_BITS": weight.scheme.bits,
        "GROUP_SIZE": weight.scheme.group,
        "IS_FP8": weight.scheme.kind == "fp8",
    }


def block_columns(weight: Quantised, x: Tensor) -> int:
    """Returns BLOCK_COLUMNS for `dot`."""
    return gcd(weight.columns, 512 // x.element_size())


class _Config(NamedTuple):
    block_tokens: int
    block_rows: int
    num_warps: int


def _config(num_tokens: int) -> _Config:
    """These are the fastest on an H100."""
    if num_tokens <= 8:
        return _Config(block_tokens=8, block_rows=16, num_warps=1)
    if num_tokens <= 16:
        return _Config(block_tokens=16, block_rows=32, num_warps=2)
    return _Config(block_tokens=32, block_rows=32, num_warps=2)


def linear(x: Tensor, weight: Quantised, bias: Tensor | None, out: Tensor, multiprocessors: int) -> None:
    """Writes x @ weight.T + bias to `out`. The grid does not depend on `multiprocessors`."""
    num_tokens = len(x)
    num_rows, num_columns = weight.shape
    words = weight.data.view(torch.int32)

    if num_tokens == 1:
        block_rows = 8
        _quantised_gemv_kernel[(triton.cdiv(num_rows, block_rows),)](
            x_ptr=x,
            weight_ptr=words,
            bias_ptr=bias,
            out_ptr=out,
            num_rows=num_rows,
            weight_stride=words.stride(0),
            NUM_COLUMNS=num_columns,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=1024,
            num_warps=4,
            **format_arguments(weight),
        )
        return

    config = _config(num_tokens)
    grid = (triton.cdiv(num_tokens, config.block_tokens), triton.cdiv(num_rows, config.block_rows))
    _quantised_matmul_kernel[grid](
        x_ptr=x,
        weight_ptr=words,
        bias_ptr=bias,
        out_ptr=out,
        num_tokens=num_tokens,
        num_rows=num_rows,
        weight_stride=words.stride(0),
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        NUM_COLUMNS=num_columns,
        TOKENS_PER_PROGRAM=config.block_tokens,
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLUMNS=block_columns(weight, x),
        num_warps=config.num_warps,
        num_stages=3,
        **format_arguments(weight),
    )


def unpack(weight: Quantised, out: Tensor) -> None:
    num_rows, num_columns = out.shape
    words = weight.data.view(torch.int32)
    program_rows = 8
    program_columns = 512
    grid = (triton.cdiv(num_columns, program_columns), triton.cdiv(num_rows, program_rows))
    _dequantise_kernel[grid](
        weight_ptr=words,
        out_ptr=out,
        num_rows=num_rows,
        weight_stride=words.stride(0),
        NUM_COLUMNS=num_columns,
        BLOCK_ROWS=program_rows,
        BLOCK_COLUMNS=program_columns,
        **format_arguments(weight),
    )
