"""Predicts a pass's time by playing its tiles through the ring."""

from collections import deque
from math import ceil

from engine.core.capacity import PassCosts
from engine.core.hardware import Hardware
from engine.core.plan import PassPlan
from engine.core.planes import fuses
from engine.core.quantisation import fuses_quantised
from engine.core.sizes import ITEM_BYTES, DType
from engine.core.tile import Tile

LAUNCH_S_PER_LAYER = 0.85e-3
"""What a server's Python takes to launch one layer of a pass that is not a graph."""

# The share of the peak matrix rate assumed for a whole prefill pass. docs/performance.md has its error.
_MATRIX_EFFICIENCY = 0.6
# Float32 products do not run on tensor cores.
_FLOAT32_SLOWDOWN = 4
# What the fused product takes of a multiprocessor to decode a byte of planes, fitted on an H100.
# It takes that long again for every so many tokens.
_DECODE_CLOCKS_PER_BYTE, _DECODE_TOKENS = 0.11, 64
# The same for a quantised weight, from a resident 14B in int4.
_DEQUANTISE_CLOCKS_PER_WEIGHT = 0.12
# What the temporaries of torch's ops add to the memory traffic of unpacking one weight.
_REFERENCE_UNPACK_BYTES = 20


def _flops(hardware: Hardware, dtype: DType) -> float:
    slowdown = _FLOAT32_SLOWDOWN if dtype == "float32" and not hardware.is_cpu else 1
    return hardware.flops * _MATRIX_EFFICIENCY / slowdown


def read_time_s(hardware: Hardware, nbytes: float) -> float:
    return nbytes / (hardware.vram_bytes_per_s * hardware.kernel_efficiency)


def matrix_time_s(hardware: Hardware, dtype: DType, weights: int, tokens: int) -> float:
    """The arithmetic of multiplying `tokens` rows by so many weights."""
    return 2 * tokens * weights / _flops(hardware, dtype)


def unpack_time_s(hardware: Hardware, dtype: DType, tile: Tile) -> float:
    if tile.raw:
        return 0
    written_bytes = ITEM_BYTES[dtype] + (0 if hardware.fused else _REFERENCE_UNPACK_BYTES)
    return read_time_s(hardware, tile.nbytes + tile.weights * written_bytes)


def compute_bound_tokens(plan: PassPlan) -> float:
    """The size of pass from which multiplying by the weights takes longer than reading them."""
    return read_time_s(plan.hardware, ITEM_BYTES[plan.dtype]) / matrix_time_s(plan.hardware, plan.dtype, 1, 1)


def _product_time_s(hardware: Hardware, dtype: DType, tile: Tile, tokens: int) -> float:
    arithmetic_s = matrix_time_s(hardware, dtype, tile.weights, tokens)
    if tile.packed and hardware.fused and fuses(tokens, tile.columns, ITEM_BYTES[dtype]):
        clocks = tile.nbytes * _DECODE_CLOCKS_PER_BYTE * (1 + tokens / _DECODE_TOKENS)
        return max(read_time_s(hardware, tile.nbytes), clocks / hardware.clocks_per_s, arithmetic_s)
    if tile.scheme and hardware.fused and fuses_quantised(tokens, ITEM_BYTES[dtype]):
        clocks = tile.weights * _DEQUANTISE_CLOCKS_PER_WEIGHT * (1 + tokens / _DECODE_TOKENS)
        return max(read_time_s(hardware, tile.nbytes), clocks / hardware.clocks_per_s, arithmetic_s)
    read_s = read_time_s(hardware, tile.weights * ITEM_BYTES[dtype])
    return unpack_time_s(hardware, dtype, tile) + max(read_s, arithmetic_s)


def tile_times_s(
    plan: PassPlan,
    streams: int = 1,
    context: int = 0,
    prefill_tokens: int = 0,
    depth: int = 0,
    attended: int | None = None,
) -> list[float]:
    """The compute that follows each tile's arrival. The arguments are those of `pass_time_s`."""
    hardware, spec, decodes = plan.hardware, plan.spec, streams * (1 + depth)
    tokens, rows = decodes + prefill_tokens, decodes + bool(prefill_tokens)
    keys = prefill_tokens / 2 if attended is None else attended
    attention_flops = 4 * prefill_tokens * keys * spec.heads * spec.head_size * spec.attention_layers
    state_bytes = plan.state.layers * plan.state.layer_bytes if plan.state else 0
    attention_s = read_time_s(hardware, streams * (context * plan.kv_bytes_per_token + state_bytes))
    attention_s += attention_flops / _flops(hardware, plan.dtype)
    known_s: dict[object, float] = {}  # every layer's tiles are alike
    times_s = []
    for tile in plan.tiles:
        kind = tile.rows, tile.columns, tile.widths, tile.layer is None
        if kind not in known_s:
            product_s = _product_time_s(hardware, plan.dtype, tile, rows if tile.layer is None else tokens)
            known_s[kind] = product_s + attention_s / len(plan.tiles)
        times_s.append(known_s[kind])
    return times_s


def pass_time_s(
    plan: PassPlan,
    streams: int = 1,
    context: int = 0,
    prefill_tokens: int = 0,
    depth: int = 0,
    attended: int | None = None,
) -> float:
    """The steady time of a pass that decodes `streams` sequences of `context` tokens and starts a prompt.

    Each stream also has `depth` drafted tokens verified. If the prefill is not the start of one prompt,
    `attended` is how many tokens each of its own sees, on average.
    """
    hardware, tokens = plan.hardware, streams * (1 + depth) + prefill_tokens
    time_s = _ring_time_s(plan, tile_times_s(plan, streams, context, prefill_tokens, depth, attended))
    if experts := plan.experts:
        wanted = experts.wanted(tokens)
        each_tokens = ceil(tokens * experts.active * len(experts.layers) / max(wanted, 1))
        time_s += wanted * sum(_product_time_s(hardware, plan.dtype, t, each_tokens) for t in experts.tiles)
        fetch_s = experts.missed(tokens) * experts.record_bytes / hardware.link_bytes_per_s
        # Only a pass that takes every expert knows which to fetch before it has routed.
        time_s = (
            max(time_s, fetch_s) if tokens >= experts.scan_tokens and hardware.overlap else time_s + fetch_s
        )
    return max(time_s, plan.disk_bytes / hardware.disk_bytes_per_s)


def _ring_time_s(plan: PassPlan, compute_s: list[float]) -> float:
    hardware = plan.hardware
    if not (hardware.overlap and plan.num_ring_slots):
        return sum(compute_s) + plan.streamed_bytes / hardware.link_bytes_per_s

    # The first passes only bring the ring to its steady state.
    copies_s = [tile.streamed_bytes / hardware.link_bytes_per_s for tile in plan.tiles]
    now_s = link_s = start_s = 0.0
    freed_s = deque([0.0] * plan.num_ring_slots)
    for _ in range(3):
        start_s = now_s
        for copy_s, work_s in zip(copies_s, compute_s, strict=True):
            if copy_s:
                link_s = max(link_s, freed_s.popleft()) + copy_s
                now_s = max(now_s, link_s) + work_s
                freed_s.append(now_s)
            else:
                now_s += work_s
    return now_s - start_s


def predicted_costs(plan: PassPlan) -> PassCosts:
    sizes = (*(2**n for n in range((plan.max_pass_tokens - 1).bit_length())), plan.max_pass_tokens)
    return PassCosts(sizes, tuple(pass_time_s(plan, 0, 0, size) for size in sizes))
