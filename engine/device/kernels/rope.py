"""QK norm, RoPE and the write to the KV cache, in one launch.

Shapes:
    qkv        [num_tokens, query heads + key heads + value heads, head_size], with its own token stride
    rotations  [num_tokens, 2, num_pairs]: the cosines, then the sines
    norms      [2, head_size]: the weights of the query norm, then those of the key norm. Or None.
    slots      [num_tokens]: each token's slot in the KV cache, or -1 for padding
    positions  [num_tokens], if queries are scaled by their position. Or None.
    kv         [num_blocks, 2, num_kv_heads, tokens_per_block, head_size], contiguous but for the stride
               between blocks. If it holds bytes, they are float8 e4m3.

The rotation is in the NeoX style: element i of a head pairs with element i + num_pairs. With partial RoPE,
a head ends in a tail that is not rotated.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.core.spec import QueryScaling
from engine.device.kernels import pdl
from engine.device.kernels.fp8 import to_fp8

_HEADS_PER_PROGRAM = 8


@triton.jit
def _rope_and_cache_kernel(
    qkv_ptr,
    cos_sin_ptr,
    norm_weights_ptr,
    slots_ptr,
    positions_ptr,
    kv_ptr,
    epsilon,
    scaling_beta,
    qkv_stride,
    kv_block_stride,
    SCALING_PERIOD: tl.constexpr,
    NORMALISE_VALUES: tl.constexpr,
    NUM_QUERY_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_NUM_PAIRS: tl.constexpr,
    PADDED_TAIL_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Norms and rotates queries and keys. Queries are written in place, and keys and values to the cache.

    A program handles BLOCK_HEADS consecutive heads of one token, which may be of any of the three kinds.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_NUM_PAIRS)[None, :]
    is_head = heads < NUM_QUERY_HEADS + 2 * NUM_KV_HEADS
    is_pair = pairs < NUM_PAIRS
    pair_mask = is_head & is_pair
    is_query = heads < NUM_QUERY_HEADS
    is_value = heads >= NUM_QUERY_HEADS + NUM_KV_HEADS
    tail_dims = 2 * NUM_PAIRS + tl.arange(0, PADDED_TAIL_SIZE)[None, :]
    tail_mask = is_head & (tail_dims < HEAD_SIZE)

    # Load each head in three parts: the first and second elements of its pairs, and its tail.
    head_ptrs = qkv_ptr + token * qkv_stride + heads * HEAD_SIZE
    pair_ptrs = head_ptrs + pairs
    tail = tl.load(head_ptrs + tail_dims, mask=tail_mask, other=0.0).to(tl.float32)
    first = tl.load(pair_ptrs, mask=pair_mask, other=0.0).to(tl.float32)
    second = tl.load(pair_ptrs + NUM_PAIRS, mask=pair_mask, other=0.0).to(tl.float32)
    cos_ptr = cos_sin_ptr + token * 2 * NUM_PAIRS
    cos = tl.load(cos_ptr + pairs, mask=is_pair)
    sin = tl.load(cos_ptr + NUM_PAIRS + pairs, mask=is_pair)
    # Queries are not cached, so they get the slot of padding.
    slot = tl.where(is_query, -1, tl.load(slots_ptr + token)).to(tl.int64)

    # Norm and rotate every head, but give the values at most a norm without weights.
    x1 = first
    x2 = second
    if norm_weights_ptr is not None:
        square_sum = tl.sum(x1 * x1 + x2 * x2, axis=1, keep_dims=True)
        square_sum += tl.sum(tail * tail, axis=1, keep_dims=True)
        inverse_rms = tl.rsqrt(square_sum / HEAD_SIZE + epsilon)
        weight_ptrs = norm_weights_ptr + tl.where(is_query, 0, HEAD_SIZE)
        x1 *= inverse_rms
        x1 *= tl.load(weight_ptrs + pairs, mask=pair_mask).to(tl.float32)
        x2 *= inverse_rms
        x2 *= tl.load(weight_ptrs + NUM_PAIRS + pairs, mask=pair_mask).to(tl.float32)
        normed_tail = tail * inverse_rms
        normed_tail *= tl.load(weight_ptrs + tail_dims, mask=tail_mask).to(tl.float32)
        if NORMALISE_VALUES:
            first *= inverse_rms
            second *= inverse_rms
            tail *= inverse_rms
        tail = tl.where(is_value, tail, normed_tail)
    first = tl.where(is_value, first, x1 * cos - x2 * sin)
    second = tl.where(is_value, second, x2 * cos + x1 * sin)

    if positions_ptr is not None:
        periods = (tl.load(positions_ptr + token) // SCALING_PERIOD).to(tl.float32)
        factor = tl.where(is_query, 1 + scaling_beta * tl.log(1 + periods), 1.0)
        first *= factor
        second *= factor
        tail *= factor

    # Write the queries in place.
    tl.store(pair_ptrs, first, mask=pair_mask & is_query)
    tl.store(pair_ptrs + NUM_PAIRS, second, mask=pair_mask & is_query)
    tl.store(head_ptrs + tail_dims, tail, mask=tail_mask & is_query)

    # Write the keys and values to the cache. A block has their heads in the same order as `qkv`.
    block_ptrs = kv_ptr + slot // TOKENS_PER_BLOCK * kv_block_stride
    rows_in_block = (heads - NUM_QUERY_HEADS) * TOKENS_PER_BLOCK + slot % TOKENS_PER_BLOCK
    cache_ptrs = block_ptrs + rows_in_block * HEAD_SIZE
    if kv_ptr.dtype.element_ty == tl.uint8:
        first = to_fp8(first)
        second = to_fp8(second)
        tail = to_fp8(tail)
    is_cached = slot >= 0
    cache_mask = pair_mask & is_cached
    tl.store(cache_ptrs + pairs, first, mask=cache_mask)
    tl.store(cache_ptrs + NUM_PAIRS + pairs, second, mask=cache_mask)
    tl.store(cache_ptrs + tail_dims, tail, mask=tail_mask & is_cached)


def rope_and_cache(
    qkv: Tensor,
    rotations: Tensor,
    norms: Tensor | None,
    epsilon: float,
    slots: Tensor,
    kv: Tensor,
    normalise_values: bool,
    query_scaling: QueryScaling | None,
    positions: Tensor | None,
) -> None:
    """Applies QK norm and RoPE, and writes the keys and values to their slots in `kv`."""
    _, _, num_kv_heads, tokens_per_block, head_size = kv.shape
    num_qkv_heads = qkv.shape[1] // head_size
    num_pairs = rotations.shape[2]
    tail_size = head_size - 2 * num_pairs

    grid = (len(qkv), triton.cdiv(num_qkv_heads, _HEADS_PER_PROGRAM))
    _rope_and_cache_kernel[grid](
        qkv_ptr=qkv,
        cos_sin_ptr=rotations,
        norm_weights_ptr=norms,
        slots_ptr=slots,
        positions_ptr=positions if query_scaling else None,
        kv_ptr=kv,
        epsilon=epsilon,
        scaling_beta=query_scaling.beta if query_scaling else None,
        qkv_stride=qkv.stride(0),
        kv_block_stride=kv.stride(0),
        SCALING_PERIOD=query_scaling.period_tokens if query_scaling else None,
        NORMALISE_VALUES=normalise_values,
        NUM_QUERY_HEADS=num_qkv_heads - 2 * num_kv_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_SIZE=head_size,
        NUM_PAIRS=num_pairs,
        TOKENS_PER_BLOCK=tokens_per_block,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        PADDED_NUM_PAIRS=triton.next_power_of_2(num_pairs),
        PADDED_TAIL_SIZE=triton.next_power_of_2(max(tail_size, 1)),
        num_warps=8 if head_size > 256 else 2,
        **pdl.launch_options(),
    )
