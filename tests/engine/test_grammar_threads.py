"""The grammars' threads start only as jobs need them, and no job waits while a thread is free."""

from concurrent.futures import wait
from threading import Event, get_ident

from engine.grammar.threads import GrammarThreads


def test_bursts_of_short_jobs_start_no_more_threads_than_a_burst_has_jobs():
    threads = GrammarThreads(max_threads=128)
    thread_ids = set()
    for _ in range(2000):
        burst = [threads.submit(get_ident) for _ in range(4)]
        thread_ids |= {job.result() for job in burst}
    assert len(thread_ids) <= 4


def test_a_job_waits_for_a_slow_one_only_when_all_threads_are_busy():
    threads = GrammarThreads(max_threads=2)
    release = Event()
    try:
        first = threads.submit(release.wait)
        assert threads.submit(sum, [1, 2]).result(timeout=30) == 3

        second = threads.submit(release.wait)
        queued = threads.submit(sum, [3, 4])
        assert not wait([first, second, queued], timeout=0.05).done
    finally:
        release.set()
    assert queued.result(timeout=30) == 7
