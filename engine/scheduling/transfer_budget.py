"""How much of the PCIe link's time KV blocks may take. Streamed weights need the same link."""

from engine.core.capacity import Capacity, LevelCapacity
from engine.core.plan import BLOCK_TOKENS

# Restores may always lengthen a step by this fraction, so that they progress under any target.
_MIN_RESTORE_FRACTION = 0.1


def max_blocks_to_restore(
    capacity: Capacity, level: LevelCapacity, num_decodes: int, max_step_s: float | None
) -> int:
    """Returns how many blocks one step may restore from host RAM. Its decodes wait for them."""
    if not num_decodes:
        return level.num_blocks
    decode_s = level.pass_costs.time_s(num_decodes)
    if not max_step_s:
        full_step_s = level.pass_costs.time_s(capacity.max_step_tokens)
        max_step_s = max(full_step_s, 2 * decode_s)
    restore_s = max(max_step_s - decode_s, _MIN_RESTORE_FRACTION * decode_s)
    return max(int(restore_s / capacity.block_transfer_s), 1)


def max_blocks_to_save(capacity: Capacity, level: LevelCapacity, num_tokens: int) -> int:
    """Returns how many blocks can be copied to host RAM during half of a forward pass.

    These copies do not delay streamed weights, which cross the link in the other direction.
    """
    if not num_tokens:
        return 0
    return int(level.pass_costs.time_s(num_tokens) / 2 / capacity.block_transfer_s)


def is_swap_faster(capacity: Capacity, level: LevelCapacity, num_blocks: int, num_decodes: int) -> bool:
    """Returns whether copying blocks to host RAM and back takes less time than recomputing them."""
    costs = level.pass_costs
    prefill_tokens_per_step = max(capacity.max_step_tokens - num_decodes, 1)
    num_full_steps, num_last_tokens = divmod(num_blocks * BLOCK_TOKENS, prefill_tokens_per_step)
    recompute_s = num_full_steps * costs.time_s(capacity.max_step_tokens)
    recompute_s += costs.time_s(num_decodes + num_last_tokens) - costs.time_s(num_decodes)
    num_swapped_blocks = capacity.windows.num_transfer_blocks(num_blocks) + capacity.num_state_blocks
    swap_s = 2 * num_swapped_blocks * capacity.block_transfer_s
    return swap_s < recompute_s
