"""Predicts the speeds that a server's clients see: the passes, and what the host adds to them.

The constants are fitted to servers on the host of an H200. See docs/performance.md.
"""

from bisect import bisect_left
from dataclasses import replace

from engine.core.capacity import num_blocks_to_reserve
from engine.core.plan import Level, Plan
from engine.planning.cost import PassLoad, pass_time_s, prefill_launch_time_s
from engine.planning.decode_estimate import DecodeEstimate, estimate_decode

# Scheduling, sampling, reporting, and the small kernels that the cost model leaves out.
_OVERHEAD_S_PER_STEP = 0.3e-3
_OVERHEAD_S_PER_STREAM = 60e-6
# From the client through the proxy and the ingress to the engine, and back.
_ROUND_TRIP_S = 13e-3
_OVERHEAD_S_PER_REQUEST = 4e-3


def level_for(plan: Plan, num_streams: int, prompt_tokens: int) -> Level | None:
    """Returns the level that admits this many prompts at once, or None if some would wait."""
    if num_streams > plan.max_sequences:
        return None
    levels = plan.levels if num_streams == 1 else plan.levels[: plan.burst_level_index + 1]
    num_main_blocks = num_blocks_to_reserve(prompt_tokens, plan.max_model_len)
    blocks_per_stream = plan.base_level.num_sequence_blocks(num_main_blocks)
    for level in levels:
        if level.num_kv_blocks >= num_streams * blocks_per_stream + level.num_tree_blocks:
            return level
    # One sequence is admitted even if it leaves no room for trees.
    if num_streams == 1 and plan.top_level.num_kv_blocks >= blocks_per_stream:
        return plan.top_level
    return None


def max_admitted_streams(plan: Plan, prompt_tokens: int) -> int:
    """Returns the most prompts of this length that the plan admits at once."""
    counts = range(1, plan.max_sequences + 1)
    return bisect_left(counts, True, key=lambda count: level_for(plan, count, prompt_tokens) is None)


def forecast_decode(level: Level, num_streams: int, context_tokens: int) -> DecodeEstimate:
    estimate = estimate_decode(level, num_streams, context_tokens)
    tokens_per_step = num_streams * estimate.tokens_per_pass
    overhead_s = _OVERHEAD_S_PER_STEP + num_streams * _OVERHEAD_S_PER_STREAM
    step_s = tokens_per_step / estimate.tokens_per_s + overhead_s
    return replace(estimate, tokens_per_s=tokens_per_step / step_s)


def forecast_first_token_s(level: Level, num_streams: int, prompt_tokens: int) -> float:
    """Returns the time to the last first token of prompts that are sent at once, without drafts."""
    time_s = _ROUND_TRIP_S + num_streams * _OVERHEAD_S_PER_REQUEST
    total_tokens = num_streams * prompt_tokens
    num_computed = 0
    while num_computed < total_tokens:
        num_decoding, position = divmod(num_computed, prompt_tokens)
        # The first prompt has started a pass by the time that the others arrive.
        num_waiting = total_tokens - num_computed if num_computed else prompt_tokens
        chunk_tokens = min(num_waiting, max(level.max_step_tokens - num_decoding, 1))
        # On average, a chunk's token attends to its prompt's earlier chunks and half of its own.
        max_attended = prompt_tokens - min(chunk_tokens, prompt_tokens) // 2
        load = PassLoad(
            num_streams=num_decoding,
            context_tokens=prompt_tokens,
            num_prefill_tokens=chunk_tokens,
            prefill_context_tokens=min(position + chunk_tokens // 2, max_attended),
        )
        time_s += _prefill_step_s(level, load)
        num_computed += chunk_tokens
    return time_s


def _prefill_step_s(level: Level, load: PassLoad) -> float:
    """A pass that no CUDA graph holds cannot be faster than Python launches it."""
    pass_s = pass_time_s(level, load)
    fits_a_shape = any(shape.num_prefill_tokens >= load.num_prefill_tokens for shape in level.padded_shapes)
    if level.uses_cuda_graphs and fits_a_shape:
        return pass_s
    return max(pass_s, prefill_launch_time_s(level))
