"""How experts are stored, and how many of them VRAM holds."""

from dataclasses import replace

from engine.core.errors import PlanError
from engine.core.expert_cache import ExpertCache
from engine.core.plan import Level, Plan, blocks_for
from engine.core.planes import BAND_ROWS, fuses, packed_bits
from engine.core.sizes import ITEM_BYTES, format_size
from engine.planning.builder import MIN_KV_TOKENS, Builder, LevelBudget
from engine.planning.levels import join_levels, wanted_reach
from engine.planning.placement import cut, pack_tiles
from engine.planning.shapes import MAX_PADDED_DECODES

# With so many tokens for the average expert, few go unused even if the router has favourites.
_SCAN_TOKENS_PER_EXPERT = 16


def least_caches(builder: Builder) -> list[ExpertCache]:
    """For each way to store the experts, the smallest last. They have slots for two layers."""
    spec, mixture, item_bytes = builder.spec, builder.spec.moe, ITEM_BYTES[builder.dtype]
    assert mixture is not None
    first, second = (
        replace(tile, rows=rows, matmul_rows=min(tile.cut_rows, rows))
        for stack in spec.experts[:2]
        for tile, rows in [(next(cut(stack, item_bytes, builder.tile_bytes)), stack.rows // mixture.experts)]
    )
    layers = tuple(stack.layer or 0 for stack in spec.experts[::2])
    scan_tokens = max(_SCAN_TOKENS_PER_EXPERT * mixture.experts // mixture.active, MAX_PADDED_DECODES + 1)
    sizes = mixture.experts, mixture.active, min(len(layers), 2) * mixture.experts
    cache = ExpertCache((first, second), layers, *sizes, scan_tokens)

    bits = [packed_bits(spec, stack, builder.dtype) or 0 for stack in spec.experts]
    readable = all(t.rows % BAND_ROWS == 0 and fuses(1, t.columns, item_bytes) for t in cache.tiles)
    if builder.settings.packing == "off" or not (builder.hardware.fused and readable and all(bits)):
        return [cache]
    first, second = pack_tiles(cache.tiles, {tile.matrix: max(bits) for tile in cache.tiles})
    return [cache, replace(cache, tiles=(first, second))]


def all_resident(cache: ExpertCache) -> ExpertCache:
    return replace(cache, slots=cache.count, resident=True)


def sized(least: ExpertCache, nbytes: int) -> ExpertCache:
    """As --expert-cache asks."""
    if not nbytes:
        return replace(least, keeps=False)
    if (slots := nbytes // least.record_bytes) < least.slots:
        raise PlanError(
            f"--expert-cache is {format_size(nbytes)}, but a prompt needs room for two layers' experts, "
            f"which is {format_size(least.slots * least.record_bytes)}. Raise it, or turn it off."
        )
    return all_resident(least) if slots >= least.count else replace(least, slots=slots)


def share_with_kv(builder: Builder, roomiest: Level) -> Plan:
    """The cache gets what KV does not need, on levels that each double KV. `roomiest` has the least cache."""
    least, tiles, wanted_tokens = builder.experts, roomiest.tiles, roomiest.kv_tokens
    assert least is not None
    sizes = [wanted_tokens]
    if not builder.settings.kv_tokens:
        reach_tokens = max(wanted_reach(builder, roomiest, MIN_KV_TOKENS), builder.ample_tokens)
        sizes = [min(wanted_tokens, reach_tokens)]
        while sizes[0] // 2 >= max(MIN_KV_TOKENS * 3 // 4, roomiest.max_step_tokens):
            sizes.insert(0, sizes[0] // 2)
    source = roomiest.speculation.source if roomiest.speculation else None
    builder = replace(builder, source=source, reach=LevelBudget(sizes[-1], roomiest.max_step_tokens))
    foot = builder.build(tiles, blocks_for(sizes[0]) + roomiest.num_state_blocks)

    def level(tokens: int) -> Level:
        blocks = blocks_for(tokens) + foot.num_state_blocks
        spare_bytes = foot.budget_bytes - builder.build_above(foot, tiles, blocks).memory.total_bytes
        cache = replace(least, slots=min(least.slots + spare_bytes // least.record_bytes, least.count))
        return replace(builder, experts=cache).build_above(foot, tiles, blocks)

    return join_levels([level(tokens) for tokens in sizes])
