"""The memory that the threads share."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A job's phases.
GATE_UP = 0
DOWN = 1

STRIDE = 16
"""Integers that different threads write are this far apart, so that they share no cache line."""

# The indexes of `Shared.state`.
STARTED_THREADS = 0
MUST_STOP = 1
OPENED_JOB = STRIDE
STARTED_PHASES = 2 * STRIDE
UNFINISHED_TASKS = 3 * STRIDE
OPENED_AT_NS = 4 * STRIDE
JOB_LAYER = 4 * STRIDE + 1
NUM_EXPERTS = 4 * STRIDE + 2
PHASE = 4 * STRIDE + 3
RUNS = 5 * STRIDE
"""From here on, each thread has its run of tasks."""


class Gating(NamedTuple):
    """Every activation is `gate * sigmoid(slope * gate + curve * gate**3) * (up + up_offset)`."""

    slope: float
    curve: float = 0.0
    up_offset: float = 0.0
    limit: float = np.inf
    """The gate is clamped to at most this, and `up` to this on both sides."""


class Shared(NamedTuple):
    """The first four fields are the mailbox's."""

    header: NDArray[np.int32]
    expert_of_pair: NDArray[np.int32]
    inputs: NDArray[np.float32]
    outputs: NDArray[np.float32]
    matrices: NDArray[Any]
    """`MATRIX` [layer, phase]."""
    gating: Gating
    top_k: int
    state: NDArray[np.int64]
    wake_ups: NDArray[np.int32]
    busy_ns: NDArray[np.int64]
    """[layer]: the time of the jobs so far."""
    work: NDArray[np.int64]
    """[layer]: their units of work."""
    experts: NDArray[np.int32]
    """The job's experts."""
    pair_starts: NDArray[np.int32]
    """Where each of those experts' pairs start in `pairs`, and where the last one's end."""
    pairs: NDArray[np.int32]
    """The job's pairs, by expert."""
    activations: NDArray[np.float32]
    """The first phase's results, with a row for each of `pairs`."""
    ordered_inputs: NDArray[np.float32]
    """[thread, pair, position]: each thread's copy of one expert's inputs, as its product reads them."""
