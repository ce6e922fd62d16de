"""The choice of a draft's depth and width, given chances and times that the test supplies."""

from functools import cache, partial

import pytest

from engine.core.settings import EngineSettings
from engine.core.step import Chunk, Step
from engine.planning.presets import GPUS
from engine.sampling.sampler import Candidate
from engine.speculation.acceptance import AcceptanceStats
from engine.speculation.confidence import Confidence
from engine.speculation.draft import Draft
from engine.speculation.draft_size import DraftSizePolicy
from engine.startup import plan_for
from tests.support.models import request


@cache
def level_of(model="qwen2.5-14b", **flags):
    return plan_for(
        EngineSettings(model=model, vram="15.5GiB", kv_tokens=4096, **flags), GPUS["h100"]
    ).base_level


def decodes(count, acceptance, prompts=0, max_step_s=None):
    room = {"num_lookahead_slots": 512 // count, "max_draft_depth": 999, "may_branch": True}
    chunks = [Chunk(request(str(n), [1]), 1, [1], [], [1], **room) for n in range(count)]
    drafts = [Draft(chunk, first_choice_chance=acceptance) for chunk in chunks]
    chunks += [Chunk(request("prompt", [1] * 999), 0, [1] * 300, [], [])] * prompts
    return Step(chunks, max_step_s, num_prompts=prompts), drafts


def expand(choices, runner_up):
    for draft, node in choices:
        if node.depth:
            draft.give_slot(node)
        node.candidates = []
        draft.add_child(node, 0, draft.first_choice_chance)
        if runner_up:
            draft.add_child(node, 1, runner_up)


def grow(policy, step, drafts, runner_up=0):
    """Returns the number of rows in each draft pass."""
    widths = []
    spent_s = 0
    while choices := policy.choose_to_expand(step, drafts, len(widths), spent_s):
        expand(choices, runner_up)
        widths.append(len(choices))
        spent_s += policy.draft_costs.costs.time_s(len(choices))
    return widths


def widths_of(*arguments, measured=(), runner_up=0, level=None, **options):
    policy = DraftSizePolicy(level or level_of())
    for meter, tokens, duration_s in list(measured) * 5:
        getattr(policy, meter).record(tokens, duration_s)
    return grow(policy, *decodes(*arguments, **options), runner_up)


def depth(*arguments, **options):
    return len(widths_of(*arguments, **options))


def test_depth_follows_acceptance_down_to_zero():
    counts = [depth(1, acceptance) for acceptance in (0.97, 0.85, 0.5, 0.02)]
    assert counts == sorted(set(counts), reverse=True) and counts[0] > 12 and counts[-1] == 0


def test_depth_follows_measured_times():
    slow_drafts, slow_link = [("draft_costs", 1, 0.04)], [("target_costs", 16, 0.6)]
    assert depth(1, 0.9, measured=slow_drafts) < depth(1, 0.9) < depth(1, 0.9, measured=slow_link)
    assert depth(1, 0.9, measured=[("draft_costs", 1, 0.2)]) == 0


def test_a_tree_branches_where_the_draft_doubts_and_becomes_a_chain_where_rows_are_dear():
    assert max(widths_of(1, 0.9)) == 1
    assert max(widths_of(1, 0.9, runner_up=0.1)) > 4
    dear_rows = [("draft_costs", rows, 0.005 * rows) for rows in (1, 2, 4, 8, 16)]
    assert max(widths_of(1, 0.9, runner_up=0.1, measured=dear_rows)) == 1


def test_a_fixed_depth_is_reached_whatever_the_times_and_chances():
    level = level_of(draft_tokens=6)
    assert depth(1, 0.02, measured=[("draft_costs", 1, 0.2)], level=level) == 6
    policy = DraftSizePolicy(level)
    step, drafts = decodes(1, 0.5)
    grow(policy, step, drafts, runner_up=0.5)
    assert len(policy.choose_to_verify(step, drafts, 0)) == 24


def test_drafting_resumes_after_a_slow_spell():
    policy, counts = DraftSizePolicy(level_of()), []
    for _ in range(7):
        policy.draft_costs.record(1, 0.3)
    for _ in range(600):
        counts.append(len(grow(policy, *decodes(1, 0.95))))
        for _ in range(counts[-1]):
            policy.draft_costs.record(1, 0.008)
    assert sum(counts[:300]) <= 3 and counts[-1] > 10


def test_depth_shrinks_as_the_batch_grows_and_nothing_is_drafted_through_a_bursts_prefill():
    assert depth(8, 0.97) > depth(32, 0.97) > depth(64, 0.97) > 0
    assert depth(2, 0.97) > depth(2, 0.97, prompts=1) > depth(2, 0.97, prompts=2) == 0


def test_drafting_keeps_within_a_target_gap():
    timed = partial(depth, 1, 0.97, measured=[("draft_costs", 1, 0.008)])
    assert timed() > timed(max_step_s=0.2) > 1 >= timed(max_step_s=0.05)


@pytest.mark.parametrize(("acceptance", "goes_on"), [(0.97, True), (0.5, False)])
def test_drafting_goes_on_during_a_pass_only_if_it_is_likely_to_be_used(acceptance, goes_on):
    policy = DraftSizePolicy(level_of())
    step, drafts = decodes(1, acceptance)
    assert not policy.choose_to_expand_during_pass(drafts)  # The target is computing the root.
    grow(policy, step, drafts)
    assert bool(policy.choose_to_expand_during_pass(drafts)) == goes_on


def test_rows_go_to_the_likeliest_tokens_and_only_where_they_pay():
    policy = DraftSizePolicy(level_of("qwen2.5-7b", speculation="ngram"))
    for tokens, duration_s in [(32, 0.007), (64, 0.009)] * 5:
        policy.target_costs.record(tokens, duration_s)

    def verified(best):
        step, drafts = decodes(32, 0.1)
        for index, draft in enumerate(drafts):
            draft.chunk.num_lookahead_slots = 31
            node = draft.root
            for token in range(31):
                node = draft.add_child(node, token, best if index == 5 else 0.1)
        choices = policy.choose_to_verify(step, drafts, 0)
        return [sum(choice.draft is draft for choice in choices) for draft in drafts]

    assert not any(verified(0.1))
    assert verified(0.99)[5] == 31 and sum(verified(0.99)) == 32


def test_confidence_follows_how_often_a_lead_holds():
    candidates = [Candidate(7, 1.0), Candidate(8, 0.5)]
    for num_wins in (7, 9):
        confidence = Confidence(prior_miss_rate=0.02)
        for count in range(1000):
            confidence.record(candidates, rank=int(count % 10 >= num_wins))
        assert confidence.chances(candidates)[0] == pytest.approx(num_wins / 10, abs=0.04)


def test_a_poor_record_fades_back_to_the_prior():
    stats = AcceptanceStats()
    for _ in range(300):
        stats.add(0, 1)
    assert stats.rate(0.97) < 0.15
    stats.decay(3000)
    assert stats.rate(0.97) > 0.96
