"""A scheduler over a stand-in runner that keeps token ids where the real one keeps KV."""

from collections import Counter, defaultdict
from itertools import chain, zip_longest
from random import Random
from zlib import crc32

import numpy as np

from engine.core.capacity import Capacity, LevelCapacity, PassCosts
from engine.core.events import PassTimes, Token
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.state import REPLAY_BUFFER_TOKENS
from engine.core.step import Resize, StepResult
from engine.core.windows import WindowLayout
from engine.scheduling.pinned_blocks import PinnedBlocks
from engine.scheduling.scheduler import Scheduler

PASS_S = 0.1
GARBAGE = -1


def next_token(history):
    return crc32(repr(history).encode()) % 50


def reply_alone(each, max_model_len):
    tokens = list(each.prompt)
    while len(tokens) < min(len(each.prompt) + each.sampling.max_tokens, max_model_len):
        tokens.append(next_token(tokens))
        if tokens[-1] in each.stop_ids:
            break
    return tokens[len(each.prompt) :]


class Harness:
    """Checks the invariants at every step. A token is a function of all that its blocks hold.

    `blocks` is the pool's size, or one for each level, each of which is half as fast as the last. The lowest
    levels may draft trees, with `tree_slots` each. Up to
    `free_tokens` ride free in a pass, and a full pass takes twice as long as the shortest.
    """

    state_blocks = 0
    windows = WindowLayout()

    def __init__(
        self,
        blocks,
        step_tokens=64,
        max_sequences=8,
        lookahead=0,
        *,
        host=0,
        burst=-1,
        block_s=1e-4,
        free_tokens=1,
        runs_ahead=False,
        tree_slots=(),
    ):
        self.runs_ahead = runs_ahead
        self.in_flight = []
        self.num_steps_ahead = 0
        sizes = [blocks] if isinstance(blocks, int) else blocks
        self.limits = (
            self.windows.longest_sequence(sizes[-1] - self.state_blocks) * BLOCK_TOKENS,
            step_tokens,
            min(max_sequences, step_tokens),
        )
        costs = PassCosts((0, free_tokens, max(step_tokens, free_tokens + 1)), (PASS_S, PASS_S, 2 * PASS_S))
        levels = tuple(
            LevelCapacity(size, 0 if slots else lookahead, costs, 0.5**n, slots)
            for n, (size, slots) in enumerate(zip_longest(sizes, tree_slots, fillvalue=0))
        )
        self.capacity = Capacity(
            levels, burst % len(levels), host, block_s, *self.limits, self.state_blocks, self.windows
        )
        self.scheduler = Scheduler("model", self.capacity)
        self.vram = np.full((sizes[0], BLOCK_TOKENS), GARBAGE)
        self.host = np.full((host, BLOCK_TOKENS), GARBAGE)
        self.pinned_blocks = PinnedBlocks(self.scheduler.kv_cache.pool, "tokens", self.host)
        self.random = Random(0)
        self.mirrors, self.under_way, self.moves = (set(), set()), [], Counter()
        self.replies, self.last = defaultdict(list), {}

    def step(self, max_step_s=None, interrupted=False):
        scheduler = self.scheduler
        if not self.in_flight:
            step = scheduler.schedule(max_step_s=max_step_s)
            assert step.chunks or not (scheduler.running or scheduler.waiting)
            self.run(step)
        if self.runs_ahead and (step := scheduler.schedule_ahead()):
            self.num_steps_ahead += 1
            for chunk, tokens in zip(step.chunks, self.in_flight[0][1], strict=True):
                chunk.tokens = [tokens[0].id]
            self.run(step)

        step, tokens = self.in_flight.pop(0)
        if interrupted:
            self.in_flight.clear()
            scheduler.discard_in_flight()
        elif step.chunks:
            for output in scheduler.commit(step, StepResult(tokens, PassTimes(0, PASS_S, []))):
                self.replies[output.request_id] += [token.id for token in output.tokens]
                self.last[output.request_id] = output
        self.check_blocks()
        return step

    def run(self, step):
        self.move(step)
        self.pinned_blocks.mark_ready()
        assert step.num_tokens <= self.limits[1] and len(step.chunks) <= self.limits[2]
        sizes = [len(chunk.tokens) for chunk in step.chunks]
        assert all(sizes) and sizes == sorted(sizes, key=lambda size: size > 1)
        tree_slots = sum(chunk.num_lookahead_slots for chunk in step.chunks if chunk.may_branch)
        assert tree_slots <= self.scheduler.kv_cache.level_policy.level.num_tree_slots
        served = {chunk.request.id for chunk in step.chunks}
        assert all(each.request.id in served for each in self.scheduler.running if each.is_decoding)
        self.check_blocks()

        for chunk in step.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.store(chunk, position, token)
        tokens = []
        for chunk in step.chunks:
            history = self.history(chunk)
            tokens.append([Token(next_token(history))] if chunk.needs_sampling else [])
            self.speculate(chunk, history, tokens[-1])
        self.in_flight.append((step, tokens))

    def history(self, chunk):
        return self.vram[chunk.block_table].flatten()[: chunk.end].tolist()

    def move(self, step):
        """A save ahead spoils its target at once, and reads its source as late as it may."""
        for copy in self.under_way:
            self.host[copy.target] = self.vram[copy.source]
        self.under_way = []
        for move in step.moves:
            if isinstance(move, Resize):
                size, kept = self.capacity.levels[move.level_index].num_blocks, self.vram
                self.moves["grow" if size > len(kept) else "shrink"] += 1
                self.vram = np.full((size, BLOCK_TOKENS), GARBAGE)
                self.vram[: len(kept)] = kept[:size]
                continue
            self.moves[move.kind] += 1
            source = self.host if move.kind == "restore" else self.vram
            target = self.vram if move.kind in ("restore", "compact", "fork") else self.host
            target[move.target] = GARBAGE if move.kind == "save_ahead" else source[move.source]
            self.under_way += [move] * (move.kind == "save_ahead")
        assert len(self.vram) == self.scheduler.kv_cache.pool.num_blocks

    def store(self, chunk, position, token):
        block = chunk.block_table[position // BLOCK_TOKENS]
        assert self.scheduler.kv_cache.pool.ref_counts[block] == 1
        self.vram[block, position % BLOCK_TOKENS] = token

    def speculate(self, chunk, history, new):
        """Some drafts are accepted, and wrong ones fill the rest of the chunk's room."""
        accepted = self.random.randint(0, min(chunk.num_lookahead_slots, chunk.max_draft_depth, 31))
        for index in range(chunk.num_lookahead_slots):
            self.store(chunk, chunk.end + index, new[-1].id if index < accepted else GARBAGE)
            if index < accepted:
                new.append(Token(next_token(history + [token.id for token in new])))

    def check_blocks(self):
        scheduler = self.scheduler
        sequences = {*scheduler.running, *scheduler.waiting, *chain(*scheduler._in_flight)}
        pins = self.pinned_blocks._pins.values()
        leased = [block for pin in pins for block in pin.host_blocks.values()]
        in_vram = Counter(
            block
            for each in sequences
            for block in each.block_table + each.state_blocks + each.window_tables.blocks
        )
        in_host = Counter([*leased, *(slot for each in sequences for slot in each.host_blocks)])
        pools = scheduler.kv_cache.pool, scheduler.kv_cache.pool.host
        for pool, held, mirror in zip(pools, (in_vram, in_host), self.mirrors, strict=True):
            assert pool.ref_counts == [held[block] for block in range(pool.num_blocks)]
            assert pool.num_free_blocks + len(held) == pool.num_blocks
            for digest, cached in pool.take_changes().items():
                (mirror.add if cached else mirror.remove)(digest)
            assert mirror == pool._block_by_hash.keys()

    def finish(self, *requests):
        for each in requests:
            self.scheduler.add(each)
        for _ in range(20_000):
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("livelock")


class StatefulHarness(Harness):
    """Each block of a state holds its place, the boundary, and a digest of the tokens before that."""

    state_blocks = 3

    def history(self, chunk):
        tokens = super().history(chunk)

        def state_at(boundary):
            return [[n, boundary, crc32(repr(tokens[:boundary]).encode())] for n in range(self.state_blocks)]

        first = int(self.vram[chunk.state_blocks[0], 1]) if chunk.start else 0
        assert not chunk.start or self.vram[chunk.state_blocks, :3].tolist() == state_at(first)
        assert (
            first <= chunk.start <= first + REPLAY_BUFFER_TOKENS and first <= chunk.state_position < chunk.end
        )
        assert (
            chunk.state_position % BLOCK_TOKENS == 0
            and chunk.end + chunk.num_lookahead_slots <= chunk.state_position + REPLAY_BUFFER_TOKENS
        )
        assert all(self.scheduler.kv_cache.pool.ref_counts[block] == 1 for block in chunk.state_blocks)
        self.vram[chunk.state_blocks, :3] = state_at(chunk.state_position)
        return tokens


class WindowedHarness(Harness):
    """A slot of a window table holds a digest of its table, position and token. Empty blocks are spoilt."""

    def __init__(self, *arguments, window=33, num_tables=2, **options):
        self.window = window
        self.windows = WindowLayout(tuple((n,) for n in range(num_tables)), blocks_for(window - 1))
        super().__init__(*arguments, **options)

    def move(self, step):
        super().move(step)
        self.vram[self.scheduler.kv_cache.pool._empty] = GARBAGE

    def store(self, chunk, position, token):
        super().store(chunk, position, token)
        for table, block in enumerate(chunk.blocks_at(position // BLOCK_TOKENS)[1:]):
            assert self.scheduler.kv_cache.pool.ref_counts[block] == 1
            self.vram[block, position % BLOCK_TOKENS] = hash((table, position, token))

    def history(self, chunk):
        tokens = super().history(chunk)
        for position in range(max(chunk.start - self.window + 1, 0), chunk.end):
            blocks = chunk.blocks_at(position // BLOCK_TOKENS)[1:]
            expected = [hash((table, position, tokens[position])) for table in range(self.windows.num_tables)]
            assert self.vram[blocks, position % BLOCK_TOKENS].tolist() == expected
        return tokens
