"""The block accounting of sliding windows. The harness checks every window that a chunk reads."""

from random import Random

import pytest

from engine.core.plan import BLOCK_TOKENS
from tests.support.harness import WindowedHarness, reply_alone
from tests.support.models import prompt, request


def random_harness(random):
    num_tables = random.choice([1, 2, 5])
    base_blocks = (1 + num_tables) * random.randint(2, 16)
    drafts = random.choice([{"runs_ahead": True}, {"lookahead": 31}, {"tree_slots": [40, 200]}])
    return WindowedHarness(
        [base_blocks, base_blocks + random.randint(1, 30)],
        step_tokens=random.choice([7, 64, 200]),
        window=random.choice([1, 5, 17, 40, 100]),
        num_tables=num_tables,
        host=random.choice([0, 10, 300]),
        burst=random.choice([0, 1]),
        **drafts,
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_workload_finishes_with_its_own_replies_and_leaks_no_block(seed):
    random = Random(seed)
    harness = random_harness(random)
    context = harness.capacity.max_model_len
    requests = []
    aborted = set()
    for index in range(8):
        length = random.choice([context - 1, 3, random.randint(1, context - 1)])
        num_shared = random.randint(0, length)
        tokens = [random.randint(0, 1)] * num_shared + [100 + index] * (length - num_shared)
        requests.append(request(str(index), tokens, max_tokens=random.choice([1, 30, context])))
        harness.scheduler.add(requests[-1])
        for _ in range(random.randint(0, 8)):
            harness.step(interrupted=random.random() < 0.05)
        if random.random() < 0.15:
            aborted.add(victim := random.choice(requests).id)
            harness.scheduler.remove(victim)
    harness.finish()

    for pool in (harness.scheduler.kv_cache.pool, harness.scheduler.kv_cache.pool.host):
        assert pool.num_free_blocks == pool.num_blocks
    for each in requests:
        expected = reply_alone(each, context)
        reply = harness.replies[each.id]
        assert reply == (expected[: len(reply)] if each.id in aborted else expected)


def cached_tokens(harness, tokens, max_tokens=1):
    """Runs a request alone, checks its reply, and returns how much of its prompt was cached."""
    each = request(str(len(harness.last)), tokens, max_tokens=max_tokens)
    harness.finish(each)
    assert harness.replies[each.id] == reply_alone(each, harness.capacity.max_model_len)
    return harness.last[each.id].cached_tokens


def test_a_decode_holds_only_its_window_in_the_window_tables():
    harness = WindowedHarness(200)
    harness.scheduler.add(request("a", prompt(10), max_tokens=800))
    for _ in range(700):
        harness.step()
    assert harness.scheduler.stats().held_blocks == 45 + 2 * 3


def test_chunks_are_full_while_blocks_allow_and_shrink_for_the_longest_prompt():
    def chunk_lengths(length):
        harness = WindowedHarness(100, step_tokens=256)
        assert harness.capacity.max_model_len == 1248
        harness.scheduler.add(request("a", prompt(length), max_tokens=1))
        return [harness.step().num_tokens for _ in range(3)]

    assert chunk_lengths(900) == [256, 256, 256]
    assert chunk_lengths(1247) == [176, 144, 144]


@pytest.mark.parametrize("host", [0, 200])
def test_a_follow_up_turn_hits_at_the_end_of_the_reply_or_of_the_prompt(host):
    harness = WindowedHarness(90, host=host)
    first = prompt(400)
    cached_tokens(harness, first, max_tokens=300)
    if host:
        cached_tokens(harness, prompt(1080, seed=1))
    assert cached_tokens(harness, first + harness.replies["0"] + [1, 2, 3]) == 688
    # A template that drops the reasoning also rewrites the last tokens of the prompt.
    assert cached_tokens(harness, first[:-4] + [1] * 20) == 384
    assert bool(harness.scheduler.stats().totals.restored_tokens) == bool(host)


def test_blocks_that_left_a_window_are_evicted_before_an_older_prompt_and_never_saved():
    harness = WindowedHarness(110, host=200)
    old = prompt(200)
    cached_tokens(harness, old)
    # With every token of every table, this would fill the pool one and a half times.
    cached_tokens(harness, prompt(900, seed=1))
    assert cached_tokens(harness, old) == 192
    assert harness.scheduler.stats().totals.restored_tokens == 0
    num_main_blocks = 12 + 56
    assert harness.scheduler.stats().host_cached_blocks <= num_main_blocks + 2 * 2 * 3


def test_a_system_prompt_hits_at_once_if_its_window_is_still_cached():
    harness = WindowedHarness(400)
    system = prompt(320)
    assert [cached_tokens(harness, system + prompt(300, seed)) for seed in (1, 2)] == [0, 320]


def test_a_system_prompt_whose_window_was_evicted_is_computed_once_more_and_then_stays():
    harness = WindowedHarness(100)
    cached_tokens(harness, prompt(1200, seed=9))
    system = prompt(320)
    hits = [cached_tokens(harness, system + prompt(300, seed)) for seed in range(1, 7)]
    assert hits == [0, 0, 320, 320, 320, 320]


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    harness = WindowedHarness(200)
    requests = [request(str(n), prompt(640) + prompt(100, n + 1)) for n in range(3)]
    harness.finish(*requests)
    assert [harness.last[each.id].cached_tokens for each in requests] == [0, 640, 640]
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 2048) for each in requests]


def test_a_swap_copies_only_the_last_window_and_recomputes_nothing():
    harness = WindowedHarness(50, host=200)
    requests = [request(str(n), prompt(20, n), max_tokens=400) for n in (1, 2)]
    for each in requests:
        harness.scheduler.add(each)
    num_computed_tokens = 0
    while harness.scheduler.has_work:
        num_computed_tokens += harness.step().num_tokens
    assert harness.scheduler.stats().totals.swaps == 1
    assert harness.moves["swap"] <= 25 + 2 * 2
    assert num_computed_tokens < 2 * 420 + BLOCK_TOKENS
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 448) for each in requests]
