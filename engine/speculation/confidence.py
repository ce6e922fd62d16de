"""Turns the scores of a draft's candidates into the chance that the target samples each.

The draft and the target share their sampling noise, so they differ only by the draft's error in the
logits. A candidate far ahead of the others is then nearly certain, at any temperature. The chances are a
softmax of the scores over a scale, which is about the size of that error.
"""

from collections.abc import Sequence
from math import exp

import numpy as np

from engine.sampling.sampler import Candidate

_SCALES = np.geomspace(0.01, 4, 40)
# On real weights, the best scale is about this many times the draft's miss rate.
_SCALE_PER_MISS_RATE = 5
# A scale that differs from the prior by a factor of e starts with this much less log-likelihood.
_PRIOR_WEIGHT = 4
# A token loses its weight over about this many later tokens.
_MEMORY_TOKENS = 2000


class Confidence:
    """It uses the scale under which the recent tokens were likeliest."""

    def __init__(self, prior_miss_rate: float) -> None:
        self.scale = max(_SCALE_PER_MISS_RATE * prior_miss_rate, float(_SCALES[0]))
        self._log_priors = -_PRIOR_WEIGHT * np.log(_SCALES / self.scale) ** 2
        self._log_likelihoods = np.zeros_like(_SCALES)

    def chances(self, candidates: Sequence[Candidate]) -> list[float]:
        """Returns each candidate's chance, given that the target samples one of them."""
        weights = [exp((each.score - candidates[0].score) / self.scale) for each in candidates]
        total = sum(weights)
        return [weight / total for weight in weights]

    def record(self, candidates: Sequence[Candidate], rank: int) -> None:
        """Learns that the target sampled the candidate of this rank."""
        logits = np.array([each.score - candidates[0].score for each in candidates])[:, None] / _SCALES
        self._log_likelihoods *= 1 - 1 / _MEMORY_TOKENS
        self._log_likelihoods += logits[rank] - np.log(np.exp(logits).sum(0))
        self.scale = float(_SCALES[np.argmax(self._log_likelihoods + self._log_priors)])
