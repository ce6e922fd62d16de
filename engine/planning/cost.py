"""Predicts a pass's time by playing its tiles through the ring."""

from collections import deque

from engine.core.hardware import Hardware
from engine.core.plan import Plan
from engine.core.sizes import ITEM_BYTES, DType

# The share of the peak matrix rate assumed for a whole prefill pass. docs/performance.md has its error.
_MATRIX_EFFICIENCY = 0.6
# Float32 products do not run on tensor cores.
_FLOAT32_SLOWDOWN = 4


def _flops(hardware: Hardware, dtype: DType) -> float:
    slowdown = _FLOAT32_SLOWDOWN if dtype == "float32" and not hardware.is_cpu else 1
    return hardware.flops * _MATRIX_EFFICIENCY / slowdown


def matrix_time_s(hardware: Hardware, dtype: DType, weight_bytes: int, tokens: int) -> float:
    """The arithmetic of multiplying `tokens` rows by so many bytes of weights."""
    return 2 * tokens * weight_bytes / ITEM_BYTES[dtype] / _flops(hardware, dtype)


def compute_bound_tokens(plan: Plan) -> float:
    """The size of pass from which multiplying by the weights takes longer than reading them."""
    hardware = plan.hardware
    read_s = 1 / (hardware.vram_bytes_per_s * hardware.kernel_efficiency)
    return read_s / matrix_time_s(hardware, plan.dtype, 1, 1)


def pass_time_s(plan: Plan, streams: int = 1, context: int = 0, prefill_tokens: int = 0) -> float:
    """The steady time of a pass that decodes `streams` sequences of `context` tokens and starts a prompt."""
    hardware, spec = plan.hardware, plan.spec
    tokens, sequences = streams + prefill_tokens, streams + bool(prefill_tokens)
    read_bytes_per_s = hardware.vram_bytes_per_s * hardware.kernel_efficiency
    attention_flops = 2 * prefill_tokens**2 * spec.heads * spec.head_size * len(spec.layers)
    attention_s = streams * context * plan.kv_bytes_per_token / read_bytes_per_s
    attention_s += attention_flops / _flops(hardware, plan.dtype)
    compute_s = [
        max(
            tile.nbytes / read_bytes_per_s,
            matrix_time_s(hardware, plan.dtype, tile.nbytes, sequences if tile.layer is None else tokens),
        )
        + attention_s / len(plan.tiles)
        for tile in plan.tiles
    ]
    if not hardware.overlap:
        return sum(compute_s) + plan.streamed_bytes / hardware.link_bytes_per_s

    # The first passes only bring the ring to its steady state.
    now_s = link_s = start_s = 0.0
    freed_s = deque([0.0] * plan.ring_slots)
    for _ in range(3):
        start_s = now_s
        for tile, work_s in zip(plan.tiles, compute_s, strict=True):
            if tile.streamed:
                link_s = max(link_s, freed_s.popleft()) + tile.nbytes / hardware.link_bytes_per_s
                now_s = max(now_s, link_s) + work_s
                freed_s.append(now_s)
            else:
                now_s += work_s
    return now_s - start_s
