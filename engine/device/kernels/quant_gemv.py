"""The product of quantised rows and one token, in float32 and without tensor cores.

A thread loads a chunk of codes from each of several rows, so it converts each input once for all of them.
An integer code that is masked where it lies is already a subnormal float32, which a GPU multiplies at full
speed. So a weight costs one mask and one fused multiply-add, and the input makes up for the code's place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from engine.core.formats.quantised import CHUNK_BYTES, QuantScheme
from engine.device.kernels import pdl
from engine.device.kernels.quant_layout import (
    CHUNK_WORDS,
    ZERO_POINT_MASK,
    code_bits,
    float_unit,
    is_integer,
    load_scale_bits,
    place_float,
    scales_of,
    small_integer_to_float,
    times_tensor_scales,
)

# Inputs are multiplied by this, so that their products with subnormal weights are normal.
_INPUT_GAIN = tl.constexpr(2.0**80)
# Up to here, a float32's bits count in steps of 2**-149.
_LINEAR_BITS = tl.constexpr(24)


@triton.constexpr_function
def _chunk_columns(kind):
    return CHUNK_WORDS.value * 32 // code_bits(kind)


@triton.constexpr_function
def _sum_unit(kind):
    """Returns what a weight of 1 and an input of 1 add to a sum."""
    return _INPUT_GAIN.value * (2.0**-149 if is_integer(kind) else float_unit(code_bits(kind)))


@triton.jit
def _add_products(sums, words, x, FIRST_BIT: tl.constexpr, KIND: tl.constexpr):
    """Multiplies one field of each word by its input."""
    BITS: tl.constexpr = code_bits(KIND)
    if is_integer(KIND):
        SHIFT: tl.constexpr = 0 if FIRST_BIT < _LINEAR_BITS else 32 - _LINEAR_BITS
        PLACE: tl.constexpr = FIRST_BIT - SHIFT
        weights = ((words >> SHIFT) & ((2**BITS - 1) * 2**PLACE)).to(tl.float32, bitcast=True)
        sums += weights * (x * (_INPUT_GAIN / 2**PLACE))
    else:
        sums += place_float(words, FIRST_BIT, BITS) * (x * _INPUT_GAIN)
    return sums


@triton.jit
def _split_inputs(x_words, DTYPE: tl.constexpr):
    """Returns the two halves of each word as float32."""
    if tl.bfloat16 == DTYPE:
        first = (x_words << 16).to(tl.float32, bitcast=True)
        second = (x_words & -0x10000).to(tl.float32, bitcast=True)
    else:
        first = x_words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        second = (x_words >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return first, second


@triton.jit
def _load_chunks(
    ptrs,
    first_chunk,
    LAST_CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    EVICTION: tl.constexpr,
):
    """Loads four words for each chunk, STRIDE words apart, and returns each of the four as [row, chunk]."""
    places = tl.arange(0, BLOCK_CHUNKS * CHUNK_WORDS)[None, :]
    chunks = tl.minimum(first_chunk + places // CHUNK_WORDS, LAST_CHUNK)
    words = tl.load(ptrs + chunks * STRIDE + places % CHUNK_WORDS, eviction_policy=EVICTION)
    even, odd = tl.split(tl.reshape(words, [words.shape[0], words.shape[1] // CHUNK_WORDS, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _load_block(
    row_ptrs,
    first_chunk,
    NUM_COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
):
    """Returns the four words of each chunk, and then the bits of its scales. Each is [row, chunk].

    Chunks past the row's end read the last one again, so that the loads need no mask.
    """
    CHUNK_COLUMNS: tl.constexpr = _chunk_columns(KIND)
    LAST_CHUNK: tl.constexpr = NUM_COLUMNS // CHUNK_COLUMNS - 1
    block = _load_chunks(row_ptrs, first_chunk, LAST_CHUNK, CHUNK_WORDS, BLOCK_CHUNKS, "evict_first")
    first_columns = tl.minimum(first_chunk + tl.arange(0, BLOCK_CHUNKS)[None, :], LAST_CHUNK) * CHUNK_COLUMNS
    # An NVFP4 chunk has two groups.
    for offset in tl.static_range(0, CHUNK_COLUMNS, GROUP_SIZE):
        block += (load_scale_bits(row_ptrs, (first_columns + offset) // GROUP_SIZE, NUM_COLUMNS, KIND),)
    return block


@triton.jit
def _add_block(totals, block, x_ptr, first_chunk, NUM_COLUMNS: tl.constexpr, KIND: tl.constexpr):
    """Adds each chunk's product with its inputs to `totals`, which is [row, chunk]."""
    BITS: tl.constexpr = code_bits(KIND)
    BLOCK_CHUNKS: tl.constexpr = totals.shape[1]
    CHUNK_COLUMNS: tl.constexpr = _chunk_columns(KIND)
    LAST_CHUNK: tl.constexpr = NUM_COLUMNS // CHUNK_COLUMNS - 1
    NUM_GROUPS: tl.constexpr = len(block) - CHUNK_WORDS
    GROUP_COLUMNS: tl.constexpr = CHUNK_COLUMNS // NUM_GROUPS
    x_word_ptr = x_ptr.to(tl.pointer_type(tl.int32))
    is_chunk = first_chunk + tl.arange(0, BLOCK_CHUNKS)[None, :] <= LAST_CHUNK

    for group in tl.static_range(NUM_GROUPS):
        sums = tl.zeros(totals.shape, tl.float32)
        x_sums = tl.zeros(is_chunk.shape, tl.float32)
        for column in tl.static_range(group * GROUP_COLUMNS, (group + 1) * GROUP_COLUMNS, 8):
            x_words = _load_chunks(
                x_word_ptr + column // 2, first_chunk, LAST_CHUNK, CHUNK_COLUMNS // 2, BLOCK_CHUNKS, ""
            )
            for pair in tl.static_range(4):
                first_x, second_x = _split_inputs(x_words[pair], x_ptr.dtype.element_ty)
                words = block[(column + 2 * pair) * BITS // 32]
                sums = _add_products(sums, words, first_x, pair * BITS % 16, KIND)
                sums = _add_products(sums, words, second_x, pair * BITS % 16 + 16, KIND)
                x_sums += first_x + second_x

        scale_bits = block[CHUNK_WORDS + group]
        sums *= 1 / _sum_unit(KIND)
        if is_integer(KIND):
            sums -= small_integer_to_float(scale_bits & ZERO_POINT_MASK) * x_sums
        totals += sums * tl.where(is_chunk, scales_of(scale_bits, KIND), 0.0)
    return totals


@triton.jit
def gemv(
    x_ptr,
    row_ptrs,
    NUM_COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Returns weight @ x as [row, 1]. `row_ptrs` is [row, 1], and `x_ptr` has a 16-bit type.

    Each block of weights is loaded while the one before is multiplied. With USE_PDL, the first is loaded
    before the previous kernel ends, so no kernel may write them.
    """
    block = _load_block(row_ptrs, 0, NUM_COLUMNS, KIND, GROUP_SIZE, BLOCK_CHUNKS)
    pdl.wait_for_previous_kernel(USE_PDL)
    totals = tl.zeros([row_ptrs.shape[0], BLOCK_CHUNKS], tl.float32)
    for first_chunk in range(0, NUM_COLUMNS // _chunk_columns(KIND), BLOCK_CHUNKS):
        next_block = _load_block(
            row_ptrs, first_chunk + BLOCK_CHUNKS, NUM_COLUMNS, KIND, GROUP_SIZE, BLOCK_CHUNKS
        )
        totals = _add_block(totals, block, x_ptr, first_chunk, NUM_COLUMNS, KIND)
        block = next_block
    return times_tensor_scales(tl.sum(totals, axis=1, keep_dims=True), row_ptrs, NUM_COLUMNS, KIND)


class GemvConfig(NamedTuple):
    block_rows: int
    block_chunks: int
    num_warps: int


def gemv_config(scheme: QuantScheme, num_columns: int) -> GemvConfig:
    """These are the fastest on an H200. They must not depend on the number of rows, which tiling changes."""
    num_chunks = num_columns * scheme.bits // 8 // CHUNK_BYTES
    if num_chunks <= 16:
        return GemvConfig(block_rows=8, block_chunks=16, num_warps=1)
    if num_chunks <= 256:
        return GemvConfig(block_rows=4, block_chunks=32, num_warps=1)
    return GemvConfig(block_rows=4, block_chunks=64, num_warps=2)
