"""Continuous batching over paged KV.

Requests are admitted in order, and preemption takes the youngest. The oldest sequence therefore never
loses its blocks, and since the context is no larger than the pool it always finishes: there is no livelock.
"""

from collections import deque
from dataclasses import replace

from engine.core.events import Stats, Token, Totals, Update
from engine.core.hashing import root_hash
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.request import Request
from engine.core.step import Chunk, Step, StepResult
from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Sequence

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try --dtype bfloat16 or float32"


class Scheduler:
    """Call `schedule`, run the step, then `commit`. Add and abort only between steps."""

    def __init__(
        self, model: str, kv_blocks: int, max_model_len: int, step_tokens: int, max_sequences: int
    ) -> None:
        assert blocks_for(max_model_len) <= kv_blocks and max_sequences <= step_tokens
        self.pool = BlockPool(kv_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._sequences: dict[str, Sequence] = {}
        self._totals = Totals()
        self._model = model
        self._max_model_len = max_model_len
        self._step_tokens = step_tokens
        self._max_sequences = max_sequences

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def stats(self) -> Stats:
        usage = 1 - self.pool.available / self.pool.size
        return Stats(len(self.running), len(self.waiting), usage, replace(self._totals))

    def add(self, request: Request) -> None:
        assert request.id not in self._sequences
        wanted = len(request.prompt) + (request.sampling.max_tokens or self._max_model_len)
        sequence = Sequence(
            request, min(wanted, self._max_model_len), root_hash(self._model, request.cache_salt)
        )
        self._sequences[request.id] = sequence
        self.waiting.append(sequence)

    def remove(self, request_id: str) -> None:
        """Drop a request and free its blocks. One that has already ended is ignored."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is not None:
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            self.pool.release(sequence.blocks)

    def schedule(self) -> Step:
        self._grow_running()
        spare = self._step_tokens - sum(sequence.pending for sequence in self.running)
        while spare > 0 and self.waiting and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            spare -= self.running[-1].pending

        # Every running sequence gets one token, so a long prompt never stalls a decode.
        extra = self._step_tokens - len(self.running)
        chunks = []
        for sequence in self.running:
            count = min(sequence.pending, 1 + extra)
            extra -= count - 1
            start = sequence.computed
            tokens = sequence.tokens(start, start + count)
            chunks.append(Chunk(sequence.request, start, tokens, sequence.blocks, sequence.output))
        chunks.sort(key=lambda chunk: len(chunk.tokens) > 1)
        return Step(chunks)

    def commit(self, step: Step, result: StepResult) -> list[Update]:
        self._totals.passes += 1
        self._totals.streamed_bytes += result.streamed_bytes
        updates = []
        for chunk, tokens in zip(step.chunks, result.tokens, strict=True):
            sequence = self._sequences[chunk.request.id]
            if tokens is None:
                updates.append(Update(chunk.request.id, [], error=NOT_FINITE))
                continue
            for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.hash_of(index))
            sequence.computed = chunk.end
            if tokens:
                updates.append(self._extend(sequence, tokens))
        for update in updates:
            if update.is_last:
                self.remove(update.request_id)
        return updates

    def _extend(self, sequence: Sequence, tokens: list[Token]) -> Update:
        kept, finish = [], None
        for token in tokens:
            kept.append(token)
            if finish := sequence.append(token.id):
                break
        self._totals.generated_tokens += len(kept)
        return Update(sequence.request.id, kept, sequence.cached_tokens or 0, finish)

    def _grow_running(self) -> None:
        """Give each sequence blocks for all its tokens, taking them from the youngest if need be."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.blocks) >= blocks_for(sequence.length):
                index += 1
            elif self.pool.available:
                sequence.blocks.append(self.pool.allocate())
            else:
                self._preempt(self.running.pop())

    def _preempt(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self.waiting.appendleft(sequence)
        self._totals.preemptions += 1

    def _admit(self, sequence: Sequence) -> bool:
        """Reserve the uncached tokens, if that leaves a spare block for each sequence that may need one."""
        if len(self.running) >= self._max_sequences:
            return False
        # The last token is always computed, for its logits.
        hits = self.pool.match(map(sequence.hash_of, range((sequence.length - 1) // BLOCK_TOKENS)))
        needed = blocks_for(sequence.length)
        headroom = sum(each.may_outgrow_blocks for each in (*self.running, sequence))
        if needed - self.pool.count_held(hits) + headroom > self.pool.available:
            return False

        self.pool.share(hits)
        sequence.blocks = hits + [self.pool.allocate() for _ in range(needed - len(hits))]
        sequence.computed = len(hits) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._totals.prompt_tokens += sequence.length
            self._totals.cached_tokens += sequence.computed
        return True
