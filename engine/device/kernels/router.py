"""Routes tokens to experts, and adds up the experts' outputs. `engine.device.experts` has the tensors."""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.experts import Routing

_BLOCK_PAIRS = 512
_BLOCK_COLUMNS = 512


@triton.jit
def _topk_softmax_kernel(
    router_logits_ptr,
    slots_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    logits_stride,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
):
    """Writes the top-k experts and their weights. A program handles one token."""
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    is_expert = experts < NUM_EXPERTS
    logits = tl.load(router_logits_ptr + token * logits_stride + experts, is_expert, other=float("-inf"))
    weights = tl.exp(logits - tl.max(logits))

    # Clamping gives a token TOP_K different experts, even if its logits are NaN or -inf.
    unchosen = tl.where(is_expert, tl.where(logits > -1e38, logits, -1e38), float("-inf"))
    ranks = tl.full([PADDED_EXPERTS], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(unchosen, 0)
        ranks = tl.where(is_best, rank, ranks)
        unchosen = tl.where(is_best, float("-inf"), unchosen)

    is_chosen = ranks < TOP_K
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if RENORMALISE else weights)
    pairs = token * TOP_K + ranks
    is_padding = tl.load(slots_ptr + token) < 0
    tl.store(topk_ids_ptr + pairs, tl.where(is_padding, -1, experts), mask=is_chosen)
    tl.store(topk_weights_ptr + pairs, weights / total, mask=is_chosen)


@triton.jit(do_not_specialize=["num_pairs"])
def _group_pairs_kernel(
    topk_ids_ptr,
    pair_counts_ptr,
    pairs_by_expert_ptr,
    num_pairs,
    pairs_by_expert_stride,
    BLOCK_PAIRS: tl.constexpr,
):
    """Lists and counts the pairs of each expert. A program handles one expert."""
    expert = tl.program_id(0)
    list_ptr = pairs_by_expert_ptr + expert * pairs_by_expert_stride
    count = 0
    for start in range(0, num_pairs, BLOCK_PAIRS):
        pairs = start + tl.arange(0, BLOCK_PAIRS)
        pair_experts = tl.load(topk_ids_ptr + pairs, mask=pairs < num_pairs, other=-1)
        matches = (pair_experts == expert).to(tl.int32)
        tl.store(list_ptr + count + tl.cumsum(matches, 0) - 1, pairs, mask=matches > 0)
        count += tl.sum(matches)
    tl.store(pair_counts_ptr + expert, count)


def route(router_logits: Tensor, slots: Tensor, renormalise: bool, routing: Routing) -> None:
    num_tokens, top_k = routing.topk_ids.shape
    num_experts = len(routing.pair_counts)
    _topk_softmax_kernel[(num_tokens,)](
        router_logits_ptr=router_logits,
        slots_ptr=slots,
        topk_ids_ptr=routing.topk_ids,
        topk_weights_ptr=routing.topk_weights,
        logits_stride=router_logits.stride(0),
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALISE=renormalise,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    _group_pairs_kernel[(num_experts,)](
        topk_ids_ptr=routing.topk_ids,
        pair_counts_ptr=routing.pair_counts,
        pairs_by_expert_ptr=routing.pairs_by_expert,
        num_pairs=num_tokens * top_k,
        pairs_by_expert_stride=routing.pairs_by_expert.stride(0),
        BLOCK_PAIRS=_BLOCK_PAIRS,
    )


@triton.jit
def _combine_kernel(
    expert_outputs_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    shared_gate_ptr,
    out_ptr,
    shared_gate_stride,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Writes the weighted sum of a token's expert outputs. The grid is (token, column block)."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    out_ptrs = out_ptr + token * HIDDEN_SIZE + columns

    total = tl.zeros([BLOCK_COLUMNS], tl.float32)
    if shared_gate_ptr is not None:
        shared_output = tl.load(out_ptrs, mask=columns < HIDDEN_SIZE)
        total += shared_output * tl.sigmoid(tl.load(shared_gate_ptr + token * shared_gate_stride))

    # No expert has written the outputs of a padding token.
    is_padding = tl.load(topk_ids_ptr + token * TOP_K) < 0
    mask = columns < tl.where(is_padding, 0, HIDDEN_SIZE)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        output = tl.load(expert_outputs_ptr + pair * HIDDEN_SIZE + columns, mask=mask, other=0.0)
        total += output.to(tl.float32) * tl.load(topk_weights_ptr + pair)
    tl.store(out_ptrs, total, mask=columns < HIDDEN_SIZE)


def combine_experts(
    expert_outputs: Tensor, routing: Routing, shared_gate: Tensor | None, out: Tensor
) -> None:
    num_tokens, hidden_size = out.shape
    _combine_kernel[(num_tokens, triton.cdiv(hidden_size, _BLOCK_COLUMNS))](
        expert_outputs_ptr=expert_outputs,
        topk_ids_ptr=routing.topk_ids,
        topk_weights_ptr=routing.topk_weights,
        shared_gate_ptr=shared_gate,
        out_ptr=out,
        shared_gate_stride=0 if shared_gate is None else shared_gate.stride(0),
        TOP_K=routing.topk_ids.shape[1],
        HIDDEN_SIZE=hidden_size,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )
