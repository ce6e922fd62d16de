"""The cost model: predicts the time of a forward pass by simulating its tiles' way through the ring."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import ceil

from engine.core.capacity import PassCosts
from engine.core.formats.cells import CellFormat
from engine.core.hardware import Hardware
from engine.core.plan import PassPlan
from engine.core.sizes import ITEM_BYTES, DType
from engine.core.tile import Tile
from engine.planning.expert_cost import missed_experts_s
from engine.planning.pipeline_cost import TurnWork, pipeline_time_s

LAUNCH_S_PER_LAYER = 1.3e-3
"""How long a server's Python takes to launch one layer of a pass that is not a CUDA graph."""
CROSSING_S = 20e-6
"""What it takes to pass the residual from one card to the next, besides the time of its bytes."""

# For a tile in cells, Python queues a copy if it streams, and a rebuild for each matmul.
_LAUNCH_S_PER_COPY = 0.12e-3
_LAUNCH_S_PER_REBUILD = 0.12e-3
# A prompt is too long for the fused matmuls, so other encoded tiles are then unpacked for each matmul too.
_LAUNCH_S_PER_UNPACK = 0.08e-3
# A pass may have this many micro-batches for each card.
_MICRO_BATCHES_PER_CARD = (1, 2, 4)
_MIN_MICRO_BATCH_TOKENS = 128

# The share of the peak FLOP/s that a prefill pass reaches. docs/performance.md has its error.
_MATMUL_EFFICIENCY = 0.6
# A prompt's attention takes this many times as long as matmuls with as much arithmetic.
_PREFILL_ATTENTION_SLOWDOWN = 2.4
# Float32 matmuls do not run on tensor cores.
_FLOAT32_SLOWDOWN = 4
# The memory traffic that the reference ops' temporaries add to unpacking one weight.
_REFERENCE_UNPACK_BYTES = 20
# The reference ops take this many times the clocks of the kernel that rebuilds weights.
_REFERENCE_REBUILD_SLOWDOWN = 50
# Routing a layer's tokens and adding up its experts take several small kernels, whatever the experts' size.
_EXPERT_LAYER_S = 45e-6
# A prompt's token takes this many SM clocks for each value of a recurrent layer's matrices.
_CLOCKS_PER_STATE_VALUE = 0.22
# The ring reaches its steady state within this many passes.
_SIMULATED_PASSES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class PassLoad:
    """The work in a forward pass."""

    num_streams: int = 0
    """The sequences that decode."""
    context_tokens: int = 0
    """The length of each of those sequences."""
    num_draft_tokens: int = 0
    """The draft tokens that are verified for each of them."""
    num_prefill_tokens: int = 0
    prefill_context_tokens: float | None = None
    """How many tokens a prefill token attends to, on average. None means a prompt's start."""

    @property
    def num_decode_tokens(self) -> int:
        return self.num_streams * (1 + self.num_draft_tokens)

    @property
    def num_tokens(self) -> int:
        return self.num_decode_tokens + self.num_prefill_tokens

    @property
    def num_logit_rows(self) -> int:
        return self.num_decode_tokens + min(self.num_prefill_tokens, 1)


ONE_TOKEN = PassLoad(num_streams=1)


def pass_time_s(plan: PassPlan, load: PassLoad = ONE_TOKEN) -> float:
    """Returns the time of a forward pass, when such passes follow one another."""
    if plan.stages:
        time_s = min(_times_by_micro_batches_s(plan, load).values())
    else:
        time_s = _ring_time_s(plan, tile_times_s(plan, load))
        if plan.experts:
            time_s = _with_experts_s(plan, load.num_tokens, dense_time_s=time_s)
    disk_s = plan.disk_bytes / plan.hardware.disk_bytes_per_s
    return max(time_s, disk_s)


def best_num_micro_batches(plan: PassPlan, load: PassLoad) -> int:
    """Returns into how many parts a pass on several cards is best cut, so that they compute at once."""
    times_s = _times_by_micro_batches_s(plan, load)
    return min(times_s, key=times_s.__getitem__)


def prefill_launch_time_s(plan: PassPlan) -> float:
    """Returns how long Python takes to launch a prompt's pass that is not a CUDA graph."""
    encoded_tiles = [tile for tile in plan.tiles if tile.layer is not None and not tile.format.is_raw]
    num_unpacks = sum(not isinstance(tile.format, CellFormat) for tile in encoded_tiles)
    return _launch_time_s(plan) + num_unpacks * _LAUNCH_S_PER_UNPACK


def decode_time_s(plan: PassPlan, num_streams: int, context_tokens: int) -> float:
    """Returns the time of a pass that decodes one token for each of these sequences."""
    return pass_time_s(plan, PassLoad(num_streams=num_streams, context_tokens=context_tokens))


def prefill_time_s(plan: PassPlan, num_tokens: int) -> float:
    """Returns the time of a pass that has only the start of one prompt."""
    return pass_time_s(plan, PassLoad(num_prefill_tokens=num_tokens))


def predicted_costs(plan: PassPlan) -> PassCosts:
    """Returns the time of a pass at each power of two of tokens, and at the largest size."""
    num_powers = (plan.max_pass_tokens - 1).bit_length()
    sizes = (*(2**power for power in range(num_powers)), plan.max_pass_tokens)
    return PassCosts(sizes, times_s=tuple(prefill_time_s(plan, size) for size in sizes))


def compute_bound_tokens(plan: PassPlan) -> float:
    """Returns the size of pass from which multiplying by a weight takes longer than reading it."""
    read_s = read_time_s(plan.hardware, ITEM_BYTES[plan.dtype])
    return read_s / arithmetic_time_s(plan.hardware, plan.dtype, num_weights=1, num_tokens=1)


def read_time_s(hardware: Hardware, nbytes: float) -> float:
    """Returns the time that kernels take to read this much VRAM."""
    return nbytes / (hardware.vram_bytes_per_s * hardware.kernel_efficiency)


def arithmetic_time_s(hardware: Hardware, dtype: DType, num_weights: int, num_tokens: int) -> float:
    """Returns the time of a matmul's arithmetic alone."""
    return 2 * num_tokens * num_weights / _flops_per_s(hardware, dtype)


def unpack_time_s(hardware: Hardware, dtype: DType, tile: Tile) -> float:
    """Returns the time to write a tile out in the compute type, for cuBLAS to read."""
    if tile.format.is_raw:
        return 0
    bytes_per_weight = ITEM_BYTES[dtype]
    if not hardware.fused:
        bytes_per_weight += _REFERENCE_UNPACK_BYTES
    memory_s = read_time_s(hardware, tile.read_bytes + tile.num_weights * bytes_per_weight)
    rebuild_s = tile.format.rebuild_clocks(tile.rows, tile.columns) / hardware.clocks_per_s
    return max(memory_s, rebuild_s if hardware.fused else _REFERENCE_REBUILD_SLOWDOWN * rebuild_s)


def tile_times_s(plan: PassPlan, load: PassLoad) -> list[float]:
    """Returns the compute that follows each tile's arrival, with attention spread evenly."""
    attention_s = (_attention_time_s(plan, load) + _recurrent_prefill_time_s(plan, load)) / len(plan.tiles)
    # The layers' tiles are alike, so few times need computing.
    known_times_s: dict[object, float] = {}
    times_s = []
    for tile in plan.tiles:
        is_head = tile.layer is None
        kind = (tile.rows, tile.columns, tile.nbytes, is_head)
        if kind not in known_times_s:
            num_tokens = load.num_logit_rows if is_head else load.num_tokens
            known_times_s[kind] = _matmul_time_s(plan.hardware, plan.dtype, tile, num_tokens) + attention_s
        times_s.append(known_times_s[kind])
    return times_s


def _flops_per_s(hardware: Hardware, dtype: DType) -> float:
    flops_per_s = hardware.flops * _MATMUL_EFFICIENCY
    if dtype == "float32" and not hardware.is_cpu:
        flops_per_s /= _FLOAT32_SLOWDOWN
    return flops_per_s


def _matmul_time_s(hardware: Hardware, dtype: DType, tile: Tile, num_tokens: int) -> float:
    arithmetic_s = arithmetic_time_s(hardware, dtype, tile.num_weights, num_tokens)
    item_bytes = ITEM_BYTES[dtype]
    if hardware.fused and tile.format.has_fused_matmul(num_tokens, tile.columns, item_bytes):
        unpack_s = tile.format.unpack_clocks(tile.rows, tile.columns, num_tokens) / hardware.clocks_per_s
        return max(read_time_s(hardware, tile.read_bytes), unpack_s, arithmetic_s)
    read_s = read_time_s(hardware, tile.num_weights * item_bytes)
    return unpack_time_s(hardware, dtype, tile) + max(read_s, arithmetic_s)


def _attention_time_s(plan: PassPlan, load: PassLoad) -> float:
    """Decoding is bound by reading KV and recurrent states, and prefill and large trees by arithmetic."""
    prefill_context_tokens = load.prefill_context_tokens
    if prefill_context_tokens is None:
        prefill_context_tokens = load.num_prefill_tokens / 2

    bytes_per_stream = plan.state.num_layers * plan.state.layer_bytes if plan.state else 0
    flops_per_decode_token = 0.0
    flops_per_prefill_token = 0.0
    for group in plan.spec.attention_groups:
        decode_keys = load.context_tokens
        prefill_keys = prefill_context_tokens
        if group.window is not None:
            decode_keys = min(decode_keys, group.window)
            prefill_keys = min(prefill_keys, group.window)
        bytes_per_stream += decode_keys * group.values_per_token * ITEM_BYTES[plan.kv_dtype]
        # The scores and the weighted sum each take a multiplication and an addition.
        flops_per_key = 4 * plan.spec.attention_width(group) * len(group.layers)
        flops_per_decode_token += decode_keys * flops_per_key
        flops_per_prefill_token += prefill_keys * flops_per_key

    flops_per_s = _flops_per_s(plan.hardware, plan.dtype)
    read_s = read_time_s(plan.hardware, load.num_streams * bytes_per_stream)
    decode_s = max(read_s, load.num_decode_tokens * flops_per_decode_token / flops_per_s)
    prefill_flops = load.num_prefill_tokens * flops_per_prefill_token
    return decode_s + _PREFILL_ATTENTION_SLOWDOWN * prefill_flops / flops_per_s


def _recurrent_prefill_time_s(plan: PassPlan, load: PassLoad) -> float:
    if plan.state is None:
        return 0
    config = plan.state.config
    num_values = plan.state.num_layers * config.values * config.key_size
    return load.num_prefill_tokens * num_values * _CLOCKS_PER_STATE_VALUE / plan.hardware.clocks_per_s


def _with_experts_s(plan: PassPlan, num_tokens: int, dense_time_s: float) -> float:
    """Returns the time of the whole pass, given that of all but its experts."""
    assert plan.experts is not None
    hardware = plan.hardware

    compute_s = dense_time_s
    misses_s = 0.0
    for cache in plan.experts.with_others:
        num_used = cache.expected_lookups(num_tokens)
        tokens_per_expert = ceil(num_tokens * cache.top_k * len(cache.layers) / max(num_used, 1))
        expert_s = sum(_matmul_time_s(hardware, plan.dtype, tile, tokens_per_expert) for tile in cache.tiles)
        compute_s += num_used * expert_s + len(cache.layers) * _EXPERT_LAYER_S
        misses_s += missed_experts_s(plan, cache, num_tokens, compute_s=expert_s)

    # Only a pass that takes every expert knows which to fetch before it has routed its tokens.
    if hardware.overlap and num_tokens >= plan.experts.prefetch_all_tokens:
        return max(compute_s, misses_s)
    return compute_s + misses_s


def _launch_time_s(plan: PassPlan) -> float:
    """Returns how long Python takes to launch any pass that is not a CUDA graph."""
    return len(plan.spec.layers) * LAUNCH_S_PER_LAYER + _cell_launch_time_s(plan.tiles)


def _cell_launch_time_s(tiles: Iterable[Tile]) -> float:
    cell_tiles = [tile for tile in tiles if isinstance(tile.format, CellFormat)]
    num_copies = sum(tile.is_streamed for tile in cell_tiles)
    num_rebuilds = sum(ceil(tile.rows / tile.matmul_rows) for tile in cell_tiles)
    return num_copies * _LAUNCH_S_PER_COPY + num_rebuilds * _LAUNCH_S_PER_REBUILD


def _times_by_micro_batches_s(plan: PassPlan, load: PassLoad) -> dict[int, float]:
    """Each micro-batch streams the weights again, and is launched again."""
    # One thread launches the work of all cards, so it can be slower than their links together.
    launch_s = _launch_time_s(plan)
    if plan.uses_cuda_graphs:
        launch_s = _cell_launch_time_s(tile for tile in plan.tiles if tile.is_streamed)
    times_s = {1: max(_split_time_s(plan, load, num_micro_batches=1), launch_s)}
    num_gpus = plan.hardware.num_gpus
    # The disk is read in a fixed order, and is slower than any number of cards.
    if num_gpus == 1 or plan.disk_bytes:
        return times_s
    # The CPU takes one job of experts at a time.
    min_tokens = max(_MIN_MICRO_BATCH_TOKENS, plan.max_cpu_tokens + 2)
    for per_card in _MICRO_BATCHES_PER_CARD:
        count = per_card * num_gpus
        if load.num_prefill_tokens >= count * min_tokens:
            times_s[count] = max(_split_time_s(plan, load, count), count * prefill_launch_time_s(plan))
    return times_s


def _split_time_s(plan: PassPlan, load: PassLoad, num_micro_batches: int) -> float:
    """The micro-batches are taken to be alike."""
    context_tokens = load.prefill_context_tokens
    micro_load = replace(
        load,
        num_streams=ceil(load.num_streams / num_micro_batches),
        num_prefill_tokens=load.num_prefill_tokens // num_micro_batches,
        prefill_context_tokens=load.num_prefill_tokens / 2 if context_tokens is None else context_tokens,
    )
    stages = plan.stage_plans
    times_by_layer: dict[int | None, list[tuple[float, float]]] = defaultdict(list)
    for stage in stages:
        for tile, times_s in zip(stage.tiles, _copy_and_compute_times_s(stage, micro_load), strict=True):
            times_by_layer[tile.layer].append(times_s)

    residual_bytes = micro_load.num_tokens * plan.spec.hidden * ITEM_BYTES["float32"]
    work = []
    for stage_index, layers in plan.turns:
        # A turn reads the residual from host RAM, and writes it back.
        crossing_s = CROSSING_S + 2 * residual_bytes / stages[stage_index].hardware.link_bytes_per_s
        tile_times = [times_s for layer in layers for times_s in times_by_layer[layer]]
        for micro_batch in range(num_micro_batches):
            work.append(TurnWork(stage_index, micro_batch, crossing_s if layers.start else 0, tile_times))
    work.append(TurnWork(len(stages) - 1, None, crossing_s=0, tile_times_s=times_by_layer[None]))
    return pipeline_time_s(stages, work)


def _copy_and_compute_times_s(stage: PassPlan, load: PassLoad) -> list[tuple[float, float]]:
    """Returns both for each of a stage's tiles, with its experts' time spread evenly."""
    compute_times_s = tile_times_s(stage, load)
    experts_s = 0.0
    if stage.experts:
        dense_time_s = sum(compute_times_s)
        experts_s = (_with_experts_s(stage, load.num_tokens, dense_time_s) - dense_time_s) / len(stage.tiles)

    times_s = []
    for tile, compute_s in zip(stage.tiles, compute_times_s, strict=True):
        copy_s = tile.streamed_bytes / stage.hardware.link_bytes_per_s
        if stage.hardware.overlap:
            times_s.append((copy_s, compute_s + experts_s))
        else:
            times_s.append((0.0, copy_s + compute_s + experts_s))
    return times_s


def _ring_time_s(plan: PassPlan, compute_times_s: list[float]) -> float:
    """Returns the time of a pass in which copies run ahead of compute as far as the ring allows."""
    link_bytes_per_s = plan.hardware.link_bytes_per_s
    if not plan.hardware.overlap or not plan.num_ring_slots:
        return sum(compute_times_s) + plan.streamed_bytes / link_bytes_per_s

    copy_times_s = [tile.streamed_bytes / link_bytes_per_s for tile in plan.tiles]
    compute_done_s = 0.0
    copy_done_s = 0.0
    pass_start_s = 0.0
    slot_free_times_s = deque([0.0] * plan.num_ring_slots)
    for _ in range(_SIMULATED_PASSES):
        pass_start_s = compute_done_s
        for copy_s, compute_s in zip(copy_times_s, compute_times_s, strict=True):
            if copy_s:
                # This loop is most of the planner's time, and an `if` is quicker than `max`.
                slot_free_s = slot_free_times_s.popleft()
                if slot_free_s > copy_done_s:
                    copy_done_s = slot_free_s
                copy_done_s += copy_s
                if copy_done_s > compute_done_s:
                    compute_done_s = copy_done_s
                compute_done_s += compute_s
                slot_free_times_s.append(compute_done_s)
            else:
                compute_done_s += compute_s
    return compute_done_s - pass_start_s
