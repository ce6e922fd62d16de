"""Reduces a plan to the limits and predicted costs that the scheduler and the router need."""

from engine.core.capacity import Capacity, LevelCapacity
from engine.core.plan import MAX_DRAFT_TOKENS, Level, Plan
from engine.planning.cost import predicted_costs
from engine.planning.decode_estimate import estimate_decode


def capacity_of(plan: Plan) -> Capacity:
    return Capacity(
        levels=tuple(_capacity_of_level(level) for level in plan.levels),
        burst_level_index=plan.burst_level_index,
        num_host_blocks=plan.num_host_blocks,
        block_transfer_s=plan.block_bytes / plan.hardware.link_bytes_per_s,
        max_model_len=plan.max_model_len,
        max_step_tokens=plan.max_step_tokens,
        max_sequences=plan.max_sequences,
        num_state_blocks=plan.num_state_blocks,
        windows=plan.windows,
    )


def _capacity_of_level(level: Level) -> LevelCapacity:
    speculation = level.speculation
    drafts_trees = speculation is not None and speculation.drafts_trees
    return LevelCapacity(
        num_blocks=level.num_kv_blocks,
        lookahead_tokens=MAX_DRAFT_TOKENS if speculation and not drafts_trees else 0,
        pass_costs=predicted_costs(level),
        tokens_per_s=estimate_decode(level, num_streams=1).tokens_per_s,
        num_tree_slots=level.num_tree_slots if drafts_trees else 0,
    )
