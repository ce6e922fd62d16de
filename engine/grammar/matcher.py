"""Computes the token bitmasks that constrain a request's output to its grammar.

A matcher's state depends only on the grammar and the output tokens, so any engine can
rebuild it. Masks are computed on other threads during the forward pass. A sequence whose
mask is late gets no token from that pass, so a slow grammar delays only its own request.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache
from math import ceil
from time import perf_counter

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.grammar.threads import GrammarThreads

Path = tuple[int, ...]
"""Draft tokens that follow the output, one after another."""

# This many parser items suffice to choose among 512 tools. The limit also bounds how
# long consuming a token holds the GIL.
PARSER_LIMITS = LLParserLimits(max_items_in_row=2560, verbose_errors=False)

_MAX_CACHED_GRAMMARS = 32
_MAX_FAST_JOB_S = 0.001
_FAST_JOBS_PER_THREAD = 16


class GrammarCompiler:
    """Compiles grammars in the background, and caches them."""

    def __init__(self, grammar_tokenizer: LLTokenizer, max_matchers: int) -> None:
        # Threads start on demand. Each matcher can have one to compile its grammar and
        # one to compute its masks, so no job waits behind another.
        self._executor = GrammarThreads(max_threads=2 * max_matchers)
        self._grammar_tokenizer = grammar_tokenizer
        self._compile_cached = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile)

    def new_matcher(self, grammar: str, cache_salt: str | None = None) -> "GrammarMatcher":
        """Returns at once. The matcher's first job waits for the compilation."""
        return GrammarMatcher(
            executor=self._executor,
            compiled=self._compile_cached(grammar, cache_salt),
            eos_ids=self._grammar_tokenizer.eos_tokens,
        )

    def _compile(self, grammar: str, cache_salt: str | None) -> Future[LLMatcher]:
        """The salt is only a cache key. Without it, timing would reveal others' schemas."""
        return self._executor.submit(
            LLMatcher, self._grammar_tokenizer, grammar, log_level=0, limits=PARSER_LIMITS
        )


class GrammarMatcher:
    """Tracks one request's position in its grammar, and walks from there along any paths of draft tokens.

    Only the engine's thread may call `prepare` and `mask`. While a job is running, only
    that job changes the matcher.
    """

    def __init__(self, executor: GrammarThreads, compiled: Future[LLMatcher], eos_ids: list[int]) -> None:
        self.executor = executor
        self.failure: str | None = None
        """llguidance's error message, if the request cannot continue."""
        self.job: Future[None] | None = None
        """Completes when the masks that `prepare` last requested are computed."""
        self.was_last_job_fast = False

        self._compiled = compiled
        self._eos_ids = eos_ids
        self._ll_matcher: LLMatcher | None = None
        self._accepts_drafts = True

        self._output: list[int] = []
        # What llguidance has consumed: some of the output, and perhaps a path after it.
        self._consumed: list[int] = []
        self._num_confirmed_tokens = 0
        self._wanted_paths: list[Path] = []
        # A path's mask says which tokens may follow it.
        self._mask_by_path: dict[Path, bytes] = {}

    def prepare(self, output: list[int], paths: Sequence[Sequence[int]]) -> bool:
        """Requests the mask that follows the output and each path. The empty path is the output alone.

        Returns True if this made a new job, which the caller must run with `compute_masks`.
        """
        if self.failure is not None or (self.job is not None and not self.job.done()):
            return False
        if new_tokens := tuple(output[len(self._output) :]):
            self._output += new_tokens
            self._mask_by_path = {
                path[len(new_tokens) :]: mask
                for path, mask in self._mask_by_path.items()
                if path[: len(new_tokens)] == new_tokens
            }
        wanted = {tuple(path) for path in paths if self._accepts_drafts or not path}
        # In this order, each path shares as much as it can with the one before.
        self._wanted_paths = sorted(wanted - self._mask_by_path.keys())
        if not self._wanted_paths:
            return False
        self.job = Future()
        return True

    def compute_masks(self) -> None:
        """Runs the job that `prepare` made. Any thread may call this."""
        job = self.job
        assert job is not None
        started_s = perf_counter()
        try:
            self._advance()
        except BaseException as error:
            # A Rust panic in llguidance is not an Exception.
            self.failure = repr(error)
        self.was_last_job_fast = perf_counter() - started_s < _MAX_FAST_JOB_S
        job.set_result(None)

    def mask(self, output: list[int], draft_tokens: Sequence[int]) -> bytes | None:
        """Returns the mask for the next token, with one bit for each token id.

        Returns None if the mask is not ready, or if the grammar forbids a draft token.
        """
        if len(output) != len(self._output):
            return None
        return self._mask_by_path.get(tuple(draft_tokens))

    def _advance(self) -> None:
        """Brings llguidance to the output's end, and stores the mask of each wanted path."""
        if self._ll_matcher is None:
            self._ll_matcher = self._compiled.result().deep_copy()
            self._consumed = []
            self._num_confirmed_tokens = 0
        ll_matcher = self._ll_matcher

        start = self._num_confirmed_tokens
        self._roll_back_to(
            ll_matcher, start + _common_prefix_length(self._consumed[start:], self._output[start:])
        )
        for token in self._output[len(self._consumed) :]:
            self._consume(ll_matcher, token)
        self._num_confirmed_tokens = len(self._output)

        for path in self._wanted_paths:
            if not ll_matcher.is_error():
                self._walk(ll_matcher, path)
        if not ll_matcher.is_error():
            return
        if len(self._consumed) == len(self._output) and () not in self._mask_by_path:
            self.failure = ll_matcher.get_error()
        else:
            # A draft token must not fail the request. llguidance cannot recover from an
            # error, so the next job starts again without drafts.
            self._ll_matcher = None
            self._accepts_drafts = False

    def _walk(self, ll_matcher: LLMatcher, path: Path) -> None:
        """Stores a mask and consumes a token of the path in turn, while the grammar allows them."""
        start = len(self._output)
        depth = _common_prefix_length(self._consumed[start:], path)
        self._roll_back_to(ll_matcher, start + depth)
        while not ll_matcher.is_error():
            mask = self._mask_by_path.get(path[:depth]) or ll_matcher.compute_bitmask()
            if ll_matcher.is_error():
                return
            self._mask_by_path[path[:depth]] = mask
            # Nothing follows an EOS, and llguidance miscounts a rollback over one.
            if depth == len(path) or path[depth] in self._eos_ids or not _is_allowed(mask, path[depth]):
                return
            self._consume(ll_matcher, path[depth])
            depth += 1

    def _roll_back_to(self, ll_matcher: LLMatcher, num_tokens: int) -> None:
        if num_tokens == len(self._consumed):
            return
        ll_matcher.rollback(len(self._consumed) - num_tokens)
        del self._consumed[num_tokens:]
        # Without this call, llguidance may later return the mask that it cached before the rollback.
        ll_matcher.compute_bitmask()

    def _consume(self, ll_matcher: LLMatcher, token: int) -> None:
        ll_matcher.consume_token(token)
        self._consumed.append(token)


class MaskWorkers:
    """Runs the jobs of one forward pass.

    Waking a thread takes longer than most masks do, so fast matchers share threads.
    """

    def __init__(self) -> None:
        self.jobs: list[Future[None]] = []
        self._fast_queue: deque[GrammarMatcher] = deque()

    def start(self, matchers: Sequence[GrammarMatcher]) -> None:
        """Starts the jobs of matchers for which `prepare` has returned True."""
        self.jobs = [matcher.job for matcher in matchers if matcher.job]
        slow_matchers = []
        for matcher in matchers:
            if matcher.was_last_job_fast:
                self._fast_queue.append(matcher)
            else:
                slow_matchers.append(matcher)

        num_shared_threads = ceil(len(self._fast_queue) / _FAST_JOBS_PER_THREAD)
        for _ in range(num_shared_threads):
            matchers[0].executor.submit(self._drain_fast_queue)
        for matcher in slow_matchers:
            matcher.executor.submit(matcher.compute_masks)

    def start_queued_jobs(self) -> None:
        """Gives each job that is still queued a thread, in case it is stuck behind a slow one."""
        for matcher in self._fast_queue.copy():
            matcher.executor.submit(self._drain_fast_queue)

    def _drain_fast_queue(self) -> None:
        while True:
            try:
                matcher = self._fast_queue.popleft()
            except IndexError:
                return
            matcher.compute_masks()


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = 0
    for first_token, second_token in zip(first, second, strict=False):
        if first_token != second_token:
            break
        length += 1
    return length


def _is_allowed(mask: bytes, token_id: int) -> bool:
    byte_index, bit_index = divmod(token_id, 8)
    return bool(mask[byte_index] & (1 << bit_index))
