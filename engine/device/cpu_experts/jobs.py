"""The threads' loop. It takes jobs from the mailbox that `engine.device.mailbox` describes.

A job has two phases, which are the `gate_up` and the `down` matrices. A task is one band of rows of one
expert, for all its pairs. Each thread gets a run of a phase's tasks, and then helps with the others' runs.
No thread leads: any one opens a job, and the one that completes a phase goes on to the next. So a thread
that sleeps, or that the system has set aside between tasks, delays nothing.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from engine.core.expert_cache import CPU_WORK_PER_EXPERT
from engine.core.formats.packed import BAND_ROWS
from engine.device.cpu_experts import system
from engine.device.cpu_experts.products.base import BATCH_INPUTS, FLOAT_BYTES
from engine.device.cpu_experts.simd import load
from engine.device.cpu_experts.system import atomic_add, atomic_load, atomic_store, compiled, entry_point
from engine.device.mailbox import ANSWERED, LAYER, NUM_PAIRS, POSTED

GATE_UP = 0
DOWN = 1

STRIDE = 16
"""Integers that different threads write are this far apart, so that they share no cache line."""
# The indexes of `Shared.state`. Each thread's run follows them.
STARTED_THREADS = 0
MUST_STOP = 1
OPENED = STRIDE
_OPENED_AT_NS = STRIDE + 1
_PHASE = STRIDE + 2
_LAYER = STRIDE + 3
_NUM_EXPERTS = STRIDE + 4
_UNFINISHED_TASKS = 2 * STRIDE
RUNS = 3 * STRIDE
# A run's low bits are its next task, and its high bits are its end.
_TASK_BITS = 32
_TASK_MASK = 2**_TASK_BITS - 1

_BAND_BYTES = BAND_ROWS * BATCH_INPUTS * FLOAT_BYTES
_POLLS_PER_YIELD = 128
# A thread spins for this long after the last task or wake-up, which covers the gap between two passes.
_SPIN_NS = 5_000_000
# Then it sleeps for a share of the time that it has been idle. So a job never needs a wake-up.
_IDLE_PARTS_PER_SLEEP = 16
_MAX_SLEEP_NS = 1_000_000_000


class Gating(NamedTuple):
    """Every activation is `gate * sigmoid(slope * gate + curve * gate**3) * (up + up_offset)`."""

    slope: float
    curve: float = 0.0
    up_offset: float = 0.0
    limit: float = np.inf
    """The gate is clamped to at most this, and `up` to this on both sides."""


class Shared(NamedTuple):
    """All that the threads read and write."""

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
    totals: NDArray[np.int64]
    """[layer, 2]: the nanoseconds and the units of work of the jobs so far."""
    experts: NDArray[np.int32]
    """The job's experts."""
    pair_starts: NDArray[np.int32]
    """Where each of those experts' pairs start in `pairs`, and where the last one's end."""
    pairs: NDArray[np.int32]
    """The job's pairs, by expert. The next two arrays have a row for each."""
    ordered_inputs: NDArray[np.float32]
    """The phase's inputs, as its product reads them."""
    activations: NDArray[np.float32]


@entry_point
def work(shared, thread):
    """Returns when `MUST_STOP` is set."""
    state = shared.state
    atomic_add(state, STARTED_THREADS, 1)
    wake_ups = atomic_load(shared.wake_ups, 0)
    active_at_ns = system.now_ns()

    while not atomic_load(state, MUST_STOP):
        has_worked = False
        for _ in range(_POLLS_PER_YIELD):
            _open_any_job(shared)
            has_worked |= _run_tasks(shared, thread)
            system.pause()

        latest_wake_ups = atomic_load(shared.wake_ups, 0)
        if has_worked or latest_wake_ups != wake_ups:
            wake_ups = latest_wake_ups
            active_at_ns = system.now_ns()
            continue
        idle_ns = system.now_ns() - active_at_ns
        if idle_ns < _SPIN_NS:
            system.yield_cpu()
        else:
            sleep_ns = min(idle_ns // _IDLE_PARTS_PER_SLEEP, _MAX_SLEEP_NS)
            system.sleep_while_equal(shared.wake_ups, wake_ups, sleep_ns)


@system.inlined
def _open_any_job(shared):
    state = shared.state
    # In this order, a job that has been answered is never taken for a new one.
    opened = atomic_load(state, OPENED)
    if atomic_load(shared.header, ANSWERED) != opened:
        return
    posted = atomic_load(shared.header, POSTED)
    if posted != opened and system.compare_and_swap(state, OPENED, opened, posted):
        state[_OPENED_AT_NS] = system.now_ns()
        state[_LAYER] = shared.header[LAYER]
        state[_NUM_EXPERTS] = _group_pairs(shared)
        _start_phase(shared, types.int64(GATE_UP))


@compiled
def _group_pairs(shared):
    """Fills `experts`, `pair_starts` and `pairs`. Returns the number of experts."""
    expert_of_pair = shared.expert_of_pair[: shared.header[NUM_PAIRS]]
    num_experts = 0
    num_pairs = 0
    for first_pair in range(len(expert_of_pair)):
        expert = expert_of_pair[first_pair]
        if expert < 0:
            continue
        for pair in range(first_pair, len(expert_of_pair)):
            if expert_of_pair[pair] == expert:
                expert_of_pair[pair] = -1
                shared.pairs[num_pairs] = pair
                num_pairs += 1
        shared.experts[num_experts] = expert
        num_experts += 1
        shared.pair_starts[num_experts] = num_pairs
    return num_experts


@compiled
def _start_phase(shared, phase):
    state = shared.state
    matrix = shared.matrices[state[_LAYER], phase]
    for index in range(state[_NUM_EXPERTS]):
        order = matrix.input_order + shared.experts[index] * matrix.input_order_stride
        for row in range(shared.pair_starts[index], shared.pair_starts[index + 1]):
            token = shared.pairs[row] // shared.top_k
            source = shared.inputs[token] if phase == GATE_UP else shared.activations[row]
            target = shared.ordered_inputs[row]
            for position in range(matrix.num_positions):
                column = load(types.int32, order + 4 * position)
                target[position] = source[column] if column >= 0 else 0

    num_tasks = state[_NUM_EXPERTS] * _tasks_per_expert(shared, phase)
    num_threads = _count_threads(state)
    state[_PHASE] = phase
    state[_UNFINISHED_TASKS] = num_tasks
    for thread in range(num_threads):
        first_task = num_tasks * thread // num_threads
        end_task = num_tasks * (thread + 1) // num_threads
        atomic_store(state, RUNS + thread * STRIDE, end_task << _TASK_BITS | first_task)


@system.inlined
def _count_threads(state):
    return (len(state) - RUNS) // STRIDE


@system.inlined
def _tasks_per_expert(shared, phase):
    """A task of the first phase has a band of the gate's rows, and the same band of `up`."""
    results = shared.activations if phase == GATE_UP else shared.outputs
    return results.shape[1] // BAND_ROWS


@system.inlined
def _run_tasks(shared, thread):
    """Runs tasks until none is left, and returns whether there were any.

    A phase cannot end while this thread has a task of it, so the job is read only after taking one.
    """
    state = shared.state
    num_threads = _count_threads(state)
    num_finished = 0
    for step in range(num_threads):
        owner = thread + step if thread + step < num_threads else thread + step - num_threads
        index = RUNS + owner * STRIDE
        while _has_task(atomic_load(state, index)):
            run = atomic_add(state, index, 1)
            if _has_task(run):
                _run_task(shared, run & _TASK_MASK)
                num_finished += 1

    if num_finished and atomic_add(state, _UNFINISHED_TASKS, -num_finished) == num_finished:
        if state[_PHASE] == GATE_UP:
            _start_phase(shared, types.int64(DOWN))
        else:
            _answer(shared)
    return num_finished > 0


@system.inlined
def _answer(shared):
    state = shared.state
    num_experts = state[_NUM_EXPERTS]
    totals = shared.totals[state[_LAYER]]
    totals[0] += system.now_ns() - state[_OPENED_AT_NS]
    totals[1] += CPU_WORK_PER_EXPERT * num_experts + shared.pair_starts[num_experts]
    atomic_store(shared.header, ANSWERED, state[OPENED])


@system.inlined
def _has_task(run):
    return run & _TASK_MASK < run >> _TASK_BITS


@compiled
def _run_task(shared, task):
    phase = shared.state[_PHASE]
    matrix = shared.matrices[shared.state[_LAYER], phase]
    index, band = divmod(task, _tasks_per_expert(shared, phase))
    expert = types.int64(shared.experts[index])
    first_row = band * BAND_ROWS
    first_up_row = first_row + matrix.num_rows // 2
    results = system.stack_bytes(_BAND_BYTES)
    up_results = system.stack_bytes(_BAND_BYTES)

    end = shared.pair_starts[index + 1]
    for start in range(shared.pair_starts[index], end, BATCH_INPUTS):
        num_inputs = min(end - start, BATCH_INPUTS)
        width = 1 if num_inputs == 1 else BATCH_INPUTS
        product = matrix.single_product if num_inputs == 1 else matrix.batch_product
        x = types.int64(shared.ordered_inputs[start].ctypes.data)
        x_stride = shared.ordered_inputs.strides[0]
        system.call(product, (matrix, expert, first_row, x, x_stride, results))
        if phase == GATE_UP:
            system.call(product, (matrix, expert, first_up_row, x, x_stride, up_results))

        for each in range(num_inputs):
            for row in range(BAND_ROWS):
                offset = (row * width + each) * FLOAT_BYTES
                value = load(types.float32, results + offset) + _bias(matrix, expert, first_row + row)
                if phase == GATE_UP:
                    up = load(types.float32, up_results + offset) + _bias(matrix, expert, first_up_row + row)
                    shared.activations[start + each, first_row + row] = _activate(value, up, shared.gating)
                else:
                    shared.outputs[shared.pairs[start + each], first_row + row] = value


@system.inlined
def _bias(matrix, expert, row):
    if not matrix.bias:
        return types.float32(0)
    return load(types.float32, matrix.bias + (expert * matrix.num_rows + row) * FLOAT_BYTES)


@system.inlined
def _activate(gate, up, gating):
    gate = np.minimum(gate, gating.limit)
    up = np.minimum(np.maximum(up, -gating.limit), gating.limit)
    exponent = gate * (gating.slope + gating.curve * gate * gate)
    return gate / (1 + np.exp(-exponent)) * (up + gating.up_offset)
