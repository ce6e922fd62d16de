"""The scheduler's blocks for draft trees, under swaps, level changes and resumed requests."""

from dataclasses import replace

import pytest

from tests.support.harness import Harness, reply_alone
from tests.support.models import prompt, request


@pytest.mark.parametrize("length", range(20, 36, 3))
def test_a_sequence_that_returns_from_host_ram_as_a_decode_gets_its_share_of_the_slots(length):
    harness = Harness(32, host=200, tree_slots=[128], block_s=1e-7)
    harness.random.randint = lambda low, high: 0
    requests = [request("a", prompt(20), max_tokens=300), request("b", prompt(length, 1), max_tokens=300)]
    harness.finish(*requests)
    assert harness.scheduler.stats().totals.swaps
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 512) for each in requests]


def test_a_request_is_admitted_while_trees_hold_the_blocks_that_nothing_else_needed():
    harness = Harness(24, tree_slots=[96])
    requests = [request(str(n), prompt(40, n), max_tokens=150) for n in range(5)]
    for each in requests:
        harness.scheduler.add(each)
        harness.step()
        harness.step()
    harness.finish()
    assert [harness.replies[each.id] for each in requests] == [reply_alone(each, 384) for each in requests]


def test_the_level_stays_up_when_only_the_trees_did_not_fit_the_one_below():
    harness = Harness([128, 256], lookahead=4, tree_slots=[512])
    harness.finish(request("a", prompt(1550), max_tokens=200))
    assert (harness.moves["grow"], harness.moves["shrink"]) == (1, 0)


def test_a_resumed_request_that_has_all_its_tokens_drafts_nothing():
    harness = Harness(32, tree_slots=[128])
    first = request("a", prompt(20), max_tokens=13)
    harness.finish(first)
    harness.finish(replace(first, id="b", output=harness.replies["a"]))
    assert harness.last["b"].finish_reason == "length"
