"""The threads that compile grammars and compute masks."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from threading import Lock, get_native_id, stack_size
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# llguidance recurses along a schema's references, so its threads need a large stack.
STACK_BYTES = 32 * 2**20

_THREAD_NICENESS = 5


class GrammarThreads(Executor):
    """Gives each job the first thread that is idle, so only as many start as jobs run at once.

    One ThreadPoolExecutor would not do. From Python 3.12 on, it loses count of its idle threads when
    jobs are short, and so starts ever more.
    """

    # Python's stack size is process-wide, so it is raised only while a thread may start.
    _lock = Lock()

    def __init__(self, max_threads: int) -> None:
        self._executors = [
            ThreadPoolExecutor(1, thread_name_prefix="grammar", initializer=_lower_thread_priority)
            for _ in range(max_threads)
        ]
        self._last_jobs: dict[Executor, Future[Any]] = {}
        self._turns = cycle(self._executors)

    def submit(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._lock:
            executor = self._choose_executor()
            previous_bytes = stack_size(STACK_BYTES)
            try:
                future = executor.submit(job, *args, **kwargs)
            finally:
                stack_size(previous_bytes)
            self._last_jobs[executor] = future
        return future

    def _choose_executor(self) -> Executor:
        for executor in self._executors:
            last_job = self._last_jobs.get(executor)
            if last_job is None or last_job.done():
                return executor
        return next(self._turns)


def _lower_thread_priority() -> None:
    """On Linux, `setpriority` with a thread's id affects only that thread."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, get_native_id(), _THREAD_NICENESS)
