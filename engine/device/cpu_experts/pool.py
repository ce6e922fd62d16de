"""Starts and stops the threads that compute experts."""

import weakref
from collections.abc import Mapping, Sequence
from math import pi, prod, sqrt
from threading import Thread
from time import monotonic, sleep
from typing import Any

import numpy as np
from numba import typeof, types
from numpy.typing import DTypeLike, NDArray

from engine.core.spec import Activation, ClampedSwiGLU
from engine.device.base import host_bytes
from engine.device.cpu_experts import jobs, system
from engine.device.cpu_experts.matrices import CpuMatrix
from engine.device.cpu_experts.products.base import BATCH_INPUTS, MATRIX
from engine.device.cpu_experts.shared import (
    DOWN,
    MUST_STOP,
    OPENED_JOB,
    RUNS,
    STARTED_THREADS,
    STRIDE,
    Gating,
    Shared,
)
from engine.device.mailbox import ANSWERED, Mailbox

_GELU_SLOPE = 2 * sqrt(2 / pi)
_GELU_CURVE = 0.044715 * _GELU_SLOPE
_STOP_TIMEOUT_S = 1
_POLL_S = 1e-3


class CpuPool:
    """Its threads answer the mailbox's jobs until `close`, or until nothing refers to the pool."""

    def __init__(
        self,
        mailbox: Mailbox,
        layers: Mapping[int, tuple[CpuMatrix, CpuMatrix]],
        activation: Activation,
        num_threads: int,
    ) -> None:
        """`layers` has each decoder layer's `gate_up` and `down` matrices."""
        shared = _allocate_shared(mailbox, layers, activation, num_threads)
        shared.state[OPENED_JOB] = shared.header[ANSWERED]
        self._shared = shared
        jobs.work.compile((typeof(shared), types.int64))
        self.wake()

        # A thread keeps the memory alive that it reads, even if it is stuck when the pool is closed.
        threads = [
            Thread(target=_work, args=(shared, index, layers), name="experts", daemon=True)
            for index in range(num_threads)
        ]
        self.close = weakref.finalize(self, _stop, shared, threads)
        for thread in threads:
            thread.start()
        # Until then they need the GIL.
        while shared.state[STARTED_THREADS] < num_threads:
            sleep(_POLL_S)

    def wake(self) -> None:
        """Makes the threads ready for a job. Without this, the first one may have to wait for them."""
        system.wake_all(self._shared.wake_ups)

    def take_work(self, layers: Sequence[int]) -> tuple[float, int]:
        """Returns the seconds and the units of work of these layers' jobs, and starts to count anew."""
        indexes = list(layers)
        total_ns = int(self._shared.busy_ns[indexes].sum())
        num_units = int(self._shared.work[indexes].sum())
        self._shared.busy_ns[indexes] = 0
        self._shared.work[indexes] = 0
        return total_ns / 1e9, num_units


def _allocate_shared(
    mailbox: Mailbox,
    layers: Mapping[int, tuple[CpuMatrix, CpuMatrix]],
    activation: Activation,
    num_threads: int,
) -> Shared:
    matrices = np.zeros((max(layers) + 1, 2), MATRIX)
    for layer, (gate_up, down) in layers.items():
        matrices[layer] = [gate_up.record, down.record]
    max_tokens = len(mailbox.inputs)
    max_pairs = len(mailbox.outputs)
    return Shared(
        header=mailbox.header.numpy(),
        expert_of_pair=mailbox.expert_of_pair.numpy(),
        inputs=mailbox.inputs.numpy(),
        outputs=mailbox.outputs.numpy(),
        matrices=matrices,
        gating=_gating_of(activation),
        top_k=max_pairs // max_tokens,
        state=_aligned_zeros(np.int64, RUNS + num_threads * STRIDE),
        wake_ups=np.zeros(1, np.int32),
        busy_ns=np.zeros(len(matrices), np.int64),
        work=np.zeros(len(matrices), np.int64),
        experts=np.zeros(max_pairs, np.int32),
        pair_starts=np.zeros(max_pairs + 1, np.int32),
        pairs=np.zeros(max_pairs, np.int32),
        activations=_aligned_zeros(np.float32, max_pairs, matrices["num_columns"][:, DOWN].max()),
        # A product of several inputs may read past the last one.
        ordered_inputs=_aligned_zeros(
            np.float32, num_threads, max_tokens + BATCH_INPUTS, matrices["num_positions"].max()
        ),
    )


def _aligned_zeros(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """NumPy's own arrays do not start on a cache line, so every load of a vector would span two."""
    memory = host_bytes(prod(shape) * np.dtype(dtype).itemsize)
    return memory.numpy().view(dtype).reshape(shape)


def _gating_of(activation: Activation) -> Gating:
    if isinstance(activation, ClampedSwiGLU):
        return Gating(slope=float(activation.alpha), up_offset=1.0, limit=float(activation.limit))
    if activation == "gelu":
        return Gating(slope=_GELU_SLOPE, curve=_GELU_CURVE)
    return Gating(slope=1.0)


def _work(shared: Shared, thread: int, _kept_alive: object) -> None:
    jobs.work(shared, thread)


def _stop(shared: Shared, threads: list[Thread]) -> None:
    shared.state[MUST_STOP] = 1
    system.wake_all(shared.wake_ups)
    deadline_s = monotonic() + _STOP_TIMEOUT_S
    for thread in filter(Thread.is_alive, threads):
        thread.join(max(deadline_s - monotonic(), 0))
