"""The choice of draft_length, given acceptance and times that the test supplies."""

from functools import cache, partial

import pytest

from engine.core.settings import EngineSettings
from engine.core.step import Chunk, Step
from engine.planning.presets import GPUS
from engine.speculation.acceptance import AcceptanceStats
from engine.speculation.draft import Draft
from engine.speculation.draft_length import DraftLengthPolicy
from engine.startup import plan_for
from tests.support.models import request


@cache
def level_of(model="qwen2.5-14b", **flags):
    return plan_for(
        EngineSettings(model=model, vram="15.5GiB", kv_tokens=4096, **flags), GPUS["h100"]
    ).base_level


def decodes(count, acceptance, prompts=0, max_step_s=None, tokens=()):
    chunks = [Chunk(request(str(n), [1]), 1, [1], [], [1], num_lookahead_slots=63) for n in range(count)]
    drafts = [Draft(chunk, list(tokens), acceptance_rate=acceptance) for chunk in chunks]
    chunks += [Chunk(request("prompt", [1] * 999), 0, [1] * 300, [], [])] * prompts
    return Step(chunks, max_step_s), drafts


def steps(*arguments, measured=(), **options):
    policy = DraftLengthPolicy(level_of())
    for meter, tokens, duration_s in list(measured) * 5:
        getattr(policy, meter).record(tokens, duration_s)
    return policy.choose_num_passes(*decodes(*arguments, **options))


def test_draft_length_follows_acceptance_down_to_zero():
    counts = [steps(1, acceptance) for acceptance in (0.97, 0.85, 0.5, 0.02)]
    assert counts == sorted(set(counts), reverse=True) and counts[0] > 12 and counts[-1] == 0


def test_draft_length_follows_measured_times():
    slow_drafts, slow_link = [("draft_costs", 1, 0.04)], [("target_costs", 16, 0.6)]
    assert steps(1, 0.9, measured=slow_drafts) < steps(1, 0.9) < steps(1, 0.9, measured=slow_link)
    assert steps(1, 0.9, measured=[("draft_costs", 1, 0.2)]) == 0


def test_drafting_resumes_after_a_slow_spell():
    policy, counts = DraftLengthPolicy(level_of()), []
    for _ in range(7):
        policy.draft_costs.record(1, 0.3)
    for _ in range(600):
        counts.append(policy.choose_num_passes(*decodes(1, 0.95)))
        for _ in range(counts[-1]):
            policy.draft_costs.record(1, 0.008)
    assert sum(counts[:300]) <= 3 and counts[-1] > 10


def test_draft_length_shrinks_as_the_batch_grows_and_while_prompts_wait():
    assert steps(8, 0.97) > steps(32, 0.97) > steps(64, 0.97) > 0
    assert steps(2, 0.97) > steps(2, 0.97, prompts=1) > steps(2, 0.97, prompts=3)


def test_drafting_keeps_within_a_target_gap():
    timed = partial(steps, 1, 0.97, measured=[("draft_costs", 1, 0.008)])
    assert timed() > timed(max_step_s=0.2) > 1 >= timed(max_step_s=0.05)


@pytest.mark.parametrize(
    ("count", "acceptance", "overlaps"), [(1, 0.97, True), (1, 0.5, False), (16, 0.97, False)]
)
def test_drafting_goes_on_during_a_pass_only_if_it_is_likely_to_be_used(count, acceptance, overlaps):
    policy = DraftLengthPolicy(level_of())
    policy.choose_num_passes(*decodes(count, acceptance))
    assert policy.overlaps_drafting == overlaps


def test_rows_go_to_the_likeliest_tokens_and_only_where_they_pay():
    policy = DraftLengthPolicy(level_of("qwen2.5-7b", speculation="ngram"))
    for tokens, duration_s in [(32, 0.007), (64, 0.009)] * 5:
        policy.target_costs.record(tokens, duration_s)

    def verified(best):
        step, drafts = decodes(32, 0.1, tokens=range(31))
        drafts[5].acceptance_rate = best
        policy.choose_num_to_verify(step, drafts, 0)
        return [draft.num_to_verify for draft in drafts]

    assert not any(verified(0.1))
    assert verified(0.99)[5] == 31 and sum(verified(0.99)) == 32


def test_a_poor_record_fades_back_to_the_prior():
    stats = AcceptanceStats()
    for _ in range(300):
        stats.add(0, 1)
    assert stats.rate(0.97) < 0.15
    stats.decay(3000)
    assert stats.rate(0.97) > 0.96
