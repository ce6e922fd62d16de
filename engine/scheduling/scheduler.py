"""Continuous batching over paged KV.

Preempted requests are readmitted first, and preemption takes the youngest. The oldest sequence therefore
never loses its blocks, and since the pool can grow to the context it always finishes: no livelock.
"""

from collections import deque
from dataclasses import replace

from engine.core.capacity import GROWTH_TOKENS, Capacity
from engine.core.errors import GenerationError, unsupported_grammar
from engine.core.events import FinishReason, RequestOutput, SchedulerStats, Token, Totals
from engine.core.hashing import root_hash
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.request import Request
from engine.core.step import Chunk, Resize, Step, StepResult
from engine.grammar.matcher import GrammarMatcher
from engine.scheduling.admission import Refusal, backlog_limit, backlog_tokens
from engine.scheduling.level_policy import REST_S, LevelPolicy
from engine.scheduling.prefill_budget import share_pass
from engine.scheduling.sequence import Sequence
from engine.scheduling.states import States
from engine.scheduling.tiers import TieredPool
from engine.scheduling.transfer_budget import restore_allowance, save_allowance, swapping_pays

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try --dtype bfloat16 or float32"


class Scheduler:
    """Call `schedule`, run the step, then `commit`. Add and abort only between steps."""

    def __init__(self, model: str, capacity: Capacity) -> None:
        levels = capacity.levels
        assert blocks_for(capacity.max_model_len) + capacity.state_blocks <= levels[-1].blocks
        assert capacity.max_sequences <= capacity.step_tokens
        assert all(each.lookahead_tokens <= GROWTH_TOKENS for each in levels), "admission must cover drafts"
        self.pool = TieredPool(levels[0].blocks, capacity.host_blocks)
        self.ladder = LevelPolicy(capacity)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._sequences: dict[str, Sequence] = {}
        self._totals = Totals()
        self._states = States(self.pool, capacity.state_blocks) if capacity.state_blocks else None
        self._model = model
        self._capacity = capacity

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self.pool.moves)

    def stats(self) -> SchedulerStats:
        pool, (demand, ceiling) = self.pool, self._demand()
        return SchedulerStats(
            *(len(self.running), len(self.waiting), self.ladder.index, pool.size - pool.available),
            *(ceiling - demand, self.ladder.top_blocks - ceiling, pool.host.cached),
            *(self._prefills(), replace(self._totals)),
        )

    def add(self, request: Request, guide: GrammarMatcher | None = None) -> None:
        sequence = self._sequences[request.id] = self._new_sequence(request, guide)
        self.waiting.append(sequence)

    def offer(self, request: Request, guide: GrammarMatcher | None = None) -> Refusal | None:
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
            if self._states and sequence.blocks:
                self._states.donate(sequence)
            self.pool.release(sequence.blocks + sequence.state)
            self._hold_in_host(sequence, [])

    def rest(self, idle_s: float) -> None:
        """With nothing to do, shrink the pool, unless the cache would lose by it."""
        ladder = self.ladder
        if ladder.index and idle_s >= REST_S and not ladder.dropped_blocks(0, self.pool.cached):
            self.resize(ladder.toward(0))

    def resize(self, index: int) -> None:
        """Go to a level that holds what is running. The next step makes the moves."""
        if index == self.ladder.index:
            return
        self.ladder.go(index)
        if (size := self.ladder.level.blocks) > self.pool.size:
            self.pool.grow(size)
        else:
            moved = self.pool.shrink(size)
            for sequence in self.running:
                sequence.blocks = [moved.get(block, block) for block in sequence.blocks]
                sequence.state = [moved.get(block, block) for block in sequence.state]
        self.pool.moves.append(Resize(index))

    def schedule(self, max_tokens: int | None = None, target_s: float | None = None) -> Step:
        """`target_s` is how long the step should take at most, which `max_tokens` keeps a pass to."""
        for spoilt in [each for each in reversed(self.running) if each.boundary is None]:  # by Ctrl-C
            self.running.remove(spoilt)
            self._preempt(spoilt)
        self._fit_pool()
        self._grow_running()
        while self.waiting and self._admit(self.waiting[0]) is None:
            self.waiting.popleft()

        capacity, level, step_tokens = self._capacity, self.ladder.level, self._capacity.step_tokens
        counts = {sequence: 1 for sequence in self.running if sequence.is_decoding}
        if prompts := [sequence for sequence in self.running if sequence not in counts]:
            allowance = left = restore_allowance(capacity, level, len(counts), target_s)
            for sequence in prompts.copy():
                if (left := self._catch_up(sequence, max(left, 0))) < 0:
                    prompts.remove(sequence)
            budget = min(max_tokens or step_tokens, step_tokens) - len(counts)
            if target_s is not None and counts:  # restores and prompts share the time that the decodes leave
                budget = budget * max(left, 0) // allowance
                target_s -= (allowance - max(left, 0)) * capacity.block_s
            counts |= share_pass(prompts, max(budget, 1)) if prompts else {}
        chunks = [self._chunk(sequence, count) for sequence, count in counts.items()]
        self.pool.save_ahead(save_allowance(capacity, level, sum(counts.values())))
        moves, self.pool.moves = self.pool.moves, []
        return Step(sorted(chunks, key=lambda chunk: len(chunk.tokens) > 1), target_s, moves)

    def commit(self, step: Step, result: StepResult) -> list[RequestOutput]:
        totals, updates = self._totals, []
        demand = self._demand()[0] if self.ladder.index else 0
        totals.passes += 1
        totals.streamed_bytes += result.times.streamed_bytes
        totals.disk_bytes += result.times.disk_bytes
        totals.expert_hits += result.times.experts.hits
        totals.expert_misses += result.times.experts.misses
        if drafting := result.drafting:
            totals.draft_steps += drafting.steps + drafting.steps_ahead
            totals.drafts += len(drafting.verified)
            totals.draft_tokens += drafting.verified_tokens
        for chunk, tokens in zip(step.chunks, result.tokens, strict=True):
            sequence = self._sequences[chunk.request.id]
            scores = result.scores.get(chunk.request.id, {})
            if tokens is None or scores is None:
                updates.append(RequestOutput(chunk.request.id, [], error=GenerationError(NOT_FINITE)))
                continue
            if not tokens and sequence.guide and sequence.guide.failure:
                updates.append(
                    RequestOutput(chunk.request.id, [], error=unsupported_grammar(sequence.guide.failure))
                )
                continue
            # If its mask was late, the last token runs again.
            sequence.computed = chunk.end - (not tokens and chunk.samples)
            if tokens or scores:
                kept, finish = self._extend(sequence, tokens) if tokens else ([], None)
                updates.append(
                    RequestOutput(
                        chunk.request.id, kept, sequence.cached_tokens, finish, None, scores or None
                    )
                )
            for index in range(chunk.start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.hash_of(index))
            if self._states:
                self._states.commit(sequence, chunk)
        for update in updates:
            if update.is_last:
                self.remove(update.request_id)
        for chunk in step.chunks:
            if (
                self._states
                and chunk.boundary < len(chunk.request.prompt)
                and chunk.request.id in self._sequences
            ):
                spare_blocks = self.pool.size - self._demand()[0]
                self._states.checkpoint(self._sequences[chunk.request.id], chunk, spare_blocks)
        if self.ladder.index:
            self.ladder.spent(result.times.duration_s + (drafting.duration_s if drafting else 0), demand)
        return updates

    def _new_sequence(self, request: Request, guide: GrammarMatcher | None) -> Sequence:
        assert request.id not in self._sequences
        max_tokens, context = request.sampling.max_tokens, self._capacity.max_model_len
        wanted = len(request.prompt) + (context if max_tokens is None else max_tokens)
        root = root_hash(self._model, request.cache_salt)
        output, blocks = list(request.output), self._capacity.state_blocks
        return Sequence(
            request, min(wanted, context), root, output, guide, is_new=not output, state_blocks=blocks
        )

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        start, room = sequence.computed, self._lend(sequence)
        tokens = sequence.tokens(start, start + count)
        chunk = Chunk(sequence.request, start, tokens, sequence.blocks, sequence.output, sequence.guide, room)
        if self._states:
            self._states.shape(sequence, chunk)
        return chunk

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
        lookahead_tokens = self.ladder.level.lookahead_tokens
        if not (lookahead_tokens and sequence.is_decoding):
            return 0
        length, blocks = sequence.length, sequence.blocks
        reach = min(length + lookahead_tokens, sequence.max_length - 1)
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
        """Swap out the blocks that it alone holds, or let them go when their place is needed."""
        pool = self.pool
        full = sequence.blocks[: sequence.computed // BLOCK_TOKENS] if sequence.takes_from_cache else []
        own = [(block, sequence.hash_of(n)) for n, block in enumerate(full) if pool.holders[block] == 1]
        state = self._states.donate(sequence) if self._states else []
        swaps = len(own + state) <= pool.host.available and swapping_pays(
            self._capacity, self.ladder.level, len(own), len(self.running)
        )
        for block, digest in own + state if swaps else ():
            slot = pool.save(block, digest, "swap", sequence.request.id)
            sequence.host_blocks += [] if slot is None else [slot]
        pool.release(sequence.blocks + sequence.state, worth_saving=False)
        sequence.blocks, sequence.state, sequence.computed, sequence.is_new = [], [], 0, False
        self.waiting.appendleft(sequence)
        self._totals.preemptions += 1
        self._totals.swaps += swaps

    def _prefills(self) -> tuple[int, ...]:
        return tuple(s.length - max(s.computed, s.supplied) for s in self.running if not s.is_decoding)

    def _demand(self, newcomer_blocks: int = 0) -> tuple[int, int]:
        """The blocks that the running hold or may soon need, and the size to which the pool may grow."""
        wanted = [each.wanted_blocks for each in self.running]
        growth = sum(wanted) - sum(len(each.blocks) + len(each.state) for each in self.running)
        ceiling = self.ladder.ceiling(max([newcomer_blocks, *wanted]))
        return self.pool.size - self.pool.available + growth, ceiling

    def _fit_pool(self) -> None:
        ladder, pool = self.ladder, self.pool
        if len(self._capacity.levels) > 1:
            demand, ceiling = self._demand()
            self._make_room(min(demand, ceiling))
            if not self.waiting:
                self.resize(ladder.lower(max(demand, pool.size - pool.available), max(pool.cached, demand)))

    def _make_room(self, blocks: int) -> None:
        if blocks > self.pool.size:
            self.resize(self.ladder.holding(blocks))

    def _admit(self, sequence: Sequence) -> Refusal | None:
        """Start a sequence with blocks for all its tokens, if the batch, the pool and the backlog allow."""
        pool, step_tokens = self.pool, self._capacity.step_tokens
        if len(self.running) >= self._capacity.max_sequences:
            return "sequences"
        hashes = list(sequence.uncomputed_hashes())
        if self._states:
            del hashes[self._states.find(sequence) :]
        hits, (reach, slots) = pool.match(hashes), pool.reach(hashes)
        demand, ceiling = self._demand(sequence.wanted_blocks)
        if (demand := demand + sequence.wanted_blocks - pool.count_held(hits)) > ceiling:
            return "kv"
        uncached = sequence.length - reach * BLOCK_TOKENS
        if backlog_tokens(self._prefills(), uncached, step_tokens) >= backlog_limit(step_tokens):
            return "backlog"

        self._make_room(demand)
        if self._states:
            self._resume(self._states, sequence, reach)
        else:
            self._hold_in_host(sequence, slots)
            pool.share(hits)
            sequence.blocks = hits + [pool.allocate() for _ in range(blocks_for(sequence.length) - len(hits))]
            sequence.supplied = reach * BLOCK_TOKENS
            self._skip_to(sequence, len(hits))
        self._totals.prompt_tokens += sequence.length if sequence.is_new else 0
        self.running.append(sequence)
        return None

    def _catch_up(self, sequence: Sequence, allowance: int) -> int:
        """Skip ahead over cached blocks, restoring so many at most. Returns how many are left of that.

        Less than none means that the sequence must wait for more to be restored.
        """
        pool = self.pool
        if self._states:
            if blocks := self._states.find(sequence):
                self._resume(self._states, sequence, blocks)
            return allowance
        for index, digest in enumerate(sequence.uncomputed_hashes(), sequence.computed // BLOCK_TOKENS):
            if (block := pool.find(digest)) is not None:
                pool.share([block])
                pool.release([sequence.blocks[index]])
                sequence.blocks[index] = block
            elif (slot := pool.host.find(digest)) is None:
                break
            elif (allowance := allowance - 1) < 0:
                return allowance
            else:
                pool.restore(slot, sequence.blocks[index], digest, sequence.request.id)
                self._totals.restored_tokens += BLOCK_TOKENS * sequence.is_new
            self._skip_to(sequence, index + 1)
        self._hold_in_host(sequence, [])
        return allowance

    def _resume(self, states: States, sequence: Sequence, blocks: int) -> None:
        """A hybrid takes all that precedes its checkpoint at once."""
        self._totals.restored_tokens += states.resume(sequence, blocks) * BLOCK_TOKENS * sequence.is_new
        self._hold_in_host(sequence, [])
        sequence.supplied = blocks * BLOCK_TOKENS
        self._skip_to(sequence, blocks)

    def _skip_to(self, sequence: Sequence, blocks: int) -> None:
        gained, sequence.computed = blocks * BLOCK_TOKENS - sequence.computed, blocks * BLOCK_TOKENS
        if sequence.is_new:
            sequence.cached_tokens += gained
            self._totals.cached_tokens += gained

    def _hold_in_host(self, sequence: Sequence, slots: list[int]) -> None:
        self.pool.host.share(slots)
        self.pool.host.release(sequence.host_blocks)
        sequence.host_blocks = slots
