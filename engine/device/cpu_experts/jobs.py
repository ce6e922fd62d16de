"""The threads' loop. It takes jobs from the mailbox that `engine.device.mailbox` describes.

A job has two phases, which are the `gate_up` and the `down` matrices. Each thread gets a run of a phase's
tasks, and then helps with the others' runs. No thread leads: any one opens a job, and the one that completes
a phase goes on to the next. So a thread that sleeps, or that the system has set aside between two runs,
delays nothing.
"""

from numba import types

from engine.core.expert_cache import CPU_WORK_PER_EXPERT
from engine.core.formats.packed import BAND_ROWS
from engine.core.sizes import KiB
from engine.device.cpu_experts import system
from engine.device.cpu_experts.shared import (
    DOWN,
    GATE_UP,
    JOB_LAYER,
    MUST_STOP,
    NUM_EXPERTS,
    OPENED_AT_NS,
    OPENED_JOB,
    PHASE,
    RUNS,
    STARTED_PHASES,
    STARTED_THREADS,
    STRIDE,
    UNFINISHED_TASKS,
)
from engine.device.cpu_experts.simd import CACHE_LINE_BYTES, prefetch_into_l2
from engine.device.cpu_experts.system import (
    atomic_add,
    atomic_load,
    atomic_store,
    compiled,
    entry_point,
    inlined,
)
from engine.device.cpu_experts.tasks import order_inputs, run_task, tasks_per_expert
from engine.device.mailbox import ANSWERED, LAYER, NUM_PAIRS, POSTED

# A run's low bits are its next task, and its high bits are its end.
_TASK_BITS = 32
_TASK_MASK = 2**_TASK_BITS - 1

# This much fits in the L2 cache of any core.
_MAX_PREFETCH_BYTES = 192 * KiB
_POLLS_PER_YIELD = 256
# A thread spins for this long after the last task or wake-up, which covers the gap between two passes.
_SPIN_NS = 5_000_000
# Then it sleeps for a share of the time that it has been idle. So a job never needs a wake-up.
_IDLE_PARTS_PER_SLEEP = 16
_MAX_SLEEP_NS = 1_000_000_000


@entry_point
def work(shared, thread):
    """Returns when `MUST_STOP` is set."""
    state = shared.state
    atomic_add(state, STARTED_THREADS, 1)
    seen_phases = 0
    seen_events = 0
    active_at_ns = system.now_ns()

    while not atomic_load(state, MUST_STOP):
        for _ in range(_POLLS_PER_YIELD):
            _open_any_job(shared)
            started_phases = atomic_load(state, STARTED_PHASES)
            if started_phases != seen_phases:
                seen_phases = started_phases
                _join_phase(shared, thread, started_phases)
            system.pause()

        wake_ups = atomic_load(shared.wake_ups, 0)
        if wake_ups + seen_phases != seen_events:
            seen_events = wake_ups + seen_phases
            active_at_ns = system.now_ns()
            continue
        idle_ns = system.now_ns() - active_at_ns
        if idle_ns < _SPIN_NS:
            system.yield_cpu()
        else:
            sleep_ns = min(idle_ns // _IDLE_PARTS_PER_SLEEP, _MAX_SLEEP_NS)
            system.sleep_while_equal(shared.wake_ups, wake_ups, sleep_ns)


@inlined
def _open_any_job(shared):
    state = shared.state
    # In this order, a job that has been answered is never taken for a new one.
    opened = atomic_load(state, OPENED_JOB)
    if atomic_load(shared.header, ANSWERED) != opened:
        return
    posted = atomic_load(shared.header, POSTED)
    if posted != opened and system.compare_and_swap(state, OPENED_JOB, opened, posted):
        state[OPENED_AT_NS] = system.now_ns()
        state[JOB_LAYER] = shared.header[LAYER]
        state[NUM_EXPERTS] = _group_pairs(shared)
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
    state[PHASE] = phase
    state[UNFINISHED_TASKS] = state[NUM_EXPERTS] * tasks_per_expert(shared, phase)
    for thread in range(len(shared.ordered_inputs)):
        first_task, end_task = _run_of(shared, thread, phase)
        atomic_store(state, RUNS + thread * STRIDE, end_task << _TASK_BITS | first_task)
    atomic_add(state, STARTED_PHASES, 1)


@inlined
def _run_of(shared, thread, phase):
    """The last thread's run is never empty, so a phase cannot end before all runs are handed out."""
    num_tasks = shared.state[NUM_EXPERTS] * tasks_per_expert(shared, phase)
    num_threads = len(shared.ordered_inputs)
    return num_tasks * thread // num_threads, num_tasks * (thread + 1) // num_threads


@inlined
def _join_phase(shared, thread, started_phases):
    state = shared.state
    num_finished = _run_tasks(shared, thread)
    if not num_finished:
        return
    phase = state[PHASE]
    is_last = atomic_add(state, UNFINISHED_TASKS, -num_finished) == num_finished
    if phase == DOWN:
        if is_last:
            _answer(shared)
    elif is_last:
        _start_phase(shared, types.int64(DOWN))
    else:
        _prefetch_down(shared, thread, started_phases)


@inlined
def _run_tasks(shared, thread):
    """Runs tasks until none is left, and returns how many.

    A phase cannot end while this thread has a task of it, so the job is read only after taking one.
    """
    state = shared.state
    num_threads = len(shared.ordered_inputs)
    num_finished = 0
    ordered_index = -1
    for owner in range(thread, thread + num_threads):
        run_index = RUNS + owner % num_threads * STRIDE
        while _has_task(atomic_load(state, run_index)):
            run = atomic_add(state, run_index, 1)
            if not _has_task(run):
                break
            index, band = divmod(run & _TASK_MASK, tasks_per_expert(shared, state[PHASE]))
            if index != ordered_index:
                order_inputs(shared, thread, index)
                ordered_index = index
            run_task(shared, thread, index, band)
            num_finished += 1
    return num_finished


@inlined
def _has_task(run):
    return run & _TASK_MASK < run >> _TASK_BITS


@compiled
def _prefetch_down(shared, thread, started_phases):
    """Keeps the RAM busy until the second phase starts. If the job changes, that only wastes prefetches."""
    matrix = shared.matrices[shared.state[JOB_LAYER], DOWN]
    first_task, end_task = _run_of(shared, thread, types.int64(DOWN))
    nbytes = 0
    for task in range(first_task, end_task):
        index, band = divmod(task, tasks_per_expert(shared, types.int64(DOWN)))
        for plane in range(len(matrix.planes)):
            band_bytes = BAND_ROWS * matrix.row_bytes[plane]
            start = (
                matrix.planes[plane] + shared.experts[index] * matrix.plane_strides[plane] + band * band_bytes
            )
            for address in range(start, start + band_bytes, CACHE_LINE_BYTES):
                if (
                    nbytes > _MAX_PREFETCH_BYTES
                    or atomic_load(shared.state, STARTED_PHASES) != started_phases
                ):
                    return
                prefetch_into_l2(address)
                nbytes += CACHE_LINE_BYTES


@inlined
def _answer(shared):
    state = shared.state
    num_experts = state[NUM_EXPERTS]
    layer = state[JOB_LAYER]
    shared.busy_ns[layer] += system.now_ns() - state[OPENED_AT_NS]
    shared.work[layer] += CPU_WORK_PER_EXPERT * num_experts + shared.pair_starts[num_experts]
    atomic_store(shared.header, ANSWERED, state[OPENED_JOB])
