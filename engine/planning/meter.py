"""How long passes take: the plan's prediction, corrected by what is measured."""

from bisect import bisect_left
from collections import deque
from math import log
from typing import NamedTuple

from engine.core.capacity import PassCosts

_SAMPLES, _MIN_SAMPLES = 7, 3
# A size that has not run for this many passes borrows a neighbour's correction, so one bad spell ends.
_STALE_PASSES = 2000
_NOISE = 0.05


class _Sample(NamedTuple):
    ratio: float
    """Measured time over predicted."""
    tokens: int


class CostMeter:
    """Passes fall into bands of size, each twice the last. A band's median pass pins the curve."""

    def __init__(self, predicted: PassCosts) -> None:
        self.costs = self._predicted = predicted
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
        if len(samples) >= _MIN_SAMPLES and (moved or self._passes % _STALE_PASSES == 0):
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
