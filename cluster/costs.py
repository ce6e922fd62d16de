"""How long a replica's passes take: its plan's prediction, corrected by what it measures."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from statistics import median_low

from engine.core.plan import Plan
from engine.planning.cost import pass_time_s

_SAMPLES, _LEAST_SAMPLES = 7, 3
# A size that has not run for this many passes borrows a neighbour's correction, so one bad spell ends.
_STALE_PASSES = 2000
_NOISE = 0.05
_FREE_STRETCH = 1.1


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
        allowed_s = max(target_s, _FREE_STRETCH * self.time_s(decodes))
        return bisect_left(range(1, self.sizes[-1] + 1), True, key=lambda n: self.time_s(n) > allowed_s)


class CostMeter:
    def __init__(self, plan: Plan) -> None:
        sizes = (*(2**n for n in range((plan.step_tokens - 1).bit_length())), plan.step_tokens)
        self._predicted = PassCosts(sizes, tuple(pass_time_s(plan, 0, 0, size) for size in sizes))
        self.costs = self._predicted
        self._passes = 0
        # Each by the index of a size. A ratio is measured time over predicted.
        self._samples: dict[int, deque[float]] = {}
        self._ratios: dict[int, float] = {}
        self._last_pass: dict[int, int] = {}

    def record(self, tokens: int, duration_s: float) -> None:
        self._passes += 1
        index = bisect_left(self._predicted.sizes, tokens)
        self._last_pass[index] = self._passes
        samples = self._samples.setdefault(index, deque(maxlen=_SAMPLES))
        samples.append(duration_s / self._predicted.time_s(tokens))
        ratio = median_low(samples)
        moved = abs(ratio - self._ratios.get(index, 0)) > _NOISE * ratio
        if len(samples) >= _LEAST_SAMPLES and (moved or self._passes % _STALE_PASSES == 0):
            self._ratios[index] = ratio
            self._correct()

    def _correct(self) -> None:
        for index in [i for i in self._ratios if self._passes - self._last_pass[i] > _STALE_PASSES]:
            del self._ratios[index], self._samples[index]
        times_s = [0.0]
        for index, predicted_s in enumerate(self._predicted.times_s):
            _, nearest = min((abs(each - index), each) for each in self._ratios)
            scaled_s = predicted_s * self._ratios[nearest]
            # A neighbour's error may be a fixed overhead or a wrong rate. Assume the milder.
            shifted_s = predicted_s + (self._ratios[nearest] - 1) * self._predicted.times_s[nearest]
            times_s.append(max(times_s[-1], min(scaled_s, shifted_s) if index > nearest else scaled_s))
        self.costs = PassCosts(self._predicted.sizes, tuple(times_s[1:]))
