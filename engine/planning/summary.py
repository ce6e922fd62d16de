"""A plan and its predicted speed as plain values, for JSON and for printing."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from engine.core.plan import BLOCK_TOKENS, Level, Plan
from engine.core.tile import Tile
from engine.planning.cost import pass_time_s
from engine.planning.decode_estimate import expected_acceptance
from engine.planning.forecast import decoding, first_token_s, level_for
from engine.planning.host_memory import host_need_bytes

_STREAMS = (1, 8, 32)
_SHORT_CONTEXT = 128


def summarise(plan: Plan, prompt_tokens: int | None = None) -> dict[str, Any]:
    """The predictions are for streams with prompts of this length, which the plan's context must hold."""
    short_context = min(_SHORT_CONTEXT, plan.max_model_len)
    context = prompt_tokens or short_context
    chunk_tokens = min(plan.max_step_tokens, plan.max_model_len)
    levels = {streams: level for streams in _STREAMS if (level := level_for(plan, streams, context))}
    outlooks = {str(streams): decoding(level, streams, context) for streams, level in levels.items()}
    packed = [tile for tile in plan.base_level.tiles if tile.packed]
    return {
        "model": plan.spec.name,
        "dtype": plan.dtype,
        "quantization": plan.spec.quantisation,
        "hardware": asdict(plan.hardware),
        "budget_bytes": plan.budget_bytes,
        **asdict(plan.base_level.memory),
        "streamed_bytes": plan.streamed_bytes,
        "disk_bytes": plan.disk_bytes,
        "experts": _experts(plan.base_level),
        "state_bytes": plan.num_state_blocks * plan.block_bytes,
        "host_bytes": plan.host_bytes,
        "server_host_bytes": host_need_bytes(plan, replicas=1),
        "tiles": len(plan.base_level.tiles),
        "streamed_tiles": sum(tile.streamed for tile in plan.base_level.tiles),
        "packed_share": _weights(packed) / _weights(plan.base_level.tiles),
        "packed_bits": _mean_bits(packed),
        "speculation": _speculation(levels[1] if prompt_tokens else plan.base_level),
        "kv_tokens": plan.kv_tokens,
        "kv_dtype": plan.kv_dtype,
        "host_kv_bytes": plan.num_host_blocks * plan.block_bytes,
        "host_kv_tokens": plan.num_host_blocks * BLOCK_TOKENS,
        "levels": [_level(level, short_context) for level in plan.levels],
        "burst_kv_tokens": plan.burst_level.kv_tokens,
        "max_model_len": plan.max_model_len,
        "max_sequences": plan.max_sequences,
        "full_context_sequences": min(
            int(plan.top_level.count_sequences_held(plan.max_model_len)), plan.max_sequences
        ),
        "step_tokens": plan.max_step_tokens,
        "predicted": {
            "context_tokens": context,
            "decode_tokens_per_s": {n: each.tokens_per_s for n, each in outlooks.items()},
            "draft_tokens": {n: each.depth for n, each in outlooks.items()},
            "tokens_per_pass": {n: each.tokens_per_pass for n, each in outlooks.items()},
            "first_token_s": {str(n): first_token_s(plan, level, n, context) for n, level in levels.items()},
            "pass_s": pass_time_s(levels[1], 1, context),
            "prefill_tokens_per_s": chunk_tokens / pass_time_s(plan.base_level, 0, 0, chunk_tokens),
        },
        "notes": list(plan.notes),
    }


def _level(level: Level, context: int) -> dict[str, Any]:
    return {
        "kv_tokens": level.kv_tokens,
        "streamed_bytes": level.streamed_bytes,
        "expert_slots": level.experts.slots if level.experts else None,
        "speculation": level.speculation.source if level.speculation else None,
        "predicted_tokens_per_s": decoding(level, 1, context).tokens_per_s,
    }


def _experts(plan: Level) -> dict[str, Any] | None:
    if (experts := plan.experts) is None:
        return None
    return {
        "count": experts.count,
        "slots": experts.slots,
        "each_bytes": experts.record_bytes,
        "packed": experts.tiles[0].packed,
        "resident": experts.resident,
        "predicted_hit_rate": experts.hit_rate,
    }


def _speculation(plan: Level) -> dict[str, Any] | None:
    speculation, draft = plan.speculation, plan.draft
    if speculation is None:
        return None
    return {
        "source": speculation.source,
        "draft_model": draft.spec.name if draft and speculation.source == "draft" else None,
        "draft_bits": _mean_bits([tile for tile in draft.tiles if tile.packed]) if draft else None,
        "draft_tokens": speculation.num_draft_tokens,
        "drafts_while_verifying": speculation.drafts_while_verifying,
        "assumed_acceptance": expected_acceptance(speculation),
    }


def _weights(tiles: Sequence[Tile]) -> int:
    return sum(tile.weights for tile in tiles)


def _mean_bits(tiles: Sequence[Tile]) -> float | None:
    return 8 * sum(tile.nbytes for tile in tiles) / _weights(tiles) if tiles else None
