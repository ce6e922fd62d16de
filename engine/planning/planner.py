"""Divides the VRAM budget between weights, KV and the pass's own buffers."""

from bisect import bisect_left
from dataclasses import replace
from math import inf

from engine.core.errors import PlanError
from engine.core.hardware import Hardware
from engine.core.plan import Level, Plan
from engine.core.planes import MIN_DRAFT_BITS, packed_bits
from engine.core.quantisation import GROUP_COLUMNS, scheme_for
from engine.core.settings import EngineSettings
from engine.core.sizes import ITEM_BYTES, DType, GiB, MiB, format_size, round_up
from engine.core.spec import HEAD, ModelSpec
from engine.core.tile import Tile
from engine.planning.builder import AMPLE_KV_TOKENS, MIN_KV_TOKENS, Builder, LevelBudget
from engine.planning.checks import check_settings, notes_on
from engine.planning.decode_estimate import estimate_decode
from engine.planning.experts import all_resident, least_caches, share_with_kv, sized
from engine.planning.host_memory import excess_bytes, host_kv_blocks, within_host_memory
from engine.planning.levels import climb, join_levels, shared_memory, sources_beside, wanted_reach
from engine.planning.placement import TILE_BYTES, cut_tiles, pack_tiles, stream_layers, stream_planes

RING_SLOTS = 4

_CPU_KV_TOKENS, _CPU_KV_BYTES = 8192, GiB
# KV that makes weights stream from disk costs far more than KV that sends them over the link.
_DISK_KV_TOKENS, _DISK_SEQUENCES = 8192, 8
# A plan must be this much faster to displace a simpler one, or one with more KV.
_MIN_GAIN = 1.03


def make_plan(
    spec: ModelSpec,
    hardware: Hardware,
    settings: EngineSettings,
    draft: ModelSpec | None = None,
    *,
    prefill_only: bool = False,
    tile_bytes: int = TILE_BYTES,
    ring_slots: int = RING_SLOTS,
) -> Plan:
    """The fastest plan for the KV wanted. Raises PlanError if none fits. `draft` is the draft model."""
    dtype = _choose_dtype(spec, hardware, settings)
    if (kind := settings.quantization) and not spec.quant_config:
        spec = spec.with_schemes(lambda weight: scheme_for(kind, GROUP_COLUMNS[kind], weight.columns))
    hardware = replace(hardware, pin_limit_bytes=settings.host_ram)
    check_settings(spec, hardware, settings, dtype, draft)
    budget_bytes = settings.vram or hardware.vram_bytes
    # A draft model's KV is part of every block, so it runs even where nothing is drafted.
    source = None if prefill_only and draft is None else settings.source
    builder = Builder(
        spec, hardware, settings, dtype, budget_bytes, tile_bytes, ring_slots, source, draft, prefill_only
    )
    plan = _with_experts(builder) if spec.moe else _with_levels(builder)
    if excess_bytes(plan, settings):
        plan = _short_of_ram(replace(builder, experts=plan.top_level.experts), plan)
    plan = replace(plan, num_host_blocks=host_kv_blocks(plan, settings.host_kv), prefill_only=prefill_only)
    return replace(plan, notes=notes_on(plan, settings))


def _fixed(builder: Builder) -> Level:
    if not _serves(builder, plan := _best(builder)):
        raise _refusal(builder, plan)
    return plan


def _with_levels(builder: Builder) -> Plan:
    plan, settings = _fixed(builder), builder.settings
    if settings.kv_tokens or settings.resident_layers is not None or builder.budget_bytes is None:
        return Plan(levels=(plan,))
    return _adaptive(builder, plan)


def _short_of_ram(builder: Builder, plan: Plan) -> Plan:
    """Less KV, if that keeps the weights in RAM. Otherwise the disk."""
    if not plan.streamed_bytes:
        return within_host_memory(plan, builder.settings)
    roomy_tokens = builder.with_states(_DISK_KV_TOKENS, _DISK_SEQUENCES)
    plan = Plan(levels=(_fixed(replace(builder, roomy_tokens=roomy_tokens)),))
    if excess_bytes(plan, builder.settings):
        smaller = Plan(levels=(_fixed(replace(builder, roomy_tokens=MIN_KV_TOKENS)),))
        if builder.settings.disk_cache == "off" or not excess_bytes(smaller, builder.settings):
            plan = smaller
    return within_host_memory(plan, builder.settings)


def _with_experts(builder: Builder) -> Plan:
    """Every token needs all the other weights, so those get VRAM before any expert does."""
    caches, settings = least_caches(builder), builder.settings
    if settings.expert_cache is not None:
        return _with_levels(replace(builder, experts=sized(caches[-1], settings.expert_cache)))

    def has_room(plan: Level) -> bool:
        return _fits(plan) and (settings.resident_layers is not None or not plan.streamed_bytes)

    for cache in caches:
        whole = replace(builder, experts=all_resident(cache))
        if cache.host_bytes < (builder.budget_bytes or inf) and has_room(_best(whole)):
            return _with_levels(whole)
    builder = replace(builder, experts=caches[-1])
    return share_with_kv(builder, plan) if has_room(plan := _best(builder)) else _with_levels(builder)


def _adaptive(builder: Builder, fixed: Level) -> Plan:
    """The fixed plan's packing and chunk at little KV, with levels above that hold at least as much.

    Returns the fixed plan if it needs no more, or if host RAM would not hold the levels.
    """
    ample_tokens = builder.ample_tokens
    if not fixed.streamed_bytes and fixed.kv_tokens >= max(builder.context, ample_tokens):
        return Plan(levels=(fixed,))
    wanted_tokens = max(wanted_reach(builder, fixed, MIN_KV_TOKENS), ample_tokens, fixed.kv_tokens)
    reach = LevelBudget(wanted_tokens, fixed.max_step_tokens)
    # The first ladder shows what the levels need of the memory that they share. The second leaves them that.
    for final in (False, True):
        if (foot := _foot(replace(builder, reach=reach), fixed)) is None:
            return Plan(levels=(fixed,))
        levels = climb(replace(builder, reach=reach), foot, wanted_tokens, strict=final)
        reach = replace(reach, shared=shared_memory(levels))
    plan = join_levels(levels)
    return plan if len(levels) > 1 and levels[-1].kv_tokens >= fixed.kv_tokens else Plan(levels=(fixed,))


def _foot(builder: Builder, fixed: Level) -> Level | None:
    raw = cut_tiles(builder.spec, ITEM_BYTES[builder.dtype], builder.tile_bytes)
    bits = {tile.matrix: tile.bits for tile in fixed.tiles if tile.packed}
    if fixed.streamed_bytes:
        rivals = [replace(builder, source=source) for source in sources_beside(builder, fixed)]
    else:
        rivals = [builder := replace(builder, source=fixed.speculation.source if fixed.speculation else None)]
        # The levels' graphs take some of its KV, which packing a little more gives back.
        if bits and builder.source != "planes":
            plan = _pack_fewest(builder, raw, _packable(builder), fixed.num_kv_blocks)
            bits = {tile.matrix: tile.bits for tile in plan.tiles if tile.packed}
    plans = (plan for each in rivals if _serves(each, plan := _place(each, pack_tiles(raw, bits))))
    return max(plans, key=_speed, default=None)


def _packable(builder: Builder) -> dict[str, int]:
    spec = builder.spec
    return {each.name: bits for each in spec.matrices if (bits := packed_bits(spec, each, builder.dtype))}


def _best(builder: Builder) -> Level:
    """The best plan that fits, or else one that shows what is missing."""
    spec, settings = builder.spec, builder.settings
    tiles = cut_tiles(spec, ITEM_BYTES[builder.dtype], builder.tile_bytes)
    if settings.resident_layers is not None:
        tiles = stream_layers(tiles, len(spec.layers), len(spec.layers) - settings.resident_layers)
    bits = _packable(builder)
    packed = pack_tiles(tiles, bits)
    if builder.source == "planes":
        return _place(builder, packed)

    best = _place(builder, tiles)
    if not best.streamed_bytes and _fits(best):
        return best
    rivals = []
    if settings.speculation == "auto" and builder.source == "ngram" and settings.draft_tokens is None:
        rivals.append(_place(replace(builder, source=None), tiles))  # on a tight budget, its buffers matter
    # Without the kernels, unpacking takes longer than the link that it would save.
    if settings.packing == "auto" and builder.hardware.fused and bits:
        rivals.append(plan := _place(builder, packed))
        if not plan.streamed_bytes and _fits(plan):
            plan = _pack_fewest(
                builder, tiles, bits, min(plan.num_kv_blocks, builder.kv_blocks(AMPLE_KV_TOKENS))
            )
            if _MIN_GAIN * _speed(plan) >= _speed(best):
                return plan
        if settings.speculation == "auto" and builder.source == "ngram" and builder.drafts_from_planes:
            plan = _place(replace(builder, source="planes"), packed)
            # Planes may cost the roomy KV, but not the least.
            if plan.speculation and plan.kv_tokens >= min(best.kv_tokens, MIN_KV_TOKENS):
                rivals.append(plan)
    for rival in rivals:
        if _speed(rival) > _MIN_GAIN * _speed(best):
            best = rival
    return best


def _speed(plan: Level) -> float:
    return estimate_decode(plan, 1, 0).tokens_per_s if _fits(plan) else 0


def _place(builder: Builder, tiles: tuple[Tile, ...]) -> Level:
    """The plan that streams the least of these tiles for the KV wanted, or else the smallest."""
    budget_bytes, token_bytes = builder.budget_bytes, builder.kv_bytes_per_token
    if budget_bytes is None:
        return builder.build(tiles, builder.kv_blocks(min(_CPU_KV_TOKENS, _CPU_KV_BYTES // token_bytes)))
    min_tokens = min(MIN_KV_TOKENS, budget_bytes // 4 // token_bytes)
    plan = builder.build(tiles, builder.kv_blocks(min_tokens))
    if _fits(plan):
        return _fill_with_kv(builder, plan)

    # Each byte of KV now sends a byte of weights over the link. So a pool that can grow starts small, and a
    # fixed one may slow a raw pass by an eighth.
    saved_bytes = sum(tile.weights * ITEM_BYTES[builder.dtype] - tile.nbytes for tile in tiles if tile.packed)
    over_bytes = plan.memory.total_bytes + saved_bytes - budget_bytes
    roomy_tokens = min(over_bytes // 8 // token_bytes, builder.roomy_tokens)
    sizes = [max(min_tokens, roomy_tokens), min_tokens]
    if builder.reach:
        sizes = [max(min_tokens // 2, builder.reach.step_tokens)]
    for blocks in dict.fromkeys(map(builder.kv_blocks, (*sizes, min_tokens // 4))):
        plan = _stream_until_it_fits(builder, tiles, blocks)
        if _serves(builder, plan):
            break
    return plan


def _fill_with_kv(builder: Builder, plan: Level) -> Level:
    """What the weights leave goes to KV, as far as it could ever be used."""
    counts = range(plan.num_kv_blocks, builder.kv_blocks(builder.useful_tokens) + 1)
    fitting = bisect_left(counts, True, key=lambda n: not _fits(builder.build(plan.tiles, n)))
    return builder.build(plan.tiles, counts[fitting - 1])


def _stream_until_it_fits(builder: Builder, tiles: tuple[Tile, ...], kv_blocks: int) -> Level:
    """Streaming adds a ring and lengthens the chunk, so the shortfall is met in a few rounds."""
    by_layers = builder.settings.resident_layers is not None
    movable = {HEAD} if by_layers else {matrix.name for matrix in builder.spec.matrices}
    movable_bytes = sum(tile.nbytes for tile in tiles if tile.matrix in movable)
    plan = builder.build(tiles, kv_blocks)
    moved_bytes = 0
    while not _fits(plan) and moved_bytes < movable_bytes:
        moved_bytes += plan.memory.total_bytes - plan.budget_bytes
        plan = builder.build(stream_planes(tiles, movable, moved_bytes), kv_blocks)
        moved_bytes = max(moved_bytes, plan.streamed_bytes - sum(tile.streamed_bytes for tile in tiles))
    return plan


def _pack_fewest(builder: Builder, tiles: tuple[Tile, ...], bits: dict[str, int], blocks: int) -> Level:
    """A large pass must unpack whatever is packed, so pack only enough to be resident beside this KV."""
    size_of = {matrix.name: matrix.rows * matrix.columns for matrix in builder.spec.matrices}
    names = sorted(bits, key=lambda name: -size_of[name])

    def with_packed(count: int) -> Level:
        return builder.build(pack_tiles(tiles, {name: bits[name] for name in names[:count]}), blocks)

    count = bisect_left(range(len(names)), True, key=lambda n: _fits(with_packed(n)))
    plan = with_packed(count)
    return _fill_with_kv(builder, plan) if _fits(plan) else plan


def _fits(plan: Level) -> bool:
    return plan.memory.total_bytes <= plan.budget_bytes


def _serves(builder: Builder, plan: Level) -> bool:
    """Whether the plan fits, and drafts from planes if that was asked for."""
    return _fits(plan) and (plan.speculation is not None or builder.source != "planes")


def _refusal(builder: Builder, refused: Level) -> PlanError:
    settings, plan = builder.settings, refused
    while not _serves(builder, plan):  # defaults grow with the budget, so search for one that is enough
        enough_bytes = plan.memory.total_bytes
        if _fits(plan):
            enough_bytes = plan.budget_bytes + max(sum(map(_missing_for_draft, plan.tiles)), MiB)
        plan = _best(replace(builder, budget_bytes=round_up(enough_bytes, MiB)))
    memory = plan.memory
    other_bytes = memory.total_bytes - memory.kv_bytes - memory.weight_bytes - memory.draft_bytes
    given = {
        "--resident-layers": settings.resident_layers,
        "--expert-cache": settings.expert_cache,
        "--kv-tokens": settings.kv_tokens,
        "--max-model-len": settings.max_model_len,
    }
    lower = " or ".join(flag for flag, value in given.items() if value)
    planes = f" to draft from {MIN_DRAFT_BITS} bits of each weight" * (builder.source == "planes")
    draft = f"{format_size(memory.draft_bytes)} for drafting, " * bool(memory.draft_bytes)
    return PlanError(
        f"{builder.spec.name} needs {format_size(memory.total_bytes)} of VRAM{planes} and the budget is "
        f"{format_size(refused.budget_bytes)}: {format_size(memory.weight_bytes)} of resident weights, "
        f"{format_size(memory.kv_bytes)} for {plan.kv_tokens} tokens of KV, {draft}and "
        f"{format_size(other_bytes)} for the ring, activations and runtime. "
        f"Raise --vram to {plan.budget_bytes // MiB}MiB{f', or lower {lower}' if lower else ''}"
        f"{', or leave out --speculation planes' if planes else ''}."
    )


def _missing_for_draft(tile: Tile) -> int:
    bits = MIN_DRAFT_BITS if tile.packed else tile.bits
    return tile.weights * max(bits - tile.resident_bits, 0) // 8


def _choose_dtype(spec: ModelSpec, hardware: Hardware, settings: EngineSettings) -> DType:
    if settings.dtype != "auto":
        return settings.dtype
    if spec.dtype == "bfloat16" and not hardware.is_cpu and not hardware.fused:
        return "float16"  # cards too old for Triton have no fast bfloat16 either
    return spec.dtype or "float32"
