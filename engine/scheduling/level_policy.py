"""Chooses the level of the plan to run at.

A higher level has more KV blocks and fewer resident weights, so it decodes more slowly. The engine
goes up as soon as it needs the blocks. It goes down once staying has cost more time than going
down and up again would. So whatever the load does next, a change wastes no more than staying did.
"""

from engine.core.capacity import Capacity, LevelCapacity
from engine.core.plan import BLOCK_TOKENS

IDLE_SHRINK_S = 10
"""An engine that has been idle for this long goes back to the base level."""
# The engine goes down only to a level that has this many times the blocks that it needs.
_HEADROOM = 1.125
# Going down and up again costs this beyond the copies, for lost drafts and new CUDA graphs.
_ROUND_TRIP_OVERHEAD_S = 0.25
# The engine goes down in stages that each pause the running requests for at most this long.
_MAX_PAUSE_S = 0.4


class LevelPolicy:
    def __init__(self, capacity: Capacity) -> None:
        self.level_index = 0
        self.num_burst_blocks = capacity.levels[capacity.burst_level_index].num_blocks
        self.num_top_blocks = capacity.levels[-1].num_blocks
        self._capacity = capacity
        self._levels = capacity.levels
        # For each lower level, the time that it would have saved since it was last too small.
        self._lost_s = [0.0] * len(self._levels)

    @property
    def level(self) -> LevelCapacity:
        return self._levels[self.level_index]

    def max_pool_blocks(self, longest_sequence_blocks: int) -> int:
        """Returns how far the pool may grow. Only a long sequence takes it past the burst level."""
        if longest_sequence_blocks > self.num_burst_blocks:
            return self.num_top_blocks
        return self.num_burst_blocks

    def lowest_level_with(self, num_blocks: float) -> int:
        """Returns the index of the lowest level that has so many blocks, or else of the top level."""
        for index, level in enumerate(self._levels):
            if level.num_blocks >= num_blocks:
                return index
        return len(self._levels) - 1

    def set_level(self, index: int) -> None:
        if index > self.level_index:
            self._lost_s = [0.0] * len(self._levels)
        self.level_index = index

    def record_step(self, duration_s: float, num_needed_blocks: int) -> None:
        """Adds up the time that each lower level would have saved on this step."""
        large_enough = self._lower_levels_with_room(num_needed_blocks)
        for index, level in enumerate(self._levels):
            if index in large_enough:
                saved_fraction = max(1 - self.level.tokens_per_s / level.tokens_per_s, 0)
                self._lost_s[index] += duration_s * saved_fraction
            else:
                self._lost_s[index] = 0

    def next_level(self, num_needed_blocks: int, num_used_blocks: int) -> int:
        """Returns the index of the level for the next step: this one, or a lower one.

        `num_used_blocks` includes the idle blocks of the prefix cache.
        """
        costs = self.level.pass_costs
        prefill_token_s = costs.times_s[-1] / costs.sizes[-1]
        tokens_per_block = BLOCK_TOKENS / self._capacity.windows.blocks_per_position
        for target in self._lower_levels_with_room(num_needed_blocks):
            num_dropped_tokens = self.num_dropped_blocks(target, num_used_blocks) * tokens_per_block
            recompute_s = num_dropped_tokens * prefill_token_s
            round_trip_s = _ROUND_TRIP_OVERHEAD_S + self._pause_s(target) + recompute_s
            if self._lost_s[target] > round_trip_s:
                return self.next_stage_toward(target)
        return self.level_index

    def num_dropped_blocks(self, index: int, num_used_blocks: int) -> int:
        """Returns how many cached blocks would fit in neither tier at that level."""
        room = self._levels[index].num_blocks + self._capacity.num_host_blocks
        return max(num_used_blocks - room, 0)

    def next_stage_toward(self, target: int) -> int:
        """Returns the lowest level, down to `target`, that one short pause can reach."""
        for index in range(target, self.level_index):
            if self._pause_s(index) <= _MAX_PAUSE_S:
                return index
        return self.level_index - 1

    def _lower_levels_with_room(self, num_needed_blocks: int) -> range:
        return range(self.lowest_level_with(_HEADROOM * num_needed_blocks), self.level_index)

    def _pause_s(self, index: int) -> float:
        """Returns the time to go down to a level. KV leaves VRAM, and as many bytes of weights enter."""
        num_blocks = self.level.num_blocks - self._levels[index].num_blocks
        return 2 * num_blocks * self._capacity.block_transfer_s
