"""The scheduler over a stand-in runner that keeps token ids where the real one keeps KV."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.core.hashing import hash_block, root_hash
from engine.core.plan import BLOCK_TOKENS
from tests.support.harness import Harness, reply_alone
from tests.support.models import request


@settings(max_examples=300)
@given(st.data(), st.integers(1, 12), st.integers(1, 70), st.integers(1, 8), st.sampled_from([0, 3, 63]))
def test_any_workload_conserves_blocks_keeps_budgets_and_gets_its_own_replies(
    data, blocks, step_tokens, max_sequences, lookahead
):
    harness = Harness(blocks, step_tokens, max_sequences, lookahead)
    context = blocks * BLOCK_TOKENS
    requests, aborted = [], set()
    for index in range(data.draw(st.integers(1, 12))):
        # Few stems and long shared runs make prefixes meet often.
        stem, length = data.draw(st.integers(0, 1)), data.draw(st.integers(1, context - 1))
        shared = data.draw(st.integers(0, length))
        requests.append(
            request(
                str(index),
                [stem] * shared + [100 + index] * (length - shared),
                max_tokens=data.draw(st.integers(1, 2 * context)),
                stop_token_ids=data.draw(st.sampled_from([(), (7,)])),
            )
        )
        harness.scheduler.add(requests[-1])
        for _ in range(data.draw(st.integers(0, 6))):
            if harness.scheduler.has_work:
                harness.step()
        if data.draw(st.integers(0, 4)) == 4:
            victim = data.draw(st.sampled_from(requests)).id
            harness.scheduler.remove(victim)
            aborted.add(victim)
    harness.finish()

    assert harness.scheduler.kv_cache.pool.num_free_blocks == blocks
    for each in requests:
        expected, got = reply_alone(each, context), harness.replies[each.id]
        if each.id in aborted:
            assert got == expected[: len(got)]
        else:
            assert got == expected
            assert harness.last[each.id].finish_reason == ("stop" if got[-1] in each.stop_ids else "length")


def test_a_long_prompt_is_chunked_into_the_same_passes_as_a_decode():
    harness = Harness(blocks=32, step_tokens=64)
    harness.scheduler.add(request("decoding", [1], max_tokens=20))
    harness.step()
    harness.scheduler.add(request("long", [2] * 150))
    sizes = [[len(chunk.tokens) for chunk in harness.step().chunks] for _ in range(4)]
    assert sizes == [[1, 63], [1, 63], [1, 24], [1, 1]]


def test_two_requests_that_outgrow_the_pool_finish_with_few_preemptions():
    harness = Harness(blocks=20)
    requests = [request(str(n), [n] * 20, max_tokens=188) for n in (1, 2)]  # each ends at 65% of the pool
    harness.finish(*requests)
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 320) for each in requests]
    assert 1 <= harness.scheduler.stats().totals.preemptions <= 2


def test_a_huge_max_tokens_holds_no_blocks_in_advance():
    harness = Harness(blocks=512)
    harness.scheduler.add(request("a", [1] * 50, max_tokens=30_000))
    harness.step()
    assert harness.scheduler.kv_cache.pool.num_free_blocks == 512 - 4


def test_the_cache_hits_only_under_the_same_salt_and_parent():
    harness = Harness(blocks=64)
    first, second = [1] * 16, [2] * 16
    cases = [
        (first + second, None, 0),
        (first + second, None, 32),
        (first + second, "a", 0),
        (first + second, "b", 0),
        (first + second, "", 0),
        (first + second, "a", 32),
        ([3] * 16 + second, None, 0),
        (first + [4] * 16, None, 16),
    ]
    for index, (tokens, salt, cached) in enumerate(cases):
        harness.finish(request(str(index), [*tokens, 9], cache_salt=salt))
        assert harness.last[str(index)].cached_tokens == cached


def test_a_fully_cached_prompt_still_computes_its_last_token():
    harness = Harness(blocks=8)
    for name in "ab":
        harness.finish(request(name, [1] * 32))
    assert harness.last["b"].cached_tokens == 16


def test_eviction_takes_a_prefix_from_its_tail():
    harness = Harness(blocks=5)
    for name, tokens in (("old", [1] * 65), ("other", [2] * 40), ("again", [1] * 65)):
        harness.finish(request(name, tokens, max_tokens=1))
    assert harness.last["again"].cached_tokens == 32


def test_block_hashes_are_stable_and_differ_between_models():
    assert hash_block(root_hash("model", None), range(16)).hex() == "06cc411be545e928d6a1e9c9d0c7a194"
    assert root_hash("model", None) != root_hash("other", None)


def test_an_offer_is_refused_by_the_name_of_what_it_lacks_and_leaves_nothing_behind():
    def refusal(harness, *lengths):
        *others, last = [request(str(n), [n] * length) for n, length in enumerate(lengths)]
        assert [harness.scheduler.try_add(each) for each in others] == [None] * len(others)
        before = harness.scheduler.stats()
        answer = harness.scheduler.try_add(last)
        assert answer is None or harness.scheduler.stats() == before
        return answer

    assert refusal(Harness(blocks=8), 100, 30) == "kv"
    assert refusal(Harness(blocks=64, max_sequences=2), 5, 5, 5) == "sequences"
    assert refusal(Harness(blocks=64), 64, 64, 64, 5) == "backlog"
    assert refusal(Harness(blocks=64), 500, 200) == "backlog"
    assert refusal(Harness(blocks=64), 500, 5) is None  # it will overtake


def test_short_prompts_overtake_a_long_one_which_keeps_half_of_every_pass():
    harness = Harness(blocks=128, step_tokens=64)
    harness.scheduler.try_add(request("long", [1] * 320, max_tokens=1))
    for index in range(10):
        for name in (f"{index}a", f"{index}b"):
            harness.scheduler.try_add(request(name, [index + 2] * 30, max_tokens=1, cache_salt=name))
        harness.step()
        assert len(harness.last) >= index + 1
    assert "long" in harness.last


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    harness = Harness(blocks=128, step_tokens=64)
    requests = [request(str(n), [1] * 160 + [n + 2] * 5) for n in range(2)]
    harness.finish(*requests)
    assert [harness.last[each.id].cached_tokens >= 128 for each in requests] == [False, True]
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 2048) for each in requests]


def test_a_reply_begun_elsewhere_continues_and_counts_toward_max_tokens():
    whole = request("a", [1] * 20, max_tokens=30)
    expected = reply_alone(whole, 128)
    harness = Harness(blocks=8)
    harness.finish(replace(whole, output=expected[:11]))
    assert harness.replies["a"] == expected[11:]


def test_a_smaller_pass_still_decodes_everyone_and_moves_a_prompt():
    harness = Harness(blocks=64)
    for name in "abc":
        harness.scheduler.add(request(name, [1]))
    harness.step()
    harness.scheduler.add(request("long", [2] * 150))
    for max_tokens, expected_tokens in [(2, 4), (20, 20), (999, 64)]:
        assert harness.scheduler.schedule(max_tokens).num_tokens == expected_tokens
        harness.scheduler.discard_in_flight()
