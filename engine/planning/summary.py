"""A plan and its predicted speed as plain values, for JSON and for printing."""

from dataclasses import asdict
from typing import Any

from engine.core.plan import BLOCK_TOKENS, Plan
from engine.planning.cost import pass_time_s
from engine.planning.host_memory import host_need_bytes

_STREAMS = (1, 8, 32)
_SHORT_CONTEXT = 128


def summarise(plan: Plan) -> dict[str, Any]:
    context = min(_SHORT_CONTEXT, plan.max_model_len)
    short_streams = min(plan.max_sequences, plan.kv_tokens // max(context, BLOCK_TOKENS))
    chunk_tokens = min(plan.step_tokens, plan.max_model_len)
    return {
        "model": plan.spec.name,
        "dtype": plan.dtype,
        "hardware": asdict(plan.hardware),
        "budget_bytes": plan.budget_bytes,
        **asdict(plan.memory),
        "streamed_bytes": plan.streamed_bytes,
        "host_bytes": plan.host_bytes,
        "server_host_bytes": host_need_bytes(plan, replicas=1),
        "tiles": len(plan.tiles),
        "streamed_tiles": sum(tile.streamed for tile in plan.tiles),
        "kv_tokens": plan.kv_tokens,
        "max_model_len": plan.max_model_len,
        "max_sequences": plan.max_sequences,
        "full_context_sequences": min(plan.kv_tokens // plan.max_model_len, plan.max_sequences),
        "step_tokens": plan.step_tokens,
        "predicted": {
            "context_tokens": context,
            "decode_tokens_per_s": {
                str(n): n / pass_time_s(plan, n, context) for n in _STREAMS if n <= short_streams
            },
            "prefill_tokens_per_s": chunk_tokens / pass_time_s(plan, 0, 0, chunk_tokens),
        },
        "notes": list(plan.notes),
    }
