"""Plans how a mixture's experts are stored, and how many of them VRAM holds."""

from dataclasses import replace

from engine.core.errors import PlanError
from engine.core.expert_cache import ExpertCache
from engine.core.formats.packed import PackedFormat, choose_packed_format
from engine.core.plan import Level, Plan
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
    stacks = builder.spec.experts
    layers_by_schemes: dict[object, list[tuple[Weight, Weight]]] = {}
    for gate_up, down in zip(stacks[::2], stacks[1::2], strict=True):
        layers_by_schemes.setdefault((gate_up.scheme, down.scheme), []).append((gate_up, down))
    commonest_first = sorted(layers_by_schemes.values(), key=len, reverse=True)
    cache, *others = (_smallest_cache(builder, layers) for layers in commonest_first)
    cache = replace(cache, others=tuple(map(_resident_if_whole, others)))

    packed_format = _packed_format(builder, cache)
    if packed_format is None:
        return [cache]
    gate_up_tile, down_tile = cache.tiles
    packed_tiles = (gate_up_tile.with_format(packed_format), down_tile.with_format(packed_format))
    return [cache, replace(cache, tiles=packed_tiles)]


def all_resident(cache: ExpertCache) -> ExpertCache:
    return cache.replace_in_all(lambda each: replace(each, num_slots=each.num_experts, is_resident=True))


def cache_of_size(smallest: ExpertCache, nbytes: int) -> ExpertCache:
    """Returns the cache that --expert-cache asks for."""
    if nbytes == 0:
        return smallest.replace_in_all(lambda each: replace(each, keeps_experts=each.is_resident))
    if nbytes < smallest.total_slot_bytes:
        raise PlanError(
            f"--expert-cache is {format_size(nbytes)}, but a prompt needs room for two layers' experts, "
            f"which is {format_size(smallest.total_slot_bytes)}. Raise it, or turn it off."
        )
    return _grown(smallest, nbytes - smallest.total_slot_bytes).replace_in_all(_resident_if_whole)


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
    block_counts = [builder.blocks_of_size(kv_tokens) for kv_tokens in kv_sizes]

    level_budget = LevelBudget(kv_tokens=kv_sizes[-1], step_tokens=fixed_level.max_step_tokens)
    builder = replace(builder, level_budget=level_budget)
    base_level = builder.build(tiles, block_counts[0])

    def spare_bytes(num_kv_blocks: int) -> int:
        level = builder.build_above(base_level, tiles, num_kv_blocks)
        return level.budget_bytes - level.memory.total_bytes

    # The caches of other formats keep one size, which is their share of what the top level can spare.
    smallest = replace(smallest, others=_grown(smallest, spare_bytes(block_counts[-1])).others)
    builder = replace(builder, experts=smallest)

    levels = []
    for num_kv_blocks in block_counts:
        spare_slots = spare_bytes(num_kv_blocks) // smallest.record_bytes
        cache = replace(smallest, num_slots=min(smallest.num_slots + spare_slots, smallest.num_experts))
        levels.append(replace(builder, experts=cache).build_above(base_level, tiles, num_kv_blocks))
    return join_levels(levels)


def _smallest_cache(builder: LevelBuilder, layers: list[tuple[Weight, Weight]]) -> ExpertCache:
    """Each of the layers is given as its `gate_up` and `down` stacks."""
    moe = builder.spec.moe
    assert moe is not None
    gate_up, down = (_tile_of_one_expert(builder, stack, moe.experts) for stack in layers[0])
    prefetch_all_tokens = _PREFETCH_ALL_TOKENS_PER_EXPERT * moe.experts // moe.active
    return ExpertCache(
        tiles=(gate_up, down),
        layers=tuple(stack.layer or 0 for stack, _ in layers),
        experts_per_layer=moe.experts,
        top_k=moe.active,
        num_slots=min(len(layers), 2) * moe.experts,
        prefetch_all_tokens=max(prefetch_all_tokens, MAX_PADDED_DECODES + 1),
    )


def _resident_if_whole(cache: ExpertCache) -> ExpertCache:
    return replace(cache, is_resident=cache.num_slots == cache.num_experts)


def _grown(cache: ExpertCache, spare_bytes: int) -> ExpertCache:
    """Gives the cache and its others the same share of the slots that each lacks."""
    lacking_bytes = all_resident(cache).total_slot_bytes - cache.total_slot_bytes
    if lacking_bytes == 0:
        return cache
    spare_bytes = min(max(spare_bytes, 0), lacking_bytes)

    def with_share(each: ExpertCache) -> ExpertCache:
        new_slots = (each.num_experts - each.num_slots) * spare_bytes // lacking_bytes
        return replace(each, num_slots=each.num_slots + new_slots)

    return cache.replace_in_all(with_share)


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
