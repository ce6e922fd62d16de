"""Routes tokens to experts, and adds up the experts' outputs. `engine.device.experts` has the tensors."""

import triton
import triton.language as tl
from torch import Tensor

from engine.core.routing_skew import ROUTING_SKEW
from engine.device.experts import Routing
from engine.device.kernels import pdl
from engine.device.kernels.pointwise import rms_normalise, warps_for_row

_BLOCK_PAIRS = 512
_BLOCK_COLUMNS = 512


@triton.jit(do_not_specialize=["layer"])
def _simulate_routing_kernel(
    router_logits_ptr,
    tokens_ptr,
    slots_ptr,
    logits_stride,
    layer,
    SKEW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Computes `Ops.simulate_routing`, with Triton's random numbers. A program handles one token."""
    pdl.wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    ids = layer * NUM_EXPERTS + experts
    seed = 1 + tl.load(tokens_ptr + token) + (tl.load(slots_ptr + token).to(tl.int64) << 32)
    logits = SKEW * tl.randn(0, ids) + tl.randn(seed, ids)
    tl.store(router_logits_ptr + token * logits_stride + experts, logits, mask=experts < NUM_EXPERTS)


def simulate_routing(router_logits: Tensor, tokens: Tensor, slots: Tensor, layer: int) -> None:
    num_tokens, num_experts = router_logits.shape
    _simulate_routing_kernel[(num_tokens,)](
        router_logits_ptr=router_logits,
        tokens_ptr=tokens,
        slots_ptr=slots,
        logits_stride=router_logits.stride(0),
        layer=layer,
        SKEW=ROUTING_SKEW,
        NUM_EXPERTS=num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        **pdl.launch_options(),
    )


@triton.jit
def _topk_softmax_kernel(
    router_logits_ptr,
    slots_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    expert_scales_ptr,
    logits_stride,
    logit_scale,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes the top-k experts and their weights. A program handles one token."""
    pdl.wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    is_expert = experts < NUM_EXPERTS
    logits = tl.load(router_logits_ptr + token * logits_stride + experts, is_expert, other=float("-inf"))
    logits *= logit_scale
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
    weights /= total
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + experts, mask=is_expert).to(tl.float32)
    pairs = token * TOP_K + ranks
    is_padding = tl.load(slots_ptr + token) < 0
    tl.store(topk_ids_ptr + pairs, tl.where(is_padding, -1, experts), mask=is_chosen)
    tl.store(topk_weights_ptr + pairs, weights, mask=is_chosen)


@triton.jit(do_not_specialize=["num_pairs"])
def _group_pairs_kernel(
    topk_ids_ptr,
    pair_counts_ptr,
    pairs_by_expert_ptr,
    num_pairs,
    pairs_by_expert_stride,
    BLOCK_PAIRS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Lists and counts the pairs of each expert. A program handles one expert."""
    pdl.wait_for_previous_kernel(USE_PDL)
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


def route(
    router_logits: Tensor,
    slots: Tensor,
    renormalise: bool,
    routing: Routing,
    logit_scale: float,
    expert_scales: Tensor | None,
) -> None:
    num_tokens, top_k = routing.topk_ids.shape
    num_experts = len(routing.pair_counts)
    _topk_softmax_kernel[(num_tokens,)](
        router_logits_ptr=router_logits,
        slots_ptr=slots,
        topk_ids_ptr=routing.topk_ids,
        topk_weights_ptr=routing.topk_weights,
        expert_scales_ptr=expert_scales,
        logits_stride=router_logits.stride(0),
        logit_scale=logit_scale,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALISE=renormalise,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        num_warps=1,
        **pdl.launch_options(),
    )
    _group_pairs_kernel[(num_experts,)](
        topk_ids_ptr=routing.topk_ids,
        pair_counts_ptr=routing.pair_counts,
        pairs_by_expert_ptr=routing.pairs_by_expert,
        num_pairs=num_tokens * top_k,
        pairs_by_expert_stride=routing.pairs_by_expert.stride(0),
        BLOCK_PAIRS=_BLOCK_PAIRS,
        **pdl.launch_options(),
    )


@triton.jit
def _combine_kernel(
    expert_outputs_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    shared_gate_ptr,
    norm_weights_ptr,
    out_ptr,
    shared_gate_stride,
    epsilon,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes the weighted sum of a token's expert outputs. The grid is (token, column block).

    With norms, one block must have all the columns.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    out_ptrs = out_ptr + token * HIDDEN_SIZE + columns
    is_column = columns < HIDDEN_SIZE

    total = tl.zeros([BLOCK_COLUMNS], tl.float32)
    if shared_gate_ptr is not None:
        shared_output = tl.load(out_ptrs, mask=is_column)
        total += shared_output * tl.sigmoid(tl.load(shared_gate_ptr + token * shared_gate_stride))

    # No expert has written the outputs of a padding token.
    is_padding = tl.load(topk_ids_ptr + token * TOP_K) < 0
    mask = columns < tl.where(is_padding, 0, HIDDEN_SIZE)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        output = tl.load(expert_outputs_ptr + pair * HIDDEN_SIZE + columns, mask=mask, other=0.0)
        total += output.to(tl.float32) * tl.load(topk_weights_ptr + pair)

    if norm_weights_ptr is not None:
        shared_output = tl.load(out_ptrs, mask=is_column, other=0.0)
        shared_weight = tl.load(norm_weights_ptr + columns, mask=is_column).to(tl.float32)
        experts_weight = tl.load(norm_weights_ptr + HIDDEN_SIZE + columns, mask=is_column).to(tl.float32)
        total = rms_normalise(total, epsilon, HIDDEN_SIZE) * experts_weight
        total += rms_normalise(shared_output, epsilon, HIDDEN_SIZE) * shared_weight
    tl.store(out_ptrs, total, mask=is_column)


def combine_experts(
    expert_outputs: Tensor,
    routing: Routing,
    shared_gate: Tensor | None,
    out: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> None:
    num_tokens, hidden_size = out.shape
    block_columns = _BLOCK_COLUMNS if norms is None else triton.next_power_of_2(hidden_size)
    _combine_kernel[(num_tokens, triton.cdiv(hidden_size, block_columns))](
        expert_outputs_ptr=expert_outputs,
        topk_ids_ptr=routing.topk_ids,
        topk_weights_ptr=routing.topk_weights,
        shared_gate_ptr=shared_gate,
        norm_weights_ptr=norms,
        out_ptr=out,
        shared_gate_stride=0 if shared_gate is None else shared_gate.stride(0),
        epsilon=epsilon,
        TOP_K=routing.topk_ids.shape[1],
        HIDDEN_SIZE=hidden_size,
        BLOCK_COLUMNS=block_columns,
        num_warps=warps_for_row(block_columns),
        **pdl.launch_options(),
    )
