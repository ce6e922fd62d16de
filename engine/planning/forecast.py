"""What a server's clients are expected to see: the passes, and what the host adds around them.

The constants are fitted to a resident 7B and 8B on an H100's host; see docs/performance.md.
"""

from dataclasses import replace

from engine.core.capacity import wanted_blocks
from engine.core.plan import Level, Plan
from engine.planning.cost import LAUNCH_S_PER_LAYER, pass_time_s
from engine.planning.decode_estimate import DecodeEstimate, estimate_decode

# Scheduling, sampling and reporting, and the small kernels that the cost of a pass leaves out.
_STEP_S, _STREAM_S = 0.3e-3, 60e-6
# From the client through the proxy and the ingress to the engine, and back.
_TRIP_S, _REQUEST_S = 14e-3, 2e-3


def level_for(plan: Plan, streams: int, context: int) -> Level | None:
    """The level at which so many prompts are admitted at once, or None if some would wait."""
    levels = plan.levels if streams == 1 else plan.levels[: plan.burst_level_index + 1]
    blocks = streams * (wanted_blocks(context, plan.max_model_len) + plan.num_state_blocks)
    holding = (each for each in levels if each.num_kv_blocks >= blocks)
    return next(holding, None) if streams <= plan.max_sequences else None


def decoding(level: Level, streams: int, context: int) -> DecodeEstimate:
    outlook = estimate_decode(level, streams, context)
    tokens = streams * outlook.tokens_per_pass
    step_s = tokens / outlook.tokens_per_s + _STEP_S + streams * _STREAM_S
    return replace(outlook, tokens_per_s=tokens / step_s)


def first_token_s(plan: Plan, level: Level, streams: int, prompt_tokens: int) -> float:
    """Until the last of so many prompts that are sent at once has its first token, if nothing is drafted."""
    time_s, done = _TRIP_S + streams * _REQUEST_S, 0
    if level is not plan.base_level and (experts := level.experts) and experts.keeps and not experts.resident:
        # A resize empties the cache.
        time_s += experts.slots * experts.record_bytes / plan.hardware.link_bytes_per_s
    while done < streams * prompt_tokens:
        decodes, position = divmod(done, prompt_tokens)
        # The first prompt has started a pass by the time that the others arrive.
        waiting = (streams if done else 1) * prompt_tokens - done
        chunk = min(waiting, max(level.max_step_tokens - decodes, 1))
        # On average, a chunk's token follows its prompt's earlier chunks and half of its own.
        attended = min(position + chunk // 2, prompt_tokens - min(chunk, prompt_tokens) // 2)
        time_s += _prefill_s(level, decodes, prompt_tokens, chunk, attended)
        done += chunk
    return time_s


def _prefill_s(level: Level, decodes: int, context: int, chunk: int, attended: int) -> float:
    pass_s = pass_time_s(level, decodes, context, chunk, attended=attended)
    replayed = level.uses_cuda_graphs and any(
        shape.num_tokens - shape.num_decodes >= chunk for shape in level.padded_shapes
    )
    return pass_s if replayed else max(pass_s, len(level.spec.layers) * LAUNCH_S_PER_LAYER)
