"""How much of the link's time KV may take, by the cost model. Weights that stream need the same link."""

from engine.core.capacity import Capacity, LevelCapacity
from engine.core.plan import BLOCK_TOKENS

# Restores may always stretch a step by this share, so that they move on under any target.
_MIN_STRETCH = 0.1


def restore_allowance(capacity: Capacity, level: LevelCapacity, decodes: int, target_s: float | None) -> int:
    """The blocks that one step may restore. Streams wait for them, as they would for a prompt's chunk."""
    if not decodes:
        return level.blocks
    pass_s = level.costs.time_s(decodes)
    target_s = target_s or max(level.costs.time_s(capacity.step_tokens), 2 * pass_s)
    return max(int(max(target_s - pass_s, _MIN_STRETCH * pass_s) / capacity.block_s), 1)


def save_allowance(capacity: Capacity, level: LevelCapacity, tokens: int) -> int:
    """The blocks that can go out during half of a pass. The link carries weights the other way meanwhile."""
    return int(level.costs.time_s(tokens) / 2 / capacity.block_s) if tokens else 0


def swapping_pays(capacity: Capacity, level: LevelCapacity, blocks: int, decodes: int) -> bool:
    """Whether a trip to host RAM and back takes less than recomputing adds to passes of so many decodes."""
    costs, room = level.costs, max(capacity.step_tokens - decodes, 1)
    passes, rest = divmod(blocks * BLOCK_TOKENS, room)
    recompute_s = passes * costs.time_s(capacity.step_tokens)
    recompute_s += costs.time_s(decodes + rest) - costs.time_s(decodes)
    return 2 * (blocks + capacity.state_blocks) * capacity.block_s < recompute_s
