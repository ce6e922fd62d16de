"""Head norms, RoPE and the write to the KV cache, in one launch.

Layout: `qkv` is [token, query heads + key heads + value heads, size] with its own stride between tokens, and
`rotations` [token, 2, half]. Element i of a head pairs with element i + half, and those from 2 * half on do
not turn. `kv` is [block, 2, KV head, PAGE, size], contiguous but for the stride between blocks. A program
handles a few heads of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.kernels.fp8 import to_fp8

_HEADS_PER_PROGRAM = 8


@triton.jit
def _rotate_and_store(
    qkv,
    rotations,
    norms,
    slots,
    kv,
    epsilon,
    qkv_stride,
    block_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
):
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    rest_at = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
    in_rest = (head < HEADS + 2 * KV_HEADS) & (rest_at < SIZE)

    line = qkv + token * qkv_stride + head * SIZE
    source = line + pair
    rest = tl.load(line + rest_at, mask=in_rest, other=0.0).to(tl.float32)
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    cos = tl.load(rotations + token * 2 * HALF + pair, mask=pair < HALF)
    sin = tl.load(rotations + token * 2 * HALF + HALF + pair, mask=pair < HALF)
    slot = tl.where(is_query, -1, tl.load(slots + token)).to(tl.int64)

    x, y = low, high
    if norms is not None:
        squares = tl.sum(x * x + y * y, axis=1, keep_dims=True) + tl.sum(rest * rest, axis=1, keep_dims=True)
        inverse = tl.rsqrt(squares / SIZE + epsilon)
        scale = norms + tl.where(is_query, 0, SIZE)
        x = x * inverse * tl.load(scale + pair, mask=inside).to(tl.float32)
        y = y * inverse * tl.load(scale + HALF + pair, mask=inside).to(tl.float32)
        rest = tl.where(
            is_value, rest, rest * inverse * tl.load(scale + rest_at, mask=in_rest).to(tl.float32)
        )
    low = tl.where(is_value, low, x * cos - y * sin)
    high = tl.where(is_value, high, y * cos + x * sin)

    tl.store(source, low, mask=inside & is_query)
    tl.store(source + HALF, high, mask=inside & is_query)
    tl.store(line + rest_at, rest, mask=in_rest & is_query)
    # Keys then values lie in the same order in a block as in `qkv`.
    target = kv + slot // PAGE * block_stride + ((head - HEADS) * PAGE + slot % PAGE) * SIZE
    if kv.dtype.element_ty == tl.uint8:
        low, high, rest = to_fp8(low), to_fp8(high), to_fp8(rest)
    stored = inside & (slot >= 0)
    tl.store(target + pair, low, mask=stored)
    tl.store(target + HALF + pair, high, mask=stored)
    tl.store(target + rest_at, rest, mask=in_rest & (slot >= 0))


def rotate_and_store(
    qkv: Tensor, rotations: Tensor, norms: Tensor | None, epsilon: float, slots: Tensor, kv: Tensor
) -> None:
    _, _, kv_heads, page, size = kv.shape
    all_heads, half = qkv.shape[1] // size, rotations.shape[2]
    _rotate_and_store[(len(qkv), triton.cdiv(all_heads, _HEADS_PER_PROGRAM))](
        *(qkv, rotations, norms, slots, kv, epsilon, qkv.stride(0), kv.stride(0)),
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        HALF=half,
        PAGE=page,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(half),
        BLOCK_REST=triton.next_power_of_2(max(size - 2 * half, 1)),
        num_warps=2,
    )
