"""Which level of the plan to run at. The pool grows as soon as it must, and shrinks once that pays."""

from engine.core.capacity import Capacity, LevelCapacity
from engine.core.plan import BLOCK_TOKENS

# A level that the demand would all but fill is no place to go down to.
_MARGIN = 1.125
# What a trip down and up again costs beyond its copies: drafts are dropped, and graphs captured anew.
_TRIP_S = 0.25
_LONGEST_PAUSE_S = 0.4
REST_S = 10
"""An engine that has been idle for this long goes back to the lowest level."""


class LevelPolicy:
    def __init__(self, capacity: Capacity) -> None:
        self.index = 0
        self._capacity = capacity
        self._levels = capacity.levels
        self.burst_blocks, self.top_blocks = (self._levels[n].blocks for n in (capacity.burst_level, -1))
        self._lost_s = [0.0] * len(self._levels)  # against each level, since it was last too small

    @property
    def level(self) -> LevelCapacity:
        return self._levels[self.index]

    def ceiling(self, longest_blocks: int) -> int:
        """How far the pool may grow, given its longest sequence."""
        return self.top_blocks if longest_blocks > self.burst_blocks else self.burst_blocks

    def holding(self, blocks: float) -> int:
        """The lowest level that has so many blocks, or else the top."""
        return next(
            (n for n, each in enumerate(self._levels) if each.blocks >= blocks), len(self._levels) - 1
        )

    def go(self, index: int) -> None:
        if index > self.index:
            self._lost_s = [0.0] * len(self._levels)
        self.index = index

    def spent(self, step_s: float, demand_blocks: int) -> None:
        """Count what a step lost by running at this level, against each lower one that would have done."""
        enough = range(self.holding(_MARGIN * demand_blocks), self.index)
        self._lost_s = [
            lost_s + step_s * max(1 - self.level.tokens_per_s / level.tokens_per_s, 0) if n in enough else 0
            for n, (level, lost_s) in enumerate(zip(self._levels, self._lost_s, strict=True))
        ]

    def lower(self, demand_blocks: int, used_blocks: int) -> int:
        """The level for the next step. It is lower once more time has been lost than a round trip takes.

        So whatever the load does next, trips waste no more than staying did. `used_blocks` counts the cache.
        """
        token_s = self.level.costs.times_s[-1] / self.level.costs.sizes[-1]
        for target in range(self.holding(_MARGIN * demand_blocks), self.index):
            recompute_s = self.dropped_blocks(target, used_blocks) * BLOCK_TOKENS * token_s
            if self._lost_s[target] > _TRIP_S + self._pause_s(target) + recompute_s:
                return self.toward(target)
        return self.index

    def dropped_blocks(self, index: int, used_blocks: int) -> int:
        """How much of the cache would have no place in either tier at that level."""
        return max(used_blocks - self._levels[index].blocks - self._capacity.host_blocks, 0)

    def toward(self, target: int) -> int:
        """As far as one short pause goes."""
        within = (n for n in range(target, self.index) if self._pause_s(n) <= _LONGEST_PAUSE_S)
        return next(within, self.index - 1)

    def _pause_s(self, index: int) -> float:
        """KV goes out, and as many bytes of weights come in."""
        return 2 * (self.level.blocks - self._levels[index].blocks) * self._capacity.block_s
