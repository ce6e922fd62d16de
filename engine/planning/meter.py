"""How long passes take: the plan's prediction, corrected by what is measured."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from math import log
from typing import NamedTuple

from engine.core.plan import Plan
from engine.planning.cost import pass_time_s

_SAMPLES, _LEAST_SAMPLES = 7, 3
# A size that has not run for this many passes borrows a neighbour's correction, so one bad spell ends.
_STALE_PASSES = 2000
_NOISE = 0.05
FREE_STRETCH = 1.1
"""Tokens that make a pass no more than this much longer ride free, whatever the target."""


@dataclass(frozen=True, slots=True)
class PassCosts:
    """A pass's time by its tokens, in straight lines between the sizes. It never falls."""

    sizes: tuple[int, ...]
    times_s: tuple[float, ...]

    def time_s(self, tokens: int) -> float:
        sizes, times_s = self.sizes, self.times_s
        index = min(bisect_left(sizes, tokens), len(sizes) - 1)
        if index == 0:
            return times_s[0]
        slope = (times_s[index] - times_s[index - 1]) / (sizes[index] - sizes[index - 1])
        return times_s[index] - slope * (sizes[index] - tokens)

    def tokens_within(self, target_s: float, decodes: int) -> int:
        """The largest pass that meets the target, or else the largest that is no slower than its decodes."""
        allowed_s = max(target_s, FREE_STRETCH * self.time_s(decodes))
        return bisect_left(range(1, self.sizes[-1] + 1), True, key=lambda n: self.time_s(n) > allowed_s)


class _Sample(NamedTuple):
    ratio: float
    """Measured time over predicted."""
    tokens: int


class CostMeter:
    """Passes fall into bands of size, each twice the last. A band's median pass pins the curve."""

    def __init__(self, plan: Plan) -> None:
        sizes = (*(2**n for n in range((plan.pass_tokens - 1).bit_length())), plan.pass_tokens)
        self._predicted = PassCosts(sizes, tuple(pass_time_s(plan, 0, 0, size) for size in sizes))
        self.costs = self._predicted
        self._passes = 0
        self._samples: dict[int, deque[_Sample]] = {}
        self._medians: dict[int, _Sample] = {}
        self._last_pass: dict[int, int] = {}

    def record(self, tokens: int, duration_s: float) -> None:
        self._passes += 1
        band = bisect_left(self._predicted.sizes, tokens)
        self._last_pass[band] = self._passes
        samples = self._samples.setdefault(band, deque(maxlen=_SAMPLES))
        samples.append(_Sample(duration_s / self._predicted.time_s(tokens), tokens))
        median = sorted(samples)[(len(samples) - 1) // 2]
        moved = abs(median.ratio - self._medians.get(band, _Sample(0, 0)).ratio) > _NOISE * median.ratio
        if len(samples) >= _LEAST_SAMPLES and (moved or self._passes % _STALE_PASSES == 0):
            self._medians[band] = median
            self._correct()

    def _correct(self) -> None:
        medians, predicted = self._medians, self._predicted
        for band in [each for each in medians if self._passes - self._last_pass[each] > _STALE_PASSES]:
            del medians[band], self._samples[band]
        knots = {medians[band].tokens if band in medians else n for band, n in enumerate(predicted.sizes)}
        sizes, times_s = sorted({*knots, predicted.sizes[-1]}), [0.0]
        for size in sizes:
            _, (ratio, tokens) = min((abs(log(size / each.tokens)), each) for each in medians.values())
            scaled_s = predicted.time_s(size) * ratio
            # A smaller pass's error may be a fixed overhead or a wrong rate. Assume the milder.
            shifted_s = predicted.time_s(size) + (ratio - 1) * predicted.time_s(tokens)
            times_s.append(max(times_s[-1], min(scaled_s, shifted_s) if size > tokens else scaled_s))
        self.costs = PassCosts(tuple(sizes), tuple(times_s[1:]))
