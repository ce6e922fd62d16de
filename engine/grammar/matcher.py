"""Holds a reply to a grammar, by saying which tokens may come next.

A guide's state follows from the grammar and the tokens so far, so it is rebuilt anywhere from a request's
output. Its masks are made on other threads while the device works. A row whose mask is late gets no token
from that pass, so a costly grammar delays only its own reply.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from threading import Lock, get_native_id, stack_size
from time import perf_counter
from typing import ParamSpec, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

P = ParamSpec("P")
T = TypeVar("T")

# Enough items to choose among 512 tools. They also bound the time for which taking a token holds the GIL.
LIMITS = LLParserLimits(max_items_in_row=2560, verbose_errors=False)
STACK_BYTES = 32 * 2**20
"""Compiling a schema recurses along its references."""
_CACHED_GRAMMARS = 32
_NICENESS = 5
_QUICK_S = 0.001
_GUIDES_PER_THREAD = 16


class _DeepStackExecutor(ThreadPoolExecutor):
    """Python's stack size is the whole process's, so it is raised only while a thread may be starting."""

    _lock = Lock()

    def submit(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._lock:
            previous_bytes = stack_size(STACK_BYTES)
            try:
                return super().submit(job, *args, **kwargs)
            finally:
                stack_size(previous_bytes)


class GrammarCompiler:
    def __init__(self, grammar_tokenizer: LLTokenizer, max_guides: int) -> None:
        # Threads start only when needed. With one for each guide and grammar, no job waits behind another.
        self._threads = _DeepStackExecutor(2 * max_guides, "guide", _give_way)
        self._grammar_tokenizer = grammar_tokenizer
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def begin(self, grammar: str, cache_salt: str | None = None) -> "GrammarMatcher":
        return GrammarMatcher(
            self._threads, self._compiled(grammar, cache_salt), self._grammar_tokenizer.eos_tokens
        )

    def _compile(self, grammar: str, cache_salt: str | None) -> Future[LLMatcher]:
        """The salt is only part of the cache's key, since a quick start would show who else sent a schema."""
        return self._threads.submit(LLMatcher, self._grammar_tokenizer, grammar, log_level=0, limits=LIMITS)


class GrammarMatcher:
    """Call it from one thread. While a job runs, only the job changes it."""

    def __init__(self, threads: ThreadPoolExecutor, compiled: Future[LLMatcher], eos_ids: list[int]) -> None:
        self.failure: str | None = None
        """Why the reply cannot go on."""
        self.job: Future[None] | None = None
        self.is_quick = False
        """Whether its last job was."""
        self.threads, self._compiled, self._eos_ids = threads, compiled, eos_ids
        self._matcher: LLMatcher | None = None
        self._path: list[int] = []
        """The reply, and then guesses."""
        self._committed = self._consumed = self._kept = 0
        """How much of the path is the reply, was taken by the matcher, and is as at the last job."""
        self._masks: dict[int, bytes] = {}
        """By the length of path before them."""
        self._takes_guesses = True

    def prepare(self, output: list[int], guessed: Sequence[int]) -> bool:
        """Ask for the masks that follow the output and each guess. If True, `work` must make them."""
        if self.job is not None and not self.job.done():
            return False
        guessed = guessed if self._takes_guesses else ()
        if self.failure is not None or self.mask(output, guessed) is not None:
            return False
        news, kept = [*output[self._committed :], *guessed], self._committed
        for old, new in zip(self._path[kept:], news, strict=False):
            if old != new:
                break
            kept += 1
        self._path[self._committed :], self._committed = news, len(output)
        self._masks = {at: mask for at, mask in self._masks.items() if len(output) <= at <= kept}
        self._kept, self.job = kept, Future()
        return True

    def work(self) -> None:
        job, began_s = self.job, perf_counter()
        assert job is not None
        try:
            self._follow()
        except BaseException as error:  # a panic in llguidance is not an Exception
            self.failure = repr(error)
        self.is_quick = perf_counter() - began_s < _QUICK_S
        job.set_result(None)

    def mask(self, output: list[int], guessed: Sequence[int]) -> bytes | None:
        """A bit for each token id. None if it is not ready, or if the grammar forbids a guess."""
        length = len(output) + len(guessed)
        on_path = self._path[self._committed : length] == [*output[self._committed :], *guessed]
        return self._masks.get(length) if on_path else None

    def _follow(self) -> None:
        """Bring the matcher to the end of the path."""
        if self._matcher is None:
            self._matcher, self._consumed = self._compiled.result().deep_copy(), 0
        matcher, path = self._matcher, self._path
        if self._consumed > self._kept:
            matcher.rollback(self._consumed - self._kept)
            self._consumed = self._kept
            matcher.compute_bitmask()  # or llguidance may serve its last mask again, on another path
        while self._consumed < self._committed:
            matcher.consume_token(path[self._consumed])
            self._consumed += 1
        while not matcher.is_error():
            at = self._consumed
            mask = self._masks.get(at) or matcher.compute_bitmask()
            if matcher.is_error():
                break
            self._masks[at] = mask
            # Nothing follows an EOS, and llguidance miscounts a rollback over one.
            if at == len(path) or path[at] in self._eos_ids or not _allows(mask, path[at]):
                return
            matcher.consume_token(path[at])
            self._consumed += 1
        if self._consumed == self._committed:
            self.failure = matcher.get_error()
        else:  # a matcher never leaves an error, and a guess must not decide a reply's fate
            self._matcher, self._takes_guesses = None, False


class MaskWorkers:
    """Does the work of prepared guides. Waking a thread costs more than most masks, so quick ones share."""

    def __init__(self) -> None:
        self.jobs: list[Future[None]] = []
        self._line: deque[GrammarMatcher] = deque()

    def begin(self, guides: Sequence[GrammarMatcher]) -> None:
        self.jobs = [guide.job for guide in guides if guide.job]
        self._line += (guide for guide in guides if guide.is_quick)
        slow = [guide for guide in guides if not guide.is_quick]
        for _ in range(0, len(self._line), _GUIDES_PER_THREAD):
            guides[0].threads.submit(self._work_through_line)
        for guide in slow:
            guide.threads.submit(guide.work)

    def spread(self) -> None:
        """Give a thread to each that still waits, since one ahead of it may have turned out slow."""
        for guide in self._line.copy():
            guide.threads.submit(self._work_through_line)

    def _work_through_line(self) -> None:
        with suppress(IndexError):
            while True:
                self._line.popleft().work()


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _give_way() -> None:
    """On Linux each thread has a priority of its own."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, get_native_id(), _NICENESS)
