"""Measures, while serving, what an expert costs on the link and on the CPU. That divides the misses."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.core.expert_cache import CPU_WORK_PER_EXPERT, ExpertCache
from engine.core.hardware import Hardware
from engine.planning.cost import read_time_s
from engine.planning.expert_cost import cpu_expert_s

# A measurement counts half after this many passes.
_HALF_LIFE_PASSES = 16
_DECAY = 0.5 ** (1 / _HALF_LIFE_PASSES)
# Promotions may fill the link up to this share of a pass, so that they end before the next one starts.
_LINK_SHARE = 0.7


@dataclass(slots=True)
class MeasuredCost:
    """The time of a unit of work. The prediction counts as one unit that never ages.

    So a path that was slow once, and then gets no work, is tried again later.
    """

    predicted_s: float
    _total_s: float = 0
    _num_units: float = 0

    @property
    def unit_s(self) -> float:
        return (self._total_s + self.predicted_s) / (self._num_units + 1)

    def add_pass(self, total_s: float, num_units: int) -> None:
        self._total_s = _DECAY * self._total_s + total_s
        self._num_units = _DECAY * self._num_units + num_units


class ExpertCosts:
    def __init__(self, cache: ExpertCache, hardware: Hardware) -> None:
        self.fetch = MeasuredCost(cache.record_bytes / hardware.link_bytes_per_s)
        self.cpu_work = MeasuredCost(cpu_expert_s(cache, hardware) / (CPU_WORK_PER_EXPERT + 1))
        self._compute_s = read_time_s(hardware, cache.record_bytes)
        self._max_promotions = cache.max_promotions
        self._latest_fetch_s = 0.0

    def add_fetches(self, total_s: float, num_experts: int) -> None:
        self.fetch.add_pass(total_s, num_experts)
        self._latest_fetch_s = total_s

    def promotion_budget_s(self, pass_s: float) -> float:
        """Returns the link's spare time in a pass like the latest. There is always time for one expert."""
        return max(_LINK_SHARE * pass_s - self._latest_fetch_s, self.fetch.unit_s)

    def for_device(self, budget_s: float, num_waiting: int) -> NDArray[np.float32]:
        """Returns `ExpertSlotTable.costs`. `num_waiting` promotions have had no time yet."""
        max_promotions = min(round(budget_s / self.fetch.unit_s), self._max_promotions) - num_waiting
        return np.array(
            [self.fetch.unit_s, self._compute_s, self.cpu_work.unit_s, max_promotions], np.float32
        )
