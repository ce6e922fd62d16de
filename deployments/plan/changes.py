"""Lists the changes to a box or its settings that might make a plan faster.

Planning takes up to a few seconds, so a change is listed only if it touches what limits the plan.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig

from deployments.plan.box import Box, Ram
from deployments.serve.config import ServeConfig
from engine.core.plan import Level, Plan
from engine.core.sizes import GiB, MiB, round_up
from engine.core.spec import ModelSpec
from engine.models.specs import build_spec
from engine.planning.builder import MIN_KV_TOKENS
from engine.planning.host_memory import host_need_bytes, min_page_cache_bytes
from engine.planning.presets import CARDS, Card

# Each of these takes a choice away from the planner.
_LIMITING_SETTINGS = (
    "vram",
    "host_ram",
    "kv_tokens",
    "resident_layers",
    "expert_cache",
    "cpu_experts",
    "dtype",
    "packing",
    "speculation",
    "draft_model",
    "draft_tokens",
)
_RAM_SIZES_GIB = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
# A plan that pins all of the free RAM has none left for a KV pool that grows.
_RAM_MARGIN = 1.2
# A larger card has at least this many times the VRAM. Cards are sold in steps of 4 GiB.
_MIN_VRAM_RATIO = 1.25
_VRAM_STEP_BYTES = 4 * GiB
# If more than this streams, the display's VRAM matters only to drafts.
_MAX_STREAMED_BYTES_FOR_DISPLAY = 16 * GiB
# The shape of Qwen2.5-0.5B stands in for whatever small model shares the target's tokenizer.
_DRAFT_MODEL_SHAPE: dict[str, Any] = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, slots=True)
class Change:
    description: str
    box: Box
    """The box after the change."""
    is_lossy: bool = False
    draft_spec: ModelSpec | None = None
    """The draft model that the change adds."""


def list_changes(
    box: Box, plan: Plan, level: Level, prompt_tokens: int, num_streams: int
) -> Iterator[Change]:
    """Yields the changes for a replica that serves this load at `level`."""
    yield from _leave_out_flags(box, plan)
    yield from _shorten_context(box, plan, prompt_tokens)
    yield from _add_draft_model(box, plan, level)
    yield from _add_ram(box, plan)
    if not plan.hardware.is_cpu:
        yield from _free_display(box, plan, level)
        yield from _widen_link(box, plan, level)
        yield from _enlarge_card(box)
    yield from _round_kv(box, level, num_streams * prompt_tokens)
    yield from _quantize(box, plan.spec)


def _leave_out_flags(box: Box, plan: Plan) -> Iterator[Change]:
    names = [name for name in _LIMITING_SETTINGS if getattr(box.config, name) != _default(name)]
    if (
        box.config.host_kv
        and box.ram
        and (plan.base_level.needs_disk_cache or box.explain_ram_shortage(plan))
    ):
        names.append("host_kv")

    groups = [[name] for name in names]
    if box.config.speculation == "draft":
        # These two are valid only together.
        groups.remove(["speculation"])
        groups.remove(["draft_model"])
        groups.append(["speculation", "draft_model"])
    if len(groups) > 1:
        # One flag may hide what leaving out another would gain.
        groups.append(names)

    for group in groups:
        flags = " and ".join("--" + name.replace("_", "-") for name in group)
        defaults = {name: _default(name) for name in group}
        yield Change(f"Leave out {flags}", _with_settings(box, **defaults))


def _shorten_context(box: Box, plan: Plan, prompt_tokens: int) -> Iterator[Change]:
    """A KV pool that grows costs nothing until it is used, unless attention needs scratch for it."""
    is_pool_large = len(plan.levels) == 1 and plan.kv_tokens > MIN_KV_TOKENS
    context_costs_vram = is_pool_large or not plan.hardware.fused
    context_tokens = max(MIN_KV_TOKENS, 2 * prompt_tokens)
    if not context_costs_vram or not _uses_link(plan.base_level) or context_tokens >= plan.max_model_len:
        return

    if is_pool_large:
        shorter = _with_settings(box, kv_tokens=context_tokens, max_model_len=context_tokens)
        yield Change(f"Set --kv-tokens and --max-model-len to {context_tokens}", shorter)
    else:
        shorter = _with_settings(box, max_model_len=context_tokens)
        yield Change(f"Set --max-model-len {context_tokens}", shorter)


def _add_draft_model(box: Box, plan: Plan, level: Level) -> Iterator[Change]:
    if box.config.speculation != "auto" or box.config.draft_model or level.draft:
        return
    name = "the assumed draft model"
    config = AutoConfig.for_model(
        **_DRAFT_MODEL_SHAPE,
        dtype=plan.dtype,
        vocab_size=plan.spec.vocabulary,
        max_position_embeddings=plan.spec.longest_context,
    )
    yield Change(
        "Add a --draft-model of 0.5B with the same tokenizer",
        _with_settings(box, draft_model=name),
        draft_spec=build_spec(name, config),
    )


def _add_ram(box: Box, plan: Plan) -> Iterator[Change]:
    if box.ram is None or box.config.host_ram:
        return
    may_grow = box.config.kv_tokens is None and box.config.resident_layers is None
    lacks_levels = may_grow and plan.streamed_bytes > 0 and len(plan.levels) == 1
    if not (plan.base_level.needs_disk_cache or lacks_levels or box.explain_ram_shortage(plan)):
        return

    # The default host KV only takes what is left, so it is not needed.
    required_plan = plan if box.config.host_kv else replace(plan, num_host_blocks=0)
    unpinned_bytes = plan.disk_bytes + plan.base_level.manifest.mapped_bytes
    needed_bytes = host_need_bytes(required_plan, box.num_replicas) - min_page_cache_bytes(plan)
    needed_bytes += box.num_replicas * unpinned_bytes
    for size_gib in _RAM_SIZES_GIB:
        ram = Ram.installed(size_gib * GiB)
        if ram.free_bytes < _RAM_MARGIN * needed_bytes or ram.free_bytes <= box.ram.free_bytes:
            continue
        if ram.total_bytes > box.ram.total_bytes:
            description = f"Install {size_gib} GiB of RAM in all"
        else:
            description = f"Make {ram.free_bytes / GiB:.0f} GiB of RAM available"
        yield Change(description, replace(box, ram=ram))
        return


def _free_display(box: Box, plan: Plan, level: Level) -> Iterator[Change]:
    if not box.has_display or box.config.vram or not _uses_link(level):
        return
    if not level.draft and level.streamed_bytes > _MAX_STREAMED_BYTES_FOR_DISPLAY:
        return
    if isinstance(box.device, Card):
        yield Change("Drive the display from another GPU", replace(box, has_display=False))
    else:
        free_mib = (plan.hardware.vram_bytes or 0) // MiB
        description = f"Set --vram {free_mib}MiB, which leaves the display no room to grow"
        yield Change(description, _with_settings(box, vram=free_mib * MiB))


def _widen_link(box: Box, plan: Plan, level: Level) -> Iterator[Change]:
    link = box.card_link
    hardware = plan.hardware
    disk_s = level.disk_bytes / hardware.disk_bytes_per_s
    waits_for_disk = disk_s > level.streamed_bytes / hardware.link_bytes_per_s
    if link and link.bytes_per_s > hardware.link_bytes_per_s and _uses_link(level) and not waits_for_disk:
        yield Change(f"Use a {link} slot", replace(box, slot=link))


def _enlarge_card(box: Box) -> Iterator[Change]:
    """Picks the most modest card of the same kind that has more VRAM, and VRAM that is no slower."""
    share = box.device_share
    if isinstance(box.device, Card):
        is_for_desktops = box.device.is_for_desktops
        slot = box.slot
    else:
        is_for_desktops = "RTX" in share.name or "GeForce" in share.name
        # The board's own limits are unknown, so the new card is assumed to copy no faster.
        slot = box.slot or share.link_bytes_per_s

    min_bytes = _MIN_VRAM_RATIO * max(share.vram_bytes or 0, box.config.vram or 0) / box.config.gpu_fraction
    cards = [
        card
        for card in CARDS.values()
        if card.is_for_desktops == is_for_desktops
        and card.total_bytes >= min_bytes
        and card.gb_per_s * 1e9 >= share.vram_bytes_per_s
    ]
    if not cards:
        return

    card = min(cards, key=lambda card: (round_up(card.total_bytes, _VRAM_STEP_BYTES), card.gb_per_s))
    if isinstance(slot, float | int):
        slot = min(slot, card.link.bytes_per_s)
    larger = replace(_with_settings(box, vram=None), device=card, card_link=card.link, slot=slot)
    description = f"Use a larger card, such as the {card.name} with {card.total_bytes / GiB:.1f} GiB"
    if box.config.vram:
        description += ", without --vram"
    yield Change(description, larger)


def _round_kv(box: Box, level: Level, held_tokens: int) -> Iterator[Change]:
    if level.kv_dtype != "fp8" and held_tokens > MIN_KV_TOKENS:
        yield Change("Set --kv-dtype fp8", _with_settings(box, kv_dtype="fp8"), is_lossy=True)


def _quantize(box: Box, spec: ModelSpec) -> Iterator[Change]:
    if spec.quant_config or spec.quantisation == "int4":
        return
    kinds = ["int4"] if spec.quantisation else ["int8", "int4"]
    for kind in kinds:
        yield Change(f"Set --quantization {kind}", _with_settings(box, quantization=kind), is_lossy=True)


def _uses_link(level: Level) -> bool:
    has_expert_cache = level.experts is not None and not level.experts.is_resident
    return level.streamed_bytes > 0 or has_expert_cache


def _default(setting_name: str) -> Any:
    return ServeConfig.model_fields[setting_name].default


def _with_settings(box: Box, **settings: Any) -> Box:
    return replace(box, config=box.config.model_copy(update=settings))
