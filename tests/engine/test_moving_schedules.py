"""The scheduler's books while memory moves: tiers, swaps, resizes and leases."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from math import inf

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from engine.core.errors import GenerationError
from engine.core.events import MOVE_KINDS
from engine.core.hashing import prefix_hashes, root_hash
from engine.core.step import Copy
from tests.support.harness import PASS_S, Harness, StatefulHarness, WindowedHarness, reply_alone
from tests.support.models import request

SIDES = st.integers(0, 1)
met = Counter()
"""What all the histories together have come across."""


def hashes_of(tokens):
    return prefix_hashes(root_hash("model", None), tokens)


class TwoEngines(RuleBasedStateMachine):
    """Requests come, are aborted and change engines, while blocks move within and between the two."""

    harness_type = Harness
    min_blocks = 6
    num_examples = 150

    @initialize(
        strides=st.lists(st.sampled_from([6, 1, 3]), min_size=1, max_size=3),
        step_tokens=st.integers(4, 70),
        lookahead=st.sampled_from([0, 3, 63]),
        host=st.sampled_from([40, 8, 2, 0]),
        burst=st.sampled_from([-1, 0, 1]),
        runs_ahead=st.sampled_from([True, True, False]),
        block_s=st.sampled_from([1e-4, 0.01, 0.1]),  # at the slowest, a step restores one block
    )
    def start(self, strides, step_tokens, lookahead, **options):
        options["runs_ahead"] &= not lookahead  # a step with drafts never runs ahead
        sizes = list(accumulate(strides, initial=self.min_blocks + self.harness_type.state_blocks))
        self.sides = [self.harness_type(sizes, step_tokens, 6, lookahead, **options) for _ in range(2)]
        self.context = self.sides[0].capacity.max_model_len
        self.requests, self.aborted, self.transfers, self.num_transfers = [], set(), [], 0

    @rule(side=SIDES, data=st.data(), offered=st.booleans())
    def ask(self, side, data, offered):
        index, length = len(self.requests), data.draw(st.integers(1, self.context - 1))
        shared = data.draw(st.sampled_from([length, length, length // 2, 0]))
        prompt = [data.draw(st.integers(0, 2))] * shared + [100 + index] * (length - shared)
        each = request(str(index), prompt, max_tokens=data.draw(st.sampled_from([1, 5, 100])))
        scheduler = self.sides[side].scheduler
        if (scheduler.try_add if offered else scheduler.add)(each) is None:
            self.requests.append((each, side))

    @rule(side=SIDES, count=st.integers(1, 12), max_step_s=st.sampled_from([None, PASS_S]))
    def step(self, side, count, max_step_s):
        for _ in range(count):
            self.sides[side].step(max_step_s)

    @rule(side=SIDES, abort=st.booleans())
    def crowd_until_one_is_preempted(self, side, abort):
        harness = self.sides[side]
        for _ in range(3):
            self.add(side, [100 + len(self.requests)] * 3, max_tokens=self.context)
        before = harness.scheduler.stats().totals.preemptions
        while harness.scheduler.has_work and harness.scheduler.stats().totals.preemptions == before:
            harness.step()
        self.abort_copies(side, abort)

    @rule(side=SIDES, abort=st.booleans())
    def revisit_an_evicted_prefix_beside_a_stream(self, side, abort):
        for prompt in ([1] * 70, [100 + len(self.requests)] * (self.context - 1)):
            self.add(side, prompt, max_tokens=1)
            self.sides[side].finish()
        for prompt in ([100 + len(self.requests)], [1] * 70):
            self.add(side, prompt, max_tokens=9)
            self.sides[side].step(PASS_S)
        self.abort_copies(side, abort)

    @rule(side=SIDES)
    def rest(self, side):
        self.sides[side].finish()
        self.sides[side].scheduler.kv_cache.shrink_if_idle(inf)

    @precondition(lambda self: self.requests)
    @rule(data=st.data(), resume=st.booleans())
    def abort_or_hand_over(self, data, resume):
        index = data.draw(st.integers(0, len(self.requests) - 1))
        each, side = self.requests[index]
        here, there = self.sides[side], self.sides[1 - side]
        if each.id in self.aborted or (each.id in here.last and here.last[each.id].is_last):
            return
        here.scheduler.remove(each.id)
        if not resume:
            self.aborted.add(each.id)
            return
        there.replies[each.id] = reply = here.replies.pop(each.id, [])
        self.begin(side, hashes_of(each.prompt + reply))
        if data.draw(st.booleans()):
            self.carry(len(self.transfers) - 1, inf, settle=True)
        there.scheduler.add(replace(each, output=tuple(reply)))
        self.requests[index] = each, 1 - side

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def begin_fetch(self, data):
        each, side = data.draw(st.sampled_from(self.requests))
        self.begin(side, hashes_of(each.prompt))

    @precondition(lambda self: self.transfers)
    @rule(data=st.data(), count=st.integers(0, 9), settle=st.booleans())
    def go_on_fetching(self, data, count, settle):
        self.carry(data.draw(st.integers(0, len(self.transfers) - 1)), count, settle)

    def add(self, side, prompt, max_tokens):
        self.requests.append((request(str(len(self.requests)), prompt, max_tokens=max_tokens), side))
        self.sides[side].scheduler.add(self.requests[-1][0])

    def abort_copies(self, side, abort):
        scheduler = self.sides[side].scheduler
        for sequence in [*scheduler.running, *scheduler.waiting] if abort else ():
            if sequence.host_blocks:
                met["abort in a restore" if sequence.block_table else "abort while swapped"] += 1
                self.aborted.add(sequence.request.id)
                scheduler.remove(sequence.request.id)

    def begin(self, side, hashes):
        hashes = self.sides[side].windows.transfer_hashes(hashes)
        self.num_transfers += 1
        self.sides[side].pinned_blocks.pin_for_send(f"{self.num_transfers}", hashes)
        self.sides[1 - side].pinned_blocks.pin_for_receive(f"{self.num_transfers}", hashes)
        self.transfers.append((f"{self.num_transfers}", side, hashes, {}))

    def carry(self, index, count, settle):
        """Parcels come last first, so one that is cut short leaves a gap."""
        name, side, hashes, grants = self.transfers[index]
        source, target = self.sides[side], self.sides[1 - side]
        for harness in (source, target) if count else ():
            harness.step()
            for lease, granted in harness.pinned_blocks.take_ready().items():
                for other, _, _, known in self.transfers:
                    known |= {harness: granted} if other == lease else {}
        if count:
            for number in sorted(set(grants[source]) & set(grants[target]), reverse=True)[: min(count, 99)]:
                target.pinned_blocks.write(name, source.pinned_blocks.read(name, [hashes[number]]))
                met["parcel"] += 1
        if settle:
            source.pinned_blocks.unpin(name)
            target.pinned_blocks.unpin(name)
            del self.transfers[index]

    def teardown(self):
        while getattr(self, "transfers", None):
            self.carry(0, 0, settle=True)
        for harness in getattr(self, "sides", ()):
            harness.finish()
            met.update(harness.moves)
            met.update(["step ahead"] * harness.num_steps_ahead)
            for pool in (harness.scheduler.kv_cache.pool, harness.scheduler.kv_cache.pool.host):
                assert pool.num_free_blocks == pool.num_blocks
        for each, side in getattr(self, "requests", ()):
            expected, got = reply_alone(each, self.context), self.sides[side].replies[each.id]
            assert got == (expected[: len(got)] if each.id in self.aborted else expected)


class TwoHybrids(TwoEngines):
    harness_type = StatefulHarness


class TwoWindowed(TwoEngines):
    harness_type = WindowedHarness
    min_blocks = 30
    num_examples = 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "must_meet"),
    [
        (
            TwoEngines,
            {*MOVE_KINDS, "step ahead", "parcel", "abort in a restore", "abort while swapped"} - {"fork"},
        ),
        (TwoHybrids, {*MOVE_KINDS, "step ahead"}),
        (TwoWindowed, {*MOVE_KINDS, "step ahead", "parcel", "abort while swapped"} - {"fork"}),
    ],
    ids=["kv", "states", "windows"],
)
def test_any_history_of_moves_conserves_blocks_and_replies(machine, must_meet):
    met.clear()
    run_state_machine_as_test(
        machine, settings=settings(max_examples=machine.num_examples, stateful_step_count=30)
    )
    assert met.keys() >= must_meet


def once(name, tokens):
    return request(name, tokens, max_tokens=1)


def restored(step):
    return sum(isinstance(move, Copy) and move.kind == "restore" for move in step.moves)


def test_an_evicted_prefix_comes_back_from_host_ram_and_counts_as_cached():
    harness = Harness(blocks=5, host=16)
    for name, token in (("old", 1), ("other", 2), ("again", 1)):
        harness.finish(once(name, [token] * 65))
    assert harness.last["again"].cached_tokens == 64
    assert harness.scheduler.stats().totals.restored_tokens == 64
    assert harness.replies["again"] == harness.replies["old"]


def test_blocks_are_saved_during_passes_so_that_their_eviction_waits_for_nothing():
    harness = Harness(blocks=12, host=64)
    harness.finish(once("old", [1] * 129))
    harness.finish(request("short", [2], max_tokens=3))
    assert harness.moves == {"save_ahead": 8}
    harness.finish(once("new", [3] * 180))
    assert harness.moves["save"] == 0 and harness.scheduler.kv_cache.pool.match(hashes_of([1] * 129)) == []


@pytest.mark.parametrize(
    ("free_tokens", "block_s", "swaps"), [(1, 1e-4, True), (250, 1e-4, False), (1, 0.1, False)]
)
def test_preemption_swaps_only_if_that_takes_less_than_recomputing(free_tokens, block_s, swaps):
    harness = Harness(blocks=20, step_tokens=256, host=64, free_tokens=free_tokens, block_s=block_s)
    requests = [request(str(n), [n] * 20, max_tokens=188) for n in (1, 2)]
    harness.finish(*requests)
    totals = harness.scheduler.stats().totals
    assert totals.preemptions >= 1 and totals.swaps == totals.preemptions * swaps
    assert bool(harness.moves["swap"]) == bool(harness.moves["restore"]) == swaps
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 320) for each in requests]


def evicted_beside_a_stream():
    """A block takes a quarter of a pass to restore."""
    harness = Harness(blocks=32, host=128, block_s=PASS_S / 4.01)
    harness.finish(once("old", [1] * 321), once("other", [2] * 500))
    harness.scheduler.add(request("stream", [3], max_tokens=50))
    harness.step()
    harness.scheduler.add(once("again", [1] * 321))
    return harness


def test_a_restore_is_spread_over_steps_while_streams_run_and_further_under_a_target():
    harness = evicted_beside_a_stream()
    assert [restored(harness.step()) for _ in range(2)] == [4, 4]
    assert [restored(harness.step(max_step_s=1.5 * PASS_S)) for _ in range(2)] == [2, 2]
    harness.scheduler.remove("stream")
    assert restored(harness.step()) == 8 and harness.last["again"].cached_tokens == 320


def test_an_abort_in_the_middle_of_a_restore_frees_both_tiers_and_keeps_the_prefix():
    harness = evicted_beside_a_stream()
    harness.step()
    assert harness.scheduler.kv_cache.pool.host.num_free_blocks < 128
    harness.scheduler.remove("again")
    harness.finish(once("third", [1] * 321))
    assert harness.last["third"].cached_tokens == 320 and harness.replies["third"] == harness.replies["old"]
    assert harness.scheduler.kv_cache.pool.host.num_free_blocks == 128


def levels_while(harness, steps):
    return [(harness.step(), harness.scheduler.kv_cache.level_policy.level_index)[1] for _ in range(steps)]


def test_the_pool_grows_at_once_and_shrinks_only_after_it_has_cost_a_round_trip():
    harness = Harness([8, 16, 32], host=128)
    stream = request("stream", [1], max_tokens=40)
    harness.scheduler.add(stream)
    assert levels_while(harness, 2) == [0, 0]
    harness.scheduler.add(once("long", [2] * 300))
    assert levels_while(harness, 5) == [2] * 5 and "long" in harness.last
    assert levels_while(harness, 6) == [2, 2, 2, 2, 0, 0]
    harness.finish(once("again", [2] * 300))
    assert harness.last["again"].cached_tokens == 288
    assert harness.replies["stream"] == reply_alone(stream, 512)


def test_a_load_that_keeps_coming_back_does_not_make_the_pool_flap():
    harness = Harness([8, 16], step_tokens=256, host=64)
    harness.scheduler.add(request("stream", [1], max_tokens=40))
    for index in range(10):
        harness.scheduler.add(once(str(index), [index + 2] * 150))
        levels_while(harness, 3)
    assert (harness.moves["grow"], harness.moves["shrink"]) == (1, 0)


def test_a_load_that_falls_in_stages_is_followed_all_the_way_down():
    harness = Harness([8, 30, 32], step_tokens=512, host=64)
    harness.finish(once("long", [2] * 500))
    harness.scheduler.add(request("stream", [1], max_tokens=40))
    harness.scheduler.add(once("medium", [3] * 200))
    assert levels_while(harness, 7)[-1] == 0


def test_the_pool_stays_large_longer_if_shrinking_would_lose_cached_blocks_and_never_loses_them_at_rest():
    def steps_until_shrunk(host):
        harness = Harness([8, 32], host=host)
        harness.finish(once("long", [2] * 500))
        harness.scheduler.add(request("stream", [1], max_tokens=45))
        return levels_while(harness, 40).index(0)

    assert steps_until_shrunk(host=0) > 3 * steps_until_shrunk(host=64)
    for host, idle_s, level in ((64, 1, 1), (64, 60, 0), (0, 60, 1)):
        harness = Harness([8, 32], host=host)
        harness.finish(once("long", [2] * 500))
        harness.scheduler.kv_cache.shrink_if_idle(idle_s)
        assert harness.scheduler.kv_cache.level_policy.level_index == level


def test_a_long_way_down_is_taken_in_short_pauses():
    harness = Harness([8, 16, 24, 32], host=64, block_s=0.02)
    harness.finish(once("long", [2] * 500))
    harness.scheduler.add(request("stream", [1], max_tokens=40))
    assert list(dict.fromkeys(levels_while(harness, 40))) == [3, 2, 1, 0]


def test_a_burst_stops_at_its_level_and_only_a_request_too_long_for_that_goes_higher():
    harness = Harness([4, 8, 32], step_tokens=256, burst=1)
    answers = [harness.scheduler.try_add(once(str(n), [n] * 60)) for n in range(3)]
    assert answers == [None, None, "kv"] and harness.scheduler.kv_cache.level_policy.level_index == 1
    stats = harness.scheduler.stats()
    assert (stats.spare_blocks, stats.long_request_blocks) == (0, 24)
    assert (
        harness.scheduler.try_add(once("long", [9] * 200)) is None
        and harness.scheduler.kv_cache.level_policy.level_index == 2
    )


def test_a_lease_is_granted_only_after_its_copies_and_for_what_the_other_side_lacks():
    source, target = Harness(blocks=16, host=16), Harness(blocks=16, host=3)
    source.finish(once("all", [1] * 100))
    target.finish(once("start", [1] * 20))
    hashes = hashes_of([1] * 200)
    source.pinned_blocks.pin_for_send("a", hashes)
    target.pinned_blocks.pin_for_receive("a", hashes)
    assert source.pinned_blocks.take_ready() == {}
    source.step(), target.step()
    assert (source.pinned_blocks.take_ready(), target.pinned_blocks.take_ready()) == (
        {"a": range(6)},
        {"a": range(1, 4)},
    )

    parcel = source.pinned_blocks.read("a", hashes[1:4])
    with pytest.raises(GenerationError, match="blocks are of another"):
        target.pinned_blocks.write("a", replace(parcel, kv_fingerprint="another"))
    target.pinned_blocks.write("a", parcel)
    target.pinned_blocks.unpin("a")
    target.finish(once("all", [1] * 100))
    assert target.last["all"].cached_tokens == 64 and target.replies["all"] == source.replies["all"]
