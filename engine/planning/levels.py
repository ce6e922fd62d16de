"""The levels above a plan, each of which gives more of the resident weights' bytes to KV."""

from collections.abc import Sequence
from dataclasses import replace

from engine.core.capacity import Capacity, LevelCapacity
from engine.core.plan import BLOCK_TOKENS, DraftSource, Level, MemoryMap, Plan, blocks_for
from engine.core.tile import Tile
from engine.planning.builder import Builder, LevelBudget
from engine.planning.cost import predicted_costs
from engine.planning.decode_estimate import estimate_decode
from engine.planning.footprint import attention_scratch_bytes
from engine.planning.host_memory import pinnable_bytes
from engine.planning.placement import evict_planes

# A level adds this much KV or a quarter, whichever is more.
_STRIDE_TOKENS = 2048
# The sequences of a burst are taken to be this long, and may cost this share of the best throughput.
_BURST_TOKENS, _BURST_LOSS = 1024, 0.1


def wanted_reach(builder: Builder, fixed: Level, spare_tokens: int) -> int:
    """The whole context, with some KV to spare for other requests.

    The reference ops need scratch for the longest context at every level, so with them it may be less.
    """
    token_bytes = attention_scratch_bytes(builder.spec, builder.dtype, fixed.max_pass_tokens)
    affordable = max(fixed.budget_bytes // 32 // token_bytes, fixed.max_model_len)
    return (
        builder.context + spare_tokens
        if builder.hardware.fused or affordable >= builder.context
        else affordable
    )


def sources_beside(builder: Builder, plan: Level) -> list[DraftSource | None]:
    """Where drafts could come from in another split of the plan's memory."""
    source = plan.speculation.source if plan.speculation else None
    chooses = builder.settings.speculation == "auto" and source in ("ngram", "planes")
    chooses &= builder.drafts_from_planes
    return ["ngram", "planes"] if chooses and builder.hardware.fused else [source]


def climb(builder: Builder, foot: Level, wanted_tokens: int, strict: bool) -> list[Level]:
    """`foot` and the levels above it, until KV, the weights, host RAM or planes that were asked for run out.

    If `strict`, every level has just as much of the shared memory as the foot has set aside.
    """
    if strict:
        builder = replace(builder, reach=LevelBudget(wanted_tokens, foot.max_step_tokens, foot.memory))
    max_bytes = pinnable_bytes(foot) - (builder.settings.host_kv or 0)
    levels, stride = [foot], min(foot.kv_tokens, _STRIDE_TOKENS)
    while (tokens := levels[-1].kv_tokens) < wanted_tokens and _resident(levels[-1].tiles):
        tokens += max(stride, tokens // 4, BLOCK_TOKENS)
        blocks = (
            blocks_for(wanted_tokens if tokens + stride > wanted_tokens else tokens) + foot.num_state_blocks
        )
        level = _level(builder, foot, levels[-1].tiles, blocks, strict)
        lacks_planes = builder.settings.speculation == "planes" and level.speculation is None
        if (
            level.num_kv_blocks <= levels[-1].num_kv_blocks
            or level.host_weight_bytes > max_bytes
            or lacks_planes
        ):
            break
        levels.append(level)
    return levels


def shared_memory(levels: Sequence[Level]) -> MemoryMap:
    return MemoryMap(
        draft_bytes=max(level.memory.draft_bytes for level in levels),
        runtime_bytes=max(level.memory.runtime_bytes for level in levels),
    )


def join_levels(levels: Sequence[Level]) -> Plan:
    """All get the top's context, and its layout of host RAM."""
    top = levels[-1]
    context = min(top.max_model_len, top.kv_tokens)
    foot, *roomier = (replace(level, max_model_len=context, manifest=top.manifest) for level in levels)
    rates = [_burst_tokens_per_s(level) for level in levels]
    burst_level = max(n for n, rate in enumerate(rates) if rate >= (1 - _BURST_LOSS) * max(rates))
    return Plan(levels=(foot, *roomier), burst_level_index=burst_level)


def capacity_of(plan: Plan) -> Capacity:
    levels = tuple(
        LevelCapacity(
            level.num_kv_blocks,
            level.speculation.lookahead_tokens if level.speculation else 0,
            predicted_costs(level),
            estimate_decode(level, 1, 0).tokens_per_s,
        )
        for level in plan.levels
    )
    return Capacity(
        *(
            levels,
            plan.burst_level_index,
            plan.num_host_blocks,
            plan.block_bytes / plan.hardware.link_bytes_per_s,
        ),
        *(plan.max_model_len, plan.max_step_tokens, plan.max_sequences, plan.num_state_blocks),
    )


def _resident(tiles: tuple[Tile, ...]) -> bool:
    return any(tile.resident_planes for tile in tiles)


def _level(builder: Builder, foot: Level, tiles: tuple[Tile, ...], blocks: int, strict: bool) -> Level:
    """Evicts for so many blocks, or all that is left, and gives KV whatever that frees."""
    level = _fastest(builder, foot, tiles, blocks, strict)
    while (over_bytes := level.memory.total_bytes - level.budget_bytes) > 0 and _resident(level.tiles):
        level = _fastest(builder, foot, evict_planes(level.tiles, over_bytes), blocks, strict)
    blocks += -over_bytes // builder.block_bytes
    memory = replace(level.memory, kv_bytes=blocks * builder.block_bytes)
    return replace(level, num_kv_blocks=blocks, memory=memory)


def _fastest(builder: Builder, foot: Level, tiles: tuple[Tile, ...], blocks: int, strict: bool) -> Level:
    sources = sources_beside(builder, foot)
    plans = [replace(builder, source=source).build_above(foot, tiles, blocks) for source in sources]
    if strict:
        plans = [
            _within(plan, foot.memory) for plan in plans if plan.memory.draft_bytes <= foot.memory.draft_bytes
        ]
    if len(plans) == 1:
        return plans[0]
    return max(plans, key=lambda plan: estimate_decode(plan, 1, 0).tokens_per_s)


def _within(level: Level, memory: MemoryMap) -> Level:
    """Graphs that the foot has left no room for are not captured."""
    if level.memory.runtime_bytes <= memory.runtime_bytes:
        return level
    return replace(
        level, uses_cuda_graphs=False, memory=replace(level.memory, runtime_bytes=memory.runtime_bytes)
    )


def _burst_tokens_per_s(level: Level) -> float:
    """With the pool full."""
    length = min(_BURST_TOKENS, level.max_model_len // 4 or 1)
    streams = min(level.count_sequences_held(length), level.max_sequences)
    whole = max(int(streams), 1)
    return estimate_decode(level, whole, length).tokens_per_s * streams / whole
