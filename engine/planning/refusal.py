"""Explains why no plan fits, and finds a VRAM budget that would be enough."""

from dataclasses import replace

from engine.core.errors import PlanError
from engine.core.plan import Level
from engine.core.sizes import MiB, format_size, round_up
from engine.planning.builder import LevelBuilder
from engine.planning.candidates import enumerate_candidates
from engine.planning.fitting import fit_fixed_level


def not_enough_vram(builder: LevelBuilder) -> PlanError:
    """Returns the error for a builder none of whose candidates fits."""
    assert builder.budget_bytes is not None
    settings = builder.settings
    level = _level_at_enough_vram(builder)
    memory = level.memory
    other_bytes = memory.total_bytes - memory.kv_bytes - memory.weight_bytes - memory.draft_bytes

    uses = [
        f"{format_size(memory.weight_bytes)} of resident weights",
        f"{format_size(memory.kv_bytes)} for {level.kv_tokens} tokens of KV",
    ]
    if memory.draft_bytes:
        uses.append(f"{format_size(memory.draft_bytes)} for drafting")
    uses.append(f"and {format_size(other_bytes)} for the ring, activations and runtime")

    remedies = [f"Raise --vram to {level.budget_bytes // MiB}MiB"]
    costly_flags = {
        "--resident-layers": settings.resident_layers,
        "--expert-cache": settings.expert_cache,
        "--kv-tokens": settings.kv_tokens,
        "--max-model-len": settings.max_model_len,
    }
    if given_flags := [flag for flag, value in costly_flags.items() if value]:
        remedies.append(f"lower {' or '.join(given_flags)}")
    purpose = ""
    if settings.speculation == "planes":
        min_bits = min(tile.format.min_draft_bits for tile in level.tiles)
        purpose = f" to draft from {min_bits} bits of each weight"
        remedies.append("leave out --speculation planes")

    return PlanError(
        f"{builder.spec.name} needs {format_size(memory.total_bytes)} of VRAM{purpose} and the budget is "
        f"{format_size(builder.budget_bytes)}: {', '.join(uses)}. {', or '.join(remedies)}."
    )


def _level_at_enough_vram(builder: LevelBuilder) -> Level:
    """Raises the budget until a candidate fits. One step is not enough, since defaults grow with it."""
    while True:
        needed_bytes = []
        for candidate in enumerate_candidates(builder):
            level = fit_fixed_level(candidate)
            if candidate.builder.can_serve(level):
                return level
            needed_bytes.append(_needed_bytes(level))
        builder = replace(builder, budget_bytes=round_up(min(needed_bytes), MiB))


def _needed_bytes(level: Level) -> int:
    if not level.fits:
        return level.memory.total_bytes
    # The level fits, but too few planes are resident to draft from.
    missing_bits = sum(
        tile.num_weights * max(tile.format.min_draft_bits - tile.resident_bits, 0) for tile in level.tiles
    )
    return level.budget_bytes + max(missing_bits // 8, MiB)
