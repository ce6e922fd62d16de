"""Corrects the cost model's pass times by those that are measured."""

from bisect import bisect_left
from collections import deque
from math import log
from typing import NamedTuple

from engine.core.capacity import PassCosts

_MAX_SAMPLES = 7
_MIN_SAMPLES = 3
# A band that has not run for this many passes is forgotten, so that a slow spell does not last.
_STALE_PASSES = 2000
# So is one that has not run during this much idle time.
_STALE_IDLE_S = 30
# A median that moves by less than this share does not change the costs.
_NOISE = 0.05


class _Sample(NamedTuple):
    ratio: float
    """The measured time divided by the predicted time."""
    num_tokens: int


class CostMeter:
    """Sorts passes into bands by size, each twice the last, and fits the costs to their medians."""

    def __init__(self, predicted: PassCosts) -> None:
        self.costs = predicted
        self._predicted = predicted
        self._num_passes = 0
        # These are keyed by band, which is an index into the predicted sizes.
        self._samples: dict[int, deque[_Sample]] = {}
        self._medians: dict[int, _Sample] = {}
        self._last_pass: dict[int, int] = {}
        self._idle_since_pass_s: dict[int, float] = {}

    @property
    def has_measurements(self) -> bool:
        return bool(self._medians)

    def record(self, num_tokens: int, duration_s: float) -> None:
        self._num_passes += 1
        band = bisect_left(self._predicted.sizes, num_tokens)
        self._last_pass[band] = self._num_passes
        self._idle_since_pass_s[band] = 0
        samples = self._samples.setdefault(band, deque(maxlen=_MAX_SAMPLES))
        samples.append(_Sample(duration_s / self._predicted.time_s(num_tokens), num_tokens))
        if len(samples) < _MIN_SAMPLES:
            return

        median = sorted(samples)[(len(samples) - 1) // 2]
        old_ratio = self._medians[band].ratio if band in self._medians else 0
        has_moved = abs(median.ratio - old_ratio) > _NOISE * median.ratio
        if has_moved or self._num_passes % _STALE_PASSES == 0:
            self._medians[band] = median
            self._forget_stale_bands()
            self.costs = self._corrected_costs()

    def record_idle(self, duration_s: float) -> None:
        """Ages the measurements by a time in which there was no work.

        Once every band is forgotten, `costs` stays as it was until a band has been measured again.
        """
        for band in self._samples:
            self._idle_since_pass_s[band] += duration_s
        stale_bands = [band for band in self._samples if self._idle_since_pass_s[band] > _STALE_IDLE_S]
        for band in stale_bands:
            self._forget(band)
        if stale_bands and self.has_measurements:
            self.costs = self._corrected_costs()

    def _forget_stale_bands(self) -> None:
        for band in list(self._medians):
            if self._num_passes - self._last_pass[band] > _STALE_PASSES:
                self._forget(band)

    def _forget(self, band: int) -> None:
        del self._samples[band]
        # A band with too few samples has no median.
        self._medians.pop(band, None)

    def _corrected_costs(self) -> PassCosts:
        # A band that has been measured is represented by the size of its median pass.
        sizes = {self._predicted.sizes[-1]}
        for band, size in enumerate(self._predicted.sizes):
            sizes.add(self._medians[band].num_tokens if band in self._medians else size)

        times_s = []
        time_s = 0.0
        for size in sorted(sizes):
            # A larger pass never takes less time.
            time_s = max(time_s, self._corrected_time_s(size))
            times_s.append(time_s)
        return PassCosts(tuple(sorted(sizes)), tuple(times_s))

    def _corrected_time_s(self, size: int) -> float:
        """Returns the predicted time, corrected by the measured pass that is nearest in size."""
        nearest = min(self._medians.values(), key=lambda each: (abs(log(size / each.num_tokens)), each))
        predicted_s = self._predicted.time_s(size)
        scaled_s = predicted_s * nearest.ratio
        if size <= nearest.num_tokens:
            return scaled_s
        # A smaller pass's error may be a wrong rate or a fixed overhead. This assumes the milder.
        overhead_s = (nearest.ratio - 1) * self._predicted.time_s(nearest.num_tokens)
        return min(scaled_s, predicted_s + overhead_s)
