"""Continuous batching over paged KV.

Preempted requests are readmitted first, and preemption takes the youngest. The oldest sequence therefore
never loses its blocks, and since the context is no larger than the pool it always finishes: no livelock.
"""

from collections import deque
from dataclasses import replace

from engine.core.errors import GenerationError, unfit_grammar
from engine.core.events import FinishReason, Stats, Token, Totals, Update
from engine.core.hashing import root_hash
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.request import Request
from engine.core.step import Chunk, Step, StepResult
from engine.guide import Guide
from engine.scheduling.admission import GROWTH_TOKENS, Refusal, backlog_limit, backlog_tokens
from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Sequence
from engine.scheduling.shares import share_pass

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try --dtype bfloat16 or float32"


class Scheduler:
    """Call `schedule`, run the step, then `commit`. Add and abort only between steps."""

    def __init__(
        self,
        model: str,
        kv_blocks: int,
        max_model_len: int,
        step_tokens: int,
        max_sequences: int,
        lookahead_tokens: int = 0,
    ) -> None:
        assert blocks_for(max_model_len) <= kv_blocks and max_sequences <= step_tokens
        assert lookahead_tokens <= GROWTH_TOKENS, "admission would not cover the blocks lent to drafts"
        self.pool = BlockPool(kv_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._sequences: dict[str, Sequence] = {}
        self._totals = Totals()
        self._model = model
        self._max_model_len = max_model_len
        self._step_tokens = step_tokens
        self._max_sequences = max_sequences
        self._lookahead_tokens = lookahead_tokens

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def stats(self) -> Stats:
        usage = 1 - self.pool.available / self.pool.size
        counts = len(self.running), len(self.waiting)
        return Stats(*counts, usage, self._spare_blocks(), self._prefills(), replace(self._totals))

    def add(self, request: Request, guide: Guide | None = None) -> None:
        sequence = self._sequences[request.id] = self._new_sequence(request, guide)
        self.waiting.append(sequence)

    def offer(self, request: Request, guide: Guide | None = None) -> Refusal | None:
        """Admit a request now, or say why not. Sequences that were preempted come first."""
        sequence = self._new_sequence(request, guide)
        refusal = "kv" if self.waiting else self._admit(sequence)
        if refusal is None:
            self._sequences[request.id] = sequence
        return refusal

    def remove(self, request_id: str) -> None:
        """Drop a request and free its blocks. One that has already ended is ignored."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is not None:
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            self.pool.release(sequence.blocks)

    def schedule(self, most_tokens: int | None = None) -> list[Chunk]:
        """The chunks of the next step."""
        self._grow_running()
        while self.waiting and self._admit(self.waiting[0]) is None:
            self.waiting.popleft()

        counts = {sequence: 1 for sequence in self.running if sequence.is_decoding}
        if prompts := [sequence for sequence in self.running if sequence not in counts]:
            for sequence in prompts:
                self._take_cached(sequence, self.pool.match(sequence.uncomputed_hashes()))
            budget = min(most_tokens or self._step_tokens, self._step_tokens)
            counts |= share_pass(prompts, max(budget - len(counts), 1))
        chunks = [self._chunk(sequence, count) for sequence, count in counts.items()]
        return sorted(chunks, key=lambda chunk: len(chunk.tokens) > 1)

    def commit(self, step: Step, result: StepResult) -> list[Update]:
        totals, updates = self._totals, []
        totals.passes += 1
        totals.streamed_bytes += result.times.streamed_bytes
        if drafting := result.drafting:
            totals.draft_steps += drafting.steps + drafting.steps_ahead
            totals.drafts += len(drafting.verified)
            totals.draft_tokens += drafting.verified_tokens
        for chunk, tokens in zip(step.chunks, result.tokens, strict=True):
            sequence = self._sequences[chunk.request.id]
            scores = result.scores.get(chunk.request.id, {})
            if tokens is None or scores is None:
                updates.append(Update(chunk.request.id, [], error=GenerationError(NOT_FINITE)))
                continue
            if not tokens and sequence.guide and sequence.guide.failure:
                updates.append(Update(chunk.request.id, [], error=unfit_grammar(sequence.guide.failure)))
                continue
            # If its mask was late, the last token runs again.
            sequence.computed = chunk.end - (not tokens and chunk.samples)
            if tokens or scores:
                kept, finish = self._extend(sequence, tokens) if tokens else ([], None)
                updates.append(
                    Update(chunk.request.id, kept, sequence.cached_tokens, finish, None, scores or None)
                )
            for index in range(chunk.start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.hash_of(index))
        for update in updates:
            if update.is_last:
                self.remove(update.request_id)
        return updates

    def _new_sequence(self, request: Request, guide: Guide | None) -> Sequence:
        assert request.id not in self._sequences
        max_tokens = request.sampling.max_tokens
        wanted = len(request.prompt) + (self._max_model_len if max_tokens is None else max_tokens)
        root = root_hash(self._model, request.cache_salt)
        return Sequence(request, min(wanted, self._max_model_len), root, list(request.output), guide)

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        start, room = sequence.computed, self._lend(sequence)
        tokens = sequence.tokens(start, start + count)
        return Chunk(sequence.request, start, tokens, sequence.blocks, sequence.output, sequence.guide, room)

    def _extend(self, sequence: Sequence, tokens: list[Token]) -> tuple[list[Token], FinishReason | None]:
        if sequence.request.sampling.max_tokens == 0:
            return [], "length"
        kept, finish = [], None
        for token in tokens:
            kept.append(token)
            if finish := sequence.append(token.id):
                break
        sequence.computed += len(kept) - 1
        self._totals.generated_tokens += len(kept)
        self._totals.accepted_tokens += len(kept) - 1
        return kept, finish

    def _grow_running(self) -> None:
        """Give each sequence blocks for all its tokens, taking them from the youngest if need be."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.blocks) >= blocks_for(sequence.length):
                index += 1
            elif self.pool.available:
                sequence.blocks.append(self.pool.allocate())
            elif not self._recall_lent():
                self._preempt(self.running.pop())

    def _lend(self, sequence: Sequence) -> int:
        """Add free blocks for a decode's drafts, and return the room that it then has."""
        if not (self._lookahead_tokens and sequence.is_decoding):
            return 0
        length, blocks = sequence.length, sequence.blocks
        reach = min(length + self._lookahead_tokens, sequence.max_length - 1)
        while len(blocks) * BLOCK_TOKENS < reach and self.pool.available:
            blocks.append(self.pool.allocate())
        return min(reach, len(blocks) * BLOCK_TOKENS) - length

    def _recall_lent(self) -> bool:
        """Take back a block that holds only drafts, so that drafts never cause a preemption."""
        for sequence in reversed(self.running):
            if len(sequence.blocks) > blocks_for(sequence.length):
                self.pool.release([sequence.blocks.pop()])
                return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.is_new = [], 0, False
        self.waiting.appendleft(sequence)
        self._totals.preemptions += 1

    def _prefills(self) -> tuple[int, ...]:
        return tuple(sequence.pending for sequence in self.running if not sequence.is_decoding)

    def _spare_blocks(self) -> int:
        return self.pool.available - sum(each.wanted_blocks - len(each.blocks) for each in self.running)

    def _admit(self, sequence: Sequence) -> Refusal | None:
        """Start a sequence with blocks for all its tokens, if the batch, the pool and the backlog allow."""
        if len(self.running) >= self._max_sequences:
            return "sequences"
        hits = self.pool.match(sequence.uncomputed_hashes())
        if sequence.wanted_blocks - self.pool.count_held(hits) > self._spare_blocks():
            return "kv"
        uncached = sequence.length - len(hits) * BLOCK_TOKENS
        if backlog_tokens(self._prefills(), uncached, self._step_tokens) >= backlog_limit(self._step_tokens):
            return "backlog"

        self._take_cached(sequence, hits)
        sequence.blocks += [self.pool.allocate() for _ in range(blocks_for(sequence.length) - len(hits))]
        self._totals.prompt_tokens += sequence.length if sequence.is_new else 0
        self.running.append(sequence)
        return None

    def _take_cached(self, sequence: Sequence, hits: list[int]) -> None:
        """Skip ahead over cached blocks, which take the place of any that the sequence had set aside."""
        if not hits:
            return
        first = sequence.computed // BLOCK_TOKENS
        replaced = slice(first, first + len(hits))
        self.pool.share(hits)
        self.pool.release(sequence.blocks[replaced])
        sequence.blocks[replaced] = hits
        gained = replaced.stop * BLOCK_TOKENS - sequence.computed
        sequence.computed += gained
        if sequence.is_new:
            sequence.cached_tokens += gained
            self._totals.cached_tokens += gained
