"""Plans how a mixture's experts are stored, and how many of them VRAM holds."""

from dataclasses import replace

from engine.core.errors import PlanError
from engine.core.expert_cache import ExpertCache
from engine.core.formats.packed import PackedFormat, choose_packed_format
from engine.core.plan import Level, Plan, blocks_for
from engine.core.sizes import ITEM_BYTES, format_size
from engine.core.spec import Weight
from engine.core.tile import Tile
from engine.planning.builder import MIN_KV_TOKENS, LevelBudget, LevelBuilder
from engine.planning.levels import join_levels, wanted_top_kv_tokens
from engine.planning.placement import cut_matrix
from engine.planning.shapes import MAX_PADDED_DECODES

# With this many tokens for the average expert, few go unused even if the router has favourites.
_PREFETCH_ALL_TOKENS_PER_EXPERT = 16
_MIN_BASE_KV_TOKENS = MIN_KV_TOKENS * 3 // 4


def smallest_caches(builder: LevelBuilder) -> list[ExpertCache]:
    """Returns a cache for each format that the experts can have, with the most compact last.

    Each has slots for two layers: the one that runs, and the one that is being prefetched.
    """
    spec = builder.spec
    moe = spec.moe
    assert moe is not None
    gate_up = _tile_of_one_expert(builder, spec.experts[0], moe.experts)
    down = _tile_of_one_expert(builder, spec.experts[1], moe.experts)
    layers = tuple(stack.layer or 0 for stack in spec.experts[::2])
    prefetch_all_tokens = _PREFETCH_ALL_TOKENS_PER_EXPERT * moe.experts // moe.active
    cache = ExpertCache(
        tiles=(gate_up, down),
        layers=layers,
        experts_per_layer=moe.experts,
        top_k=moe.active,
        num_slots=min(len(layers), 2) * moe.experts,
        prefetch_all_tokens=max(prefetch_all_tokens, MAX_PADDED_DECODES + 1),
    )

    packed_format = _packed_format(builder, cache)
    if packed_format is None:
        return [cache]
    packed_tiles = (gate_up.with_format(packed_format), down.with_format(packed_format))
    return [cache, replace(cache, tiles=packed_tiles)]


def all_resident(cache: ExpertCache) -> ExpertCache:
    return replace(cache, num_slots=cache.num_experts, is_resident=True)


def cache_of_size(smallest: ExpertCache, nbytes: int) -> ExpertCache:
    """Returns the cache that --expert-cache asks for."""
    if nbytes == 0:
        return replace(smallest, keeps_experts=False)
    num_slots = nbytes // smallest.record_bytes
    if num_slots < smallest.num_slots:
        raise PlanError(
            f"--expert-cache is {format_size(nbytes)}, but a prompt needs room for two layers' experts, "
            f"which is {format_size(smallest.num_slots * smallest.record_bytes)}. Raise it, or turn it off."
        )
    if num_slots >= smallest.num_experts:
        return all_resident(smallest)
    return replace(smallest, num_slots=num_slots)


def share_vram_with_kv(builder: LevelBuilder, fixed_level: Level) -> Plan:
    """Returns levels that each double the KV cache, and give the rest of VRAM to experts.

    `fixed_level` has the smallest expert cache, and so the largest KV cache.
    """
    smallest = builder.experts
    assert smallest is not None
    tiles = fixed_level.tiles

    kv_sizes = [fixed_level.kv_tokens]
    if not builder.settings.kv_tokens:
        kv_sizes = [min(fixed_level.kv_tokens, wanted_top_kv_tokens(builder, fixed_level))]
        while kv_sizes[0] // 2 >= max(_MIN_BASE_KV_TOKENS, fixed_level.max_step_tokens):
            kv_sizes.insert(0, kv_sizes[0] // 2)
    block_counts = [blocks_for(kv_tokens) + fixed_level.num_state_blocks for kv_tokens in kv_sizes]

    level_budget = LevelBudget(kv_tokens=kv_sizes[-1], step_tokens=fixed_level.max_step_tokens)
    builder = replace(builder, level_budget=level_budget)
    base_level = builder.build(tiles, block_counts[0])

    levels = []
    for num_kv_blocks in block_counts:
        used_bytes = builder.build_above(base_level, tiles, num_kv_blocks).memory.total_bytes
        spare_slots = (base_level.budget_bytes - used_bytes) // smallest.record_bytes
        cache = replace(smallest, num_slots=min(smallest.num_slots + spare_slots, smallest.num_experts))
        levels.append(replace(builder, experts=cache).build_above(base_level, tiles, num_kv_blocks))
    return join_levels(levels)


def _tile_of_one_expert(builder: LevelBuilder, stack: Weight, num_experts: int) -> Tile:
    """`stack` has the same matrix of all of a layer's experts."""
    tile = next(cut_matrix(stack, ITEM_BYTES[builder.dtype], builder.tile_bytes))
    rows = stack.rows // num_experts
    return replace(tile, rows=rows, matmul_rows=min(tile.matmul_rows, rows))


def _packed_format(builder: LevelBuilder, cache: ExpertCache) -> PackedFormat | None:
    """Returns the one format that all experts pack into, if the kernels can read them in it."""
    if builder.settings.packing == "off" or not builder.hardware.fused:
        return None
    code_bits = 0
    for stack in builder.spec.experts:
        stack_format = choose_packed_format(builder.spec, stack, builder.dtype)
        if stack_format is None:
            return None
        code_bits = max(code_bits, stack_format.code_bits)

    packed_format = PackedFormat(code_bits)
    item_bytes = ITEM_BYTES[builder.dtype]
    if all(packed_format.can_hold_experts(tile.rows, tile.columns, item_bytes) for tile in cache.tiles):
        return packed_format
    return None
