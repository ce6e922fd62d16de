"""Continuous batching with chunked prefill.

When blocks run out, the youngest sequence is preempted, and preempted sequences are readmitted
before new ones. So the oldest sequence never loses its blocks. The pool can grow to hold the whole
context, so that sequence always finishes.
"""

from collections import deque
from dataclasses import replace

from engine.core.capacity import GROWTH_TOKENS, Capacity
from engine.core.errors import GenerationError, unsupported_grammar
from engine.core.events import FinishReason, PromptLogprobs, RequestOutput, SchedulerStats, Token, Totals
from engine.core.hashing import root_hash
from engine.core.plan import blocks_for
from engine.core.request import Request
from engine.core.step import PLACEHOLDER_TOKEN, Chunk, Step, StepResult
from engine.grammar.matcher import GrammarMatcher
from engine.scheduling.admission import Refusal, backlog_limit, backlog_tokens
from engine.scheduling.kv_cache_manager import KVCacheManager
from engine.scheduling.prefill_budget import divide_prefill_budget
from engine.scheduling.sequence import Sequence
from engine.scheduling.transfer_budget import max_blocks_to_restore

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try --dtype bfloat16 or float32"


class Scheduler:
    """Call `schedule`, run the step, and then `commit` it.

    While one step is in flight, `schedule_ahead` may give the next. Commit steps in their order.
    """

    def __init__(self, model: str, capacity: Capacity) -> None:
        num_kv_blocks = capacity.levels[-1].num_blocks - capacity.num_state_blocks
        assert blocks_for(capacity.max_model_len) <= capacity.windows.longest_sequence(num_kv_blocks)
        assert capacity.max_sequences <= capacity.max_step_tokens
        # Admission reserves room for growth, and a chain of draft tokens must fit in that room.
        assert all(level.lookahead_tokens <= GROWTH_TOKENS for level in capacity.levels)

        self._model = model
        self._capacity = capacity
        self._totals = Totals()
        self.kv_cache = KVCacheManager(capacity, self._totals)
        self.waiting: deque[Sequence] = deque()
        # The oldest sequence comes first.
        self.running: list[Sequence] = []
        self._sequence_by_id: dict[str, Sequence] = {}
        # For each step in flight, the sequence of each of its chunks.
        self._in_flight: deque[list[Sequence]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._sequence_by_id or self._in_flight or self.kv_cache.pool.moves)

    @property
    def has_only_decodes(self) -> bool:
        return not self.waiting and all(sequence.is_decoding for sequence in self.running)

    def stats(self) -> SchedulerStats:
        kv_cache = self.kv_cache
        max_pool_blocks = kv_cache.max_pool_blocks()
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting),
            level=kv_cache.level_policy.level_index,
            held_blocks=kv_cache.pool.num_held_blocks,
            spare_blocks=max_pool_blocks - kv_cache.num_needed_blocks(),
            long_request_blocks=kv_cache.level_policy.num_top_blocks - max_pool_blocks,
            host_cached_blocks=kv_cache.pool.host.num_cached_blocks,
            prefills=self._remaining_prefills(),
            totals=replace(self._totals),
        )

    def add(self, request: Request, grammar_matcher: GrammarMatcher | None = None) -> None:
        """Queues a request until there is room for it."""
        sequence = self._new_sequence(request, grammar_matcher)
        self._sequence_by_id[request.id] = sequence
        self.waiting.append(sequence)

    def try_add(self, request: Request, grammar_matcher: GrammarMatcher | None = None) -> Refusal | None:
        """Admits a request now, or returns why it cannot. Waiting sequences have priority."""
        # In a replica, a sequence waits here only if it was preempted for lack of KV.
        if self.waiting:
            return "kv"
        sequence = self._new_sequence(request, grammar_matcher)
        refusal = self._admit(sequence)
        if refusal is None:
            self._sequence_by_id[request.id] = sequence
        return refusal

    def remove(self, request_id: str) -> None:
        """Drops a request. One that has already ended is ignored."""
        sequence = self._sequence_by_id.pop(request_id, None)
        if sequence is None:
            return
        is_running = bool(sequence.block_table)
        if is_running:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.is_removed = True
        if not sequence.num_chunks_in_flight:
            self.kv_cache.free(sequence)

    def schedule(self, token_budget: int | None = None, max_step_s: float | None = None) -> Step:
        """Returns the next step: a token for each decode, and then prompt tokens up to `token_budget`.

        Restores from host RAM and drafting must not make the step take longer than `max_step_s`.
        """
        assert not self._in_flight
        self.kv_cache.resize_for_load(may_shrink=not self.waiting)
        self._extend_or_preempt()
        while self.waiting and self._admit(self.waiting[0]) is None:
            self.waiting.popleft()

        num_scheduled = {sequence: 1 for sequence in self.running if sequence.is_decoding}
        num_decodes = len(num_scheduled)
        prompts = [sequence for sequence in self.running if sequence not in num_scheduled]
        if prompts:
            level = self.kv_cache.level_policy.level
            max_restored = max_blocks_to_restore(self._capacity, level, num_decodes, max_step_s)
            prompts, num_restored = self._skip_cached_blocks(prompts, max_restored)

            max_step_tokens = self._capacity.max_step_tokens
            budget = min(token_budget or max_step_tokens, max_step_tokens) - num_decodes
            if max_step_s is not None and num_decodes:
                # Restores and prompts share the time that the decodes leave.
                budget = budget * (max_restored - num_restored) // max_restored
                max_step_s -= num_restored * self._capacity.block_transfer_s
            if prompts:
                num_scheduled |= divide_prefill_budget(prompts, max(budget, 1), self.kv_cache.next_cache_key)

        # A sequence that has just been restored from host RAM may have only its last token left.
        num_decodes = sum(sequence.is_decoding for sequence in num_scheduled)
        chunks = {}
        for sequence, num_tokens in num_scheduled.items():
            start = sequence.num_computed_tokens
            tokens = sequence.tokens(start, start + num_tokens)
            chunks[sequence] = self._new_chunk(sequence, start, tokens, num_decodes)
        step = self._new_step(chunks, max_step_s=max_step_s)
        step.num_prompts = len(self.running) - num_decodes
        return step

    def schedule_ahead(self) -> Step | None:
        """Returns the step after the one in flight, if it is sure to decode the same sequences.

        A sequence may still stop at the token that the step in flight samples. Then its chunk in
        this step is wasted, and `commit` ignores it.
        """
        if len(self._in_flight) != 1:
            return None
        sequences = self._in_flight[0]
        if sequences != self.running or self.waiting:
            return None
        if self.kv_cache.pool.moves or self.kv_cache.may_resize_soon():
            return None
        num_missing_blocks = 0
        for sequence in sequences:
            next_length = sequence.length + 1
            # A grammar's next mask depends on the token that is being sampled.
            if not sequence.is_decoding or sequence.grammar_matcher or next_length >= sequence.max_length:
                return None
            num_missing_blocks += self.kv_cache.num_missing_blocks(sequence, next_length)
        if num_missing_blocks > self.kv_cache.pool.num_free_blocks:
            return None

        chunks = {}
        for sequence in sequences:
            self.kv_cache.extend(sequence, sequence.length + 1)
            chunks[sequence] = self._new_chunk(sequence, sequence.length, [PLACEHOLDER_TOKEN], len(sequences))
        return self._new_step(chunks, is_ahead=True)

    def commit(self, step: Step, result: StepResult) -> list[RequestOutput]:
        """Applies the result of the oldest step in flight. Returns what is new for each request."""
        sequences = self._in_flight.popleft()
        self._count_step(result)
        outputs = []
        for sequence, chunk, tokens in zip(sequences, step.chunks, result.tokens, strict=True):
            sequence.num_chunks_in_flight -= 1
            if sequence.is_removed:
                self._commit_removed(sequence, chunk, tokens)
                continue
            prompt_logprobs = result.prompt_logprobs.get(chunk.request.id, {})
            if output := self._commit_chunk(sequence, chunk, tokens, prompt_logprobs):
                outputs.append(output)
        for output in outputs:
            if output.is_last:
                self.remove(output.request_id)
        # Checkpoints of recurrent states come last, so that they can use finished sequences' blocks.
        for sequence, chunk in zip(sequences, step.chunks, strict=True):
            if not sequence.is_removed:
                self.kv_cache.checkpoint(sequence, chunk)
        return outputs

    def discard_in_flight(self) -> None:
        """Forgets the steps in flight, after an interrupt. Their tokens are scheduled again."""
        interrupted = {sequence for sequences in self._in_flight for sequence in sequences}
        self._in_flight.clear()
        for sequence in interrupted:
            sequence.num_chunks_in_flight = 0
            self.kv_cache.discard_doubtful_blocks(sequence)
            if sequence.is_removed:
                self.kv_cache.free(sequence)
        if not self.kv_cache.survives_interrupted_pass:
            for sequence in self.running[::-1]:
                if sequence in interrupted:
                    self._preempt(sequence)

    def _new_sequence(self, request: Request, grammar_matcher: GrammarMatcher | None) -> Sequence:
        assert request.id not in self._sequence_by_id
        max_length = self._capacity.max_model_len
        if request.sampling.max_tokens is not None:
            max_length = min(max_length, len(request.prompt) + request.sampling.max_tokens)
        return Sequence(
            request=request,
            max_length=max_length,
            root_hash=root_hash(self._model, request.cache_salt),
            output=list(request.output),
            grammar_matcher=grammar_matcher,
            is_new=not request.output,
        )

    def _admit(self, sequence: Sequence) -> Refusal | None:
        """Starts a sequence, if the batch, the KV pool and the prefill backlog all have room."""
        if len(self.running) >= self._capacity.max_sequences:
            return "sequences"
        hit = self.kv_cache.find_hit(sequence)
        if not self.kv_cache.can_allocate(sequence, hit):
            return "kv"
        max_step_tokens = self._capacity.max_step_tokens
        backlog = backlog_tokens(self._remaining_prefills(), sequence.num_uncached_tokens, max_step_tokens)
        if backlog >= backlog_limit(max_step_tokens):
            return "backlog"

        self.kv_cache.allocate(sequence, hit)
        if sequence.is_new:
            self._totals.prompt_tokens += sequence.length
        self.running.append(sequence)
        return None

    def _remaining_prefills(self) -> tuple[int, ...]:
        return tuple(sequence.num_uncached_tokens for sequence in self.running if not sequence.is_decoding)

    def _extend_or_preempt(self) -> None:
        """Gives each sequence blocks for all its tokens, and preempts the youngest if none are free."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.kv_cache.extend(sequence, sequence.length):
                index += 1
            else:
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.kv_cache.preempt(sequence)
        sequence.num_computed_tokens = 0
        sequence.is_new = False
        self.waiting.appendleft(sequence)
        self._totals.preemptions += 1

    def _skip_cached_blocks(self, prompts: list[Sequence], max_restored: int) -> tuple[list[Sequence], int]:
        """Returns the prompts that are ready to compute, and how many blocks were restored."""
        ready = []
        num_restored = 0
        for sequence in prompts:
            num_blocks = self.kv_cache.skip_cached_blocks(sequence, max_restored - num_restored)
            if num_blocks is None:
                num_restored = max_restored
            else:
                num_restored += num_blocks
                ready.append(sequence)
        return ready, num_restored

    def _new_chunk(self, sequence: Sequence, start: int, tokens: list[int], num_decodes: int) -> Chunk:
        chunk = Chunk(
            request=sequence.request,
            start=start,
            tokens=tokens,
            block_table=sequence.block_table,
            output=sequence.output,
            grammar_matcher=sequence.grammar_matcher,
            penalty_table=sequence.penalty_table,
        )
        self.kv_cache.prepare_chunk(sequence, chunk, num_decodes)
        return chunk

    def _new_step(
        self, chunks: dict[Sequence, Chunk], max_step_s: float | None = None, is_ahead: bool = False
    ) -> Step:
        sequences = sorted(chunks, key=lambda sequence: len(chunks[sequence].tokens) > 1)
        step = Step([chunks[sequence] for sequence in sequences], max_step_s=max_step_s, is_ahead=is_ahead)
        step.moves = self.kv_cache.take_moves(step.num_tokens)
        # A step without chunks has no result, so it is never committed.
        if sequences:
            self._in_flight.append(sequences)
        for sequence in sequences:
            sequence.num_chunks_in_flight += 1
        return step

    def _commit_chunk(
        self,
        sequence: Sequence,
        chunk: Chunk,
        tokens: list[Token] | None,
        prompt_logprobs: PromptLogprobs | None,
    ) -> RequestOutput | None:
        request_id = sequence.request.id
        if tokens is None or prompt_logprobs is None:
            self.kv_cache.discard_doubtful_blocks(sequence)
            return RequestOutput(request_id, tokens=[], error=GenerationError(NOT_FINITE))
        matcher = sequence.grammar_matcher
        if not tokens and matcher and matcher.failure:
            self.kv_cache.discard_doubtful_blocks(sequence)
            return RequestOutput(request_id, tokens=[], error=unsupported_grammar(matcher.failure))

        sequence.num_computed_tokens = chunk.end
        if chunk.needs_sampling and not tokens:
            # The grammar mask was not ready in time, so the last token runs again.
            sequence.num_computed_tokens -= 1
        kept_tokens, finish_reason = self._append_tokens(sequence, tokens)
        self.kv_cache.commit_chunk(sequence, chunk)
        if not tokens and not prompt_logprobs:
            return None
        return RequestOutput(
            request_id,
            tokens=kept_tokens,
            cached_tokens=sequence.num_cached_tokens,
            finish_reason=finish_reason,
            prompt_logprobs=prompt_logprobs or None,
        )

    def _commit_removed(self, sequence: Sequence, chunk: Chunk, tokens: list[Token] | None) -> None:
        """Frees a sequence that ended while this chunk was in flight, once it has no other."""
        # A recurrent state has followed a tree's accepted tokens, which the sequence will not get.
        if tokens is None or (chunk.may_branch and len(tokens) > 1):
            self.kv_cache.discard_doubtful_blocks(sequence)
        if not sequence.num_chunks_in_flight:
            self.kv_cache.free(sequence)

    def _append_tokens(
        self, sequence: Sequence, tokens: list[Token]
    ) -> tuple[list[Token], FinishReason | None]:
        """Appends tokens until one ends the sequence. Returns those it appended, and why it ended."""
        if not tokens:
            return [], None
        if sequence.request.sampling.max_tokens == 0:
            return [], "length"
        kept_tokens = []
        finish_reason = None
        for token in tokens:
            kept_tokens.append(token)
            finish_reason = sequence.append(token.id)
            if finish_reason:
                break
        # All tokens but the last are accepted draft tokens, whose KV the pass has already stored.
        num_accepted = len(kept_tokens) - 1
        sequence.num_computed_tokens += num_accepted
        self._totals.accepted_tokens += num_accepted
        self._totals.generated_tokens += len(kept_tokens)
        return kept_tokens, finish_reason

    def _count_step(self, result: StepResult) -> None:
        totals = self._totals
        totals.passes += 1
        totals.streamed_bytes += result.times.streamed_bytes
        totals.disk_bytes += result.times.disk_bytes
        totals.expert_hits += result.times.experts.hits
        totals.expert_misses += result.times.experts.misses
        totals.cpu_experts += result.times.experts.cpu_experts
        duration_s = result.times.duration_s
        if draft_stats := result.draft_stats:
            totals.draft_passes += draft_stats.num_passes + draft_stats.num_overlapped_passes
            totals.drafts += len(draft_stats.verified)
            totals.verified_draft_tokens += draft_stats.verified_tokens
            duration_s += draft_stats.duration_s
        level_policy = self.kv_cache.level_policy
        if level_policy.level_index > 0:
            level_policy.record_step(duration_s, self.kv_cache.num_needed_blocks())
