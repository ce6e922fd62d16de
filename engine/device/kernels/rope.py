"""Head norms, RoPE and the write to the KV cache, in one launch.

Layout: `qkv` is [token, query heads + key heads + value heads, size], and `rotations` [token, 2, size / 2].
Element i of a head pairs with element i + size / 2. `kv` is [block, 2, KV head, PAGE, size], contiguous
but for the stride between blocks. A program handles a few heads of one token.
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
    block_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    cos = tl.load(rotations + token * 2 * HALF + pair, mask=pair < HALF)
    sin = tl.load(rotations + token * 2 * HALF + HALF + pair, mask=pair < HALF)
    slot = tl.where(is_query, -1, tl.load(slots + token)).to(tl.int64)

    x, y = low, high
    if norms is not None:
        inverse = tl.rsqrt(tl.sum(x * x + y * y, axis=1, keep_dims=True) / (2 * HALF) + epsilon)
        scale = norms + tl.where(is_query, 0, 2 * HALF) + pair
        x = x * inverse * tl.load(scale, mask=inside).to(tl.float32)
        y = y * inverse * tl.load(scale + HALF, mask=inside).to(tl.float32)
    low = tl.where(is_value, low, x * cos - y * sin)
    high = tl.where(is_value, high, y * cos + x * sin)

    tl.store(source, low, mask=inside & is_query)
    tl.store(source + HALF, high, mask=inside & is_query)
    # Keys then values lie in the same order in a block as in `qkv`.
    target = kv + slot // PAGE * block_stride + ((head - HEADS) * PAGE + slot % PAGE) * 2 * HALF + pair
    if kv.dtype.element_ty == tl.uint8:
        low, high = to_fp8(low), to_fp8(high)
    stored = inside & (slot >= 0)
    tl.store(target, low, mask=stored)
    tl.store(target + HALF, high, mask=stored)


def rotate_and_store(
    qkv: Tensor, rotations: Tensor, norms: Tensor | None, epsilon: float, slots: Tensor, kv: Tensor
) -> None:
    _, _, kv_heads, page, size = kv.shape
    all_heads = qkv.shape[1] // size
    _rotate_and_store[(len(qkv), triton.cdiv(all_heads, _HEADS_PER_PROGRAM))](
        *(qkv, rotations, norms, slots, kv, epsilon, kv.stride(0)),
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF=size // 2,
        PAGE=page,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(size // 2),
        num_warps=2,
    )
