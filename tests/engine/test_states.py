"""A hybrid's recurrent state: through the scheduler under random load, and on a real model."""

from dataclasses import replace
from random import Random

import pytest

from deployments.serve.config import ServeConfig
from deployments.serve.sizing import check_kv_handover
from engine.core.errors import PlanError
from engine.core.settings import EngineSettings
from engine.models.config import read_spec
from engine.planning.planner import make_plan
from engine.planning.presets import preset
from tests.support.harness import StatefulHarness, reply_alone
from tests.support.models import HYBRID, generate, load, prompt, request, save_tiny_model


@pytest.mark.parametrize("seed", range(24))
def test_every_reply_is_what_it_would_be_alone_under_random_load(seed):
    random = Random(seed)
    harness = StatefulHarness(
        random.choice([[34], [48], [30, 45, 70], [200]]),
        step_tokens=random.choice([8, 50, 400]),
        lookahead=random.choice([0, 31]),
        host=random.choice([0, 5, 100]),
    )
    scheduler, known, sent = harness.scheduler, [[], prompt(300), prompt(100, 1)], {}
    for turn in range(500):
        if len(sent) < 30 and random.random() < 0.1:
            tokens = random.choice(known)[: random.choice([70, 280, 400])]
            tokens = (tokens + prompt(random.choice([0, 1, 30]), turn) or [1])[:400]
            for copy in range(random.choice([1, 1, 3])):
                sent[f"{turn}.{copy}"] = each = request(
                    f"{turn}.{copy}", tokens, max_tokens=random.choice([1, 70])
                )
                scheduler.add(each)
            known.append(tokens + reply_alone(each, 10**6))
        if sent and random.random() < 0.01 and (name := random.choice(list(sent))) not in harness.replies:
            scheduler.remove(sent.pop(name).id)
        harness.step(interrupted=random.random() < 0.01)
    harness.finish()
    assert {name: harness.replies[name] for name in sent} == {
        name: reply_alone(each, harness.limits[0]) for name, each in sent.items()
    }
    assert scheduler.kv_cache.pool.num_free_blocks == scheduler.kv_cache.pool.num_blocks


def cached_tokens(harness, name, tokens, **sampling):
    harness.finish(each := request(name, tokens, **sampling))
    assert harness.replies[name] == reply_alone(each, 10**6)
    return harness.last[name].cached_tokens


@pytest.mark.parametrize(("blocks", "host"), [(100, 0), (20, 40)])
def test_a_chats_next_turn_starts_from_the_reply_or_else_from_the_prompt(blocks, host):
    harness, first = StatefulHarness(blocks, host=host), prompt(200)
    assert cached_tokens(harness, "first", first, max_tokens=40) == 0
    assert cached_tokens(harness, "kept", first + harness.replies["first"] + [1, 2]) == 224
    assert cached_tokens(harness, "rewritten", first[:-4] + prompt(30, 1)) == 192


def test_with_no_room_for_a_copy_the_next_turn_takes_the_state_itself():
    harness, first = StatefulHarness(19), prompt(200)
    cached_tokens(harness, "first", first, max_tokens=40)
    assert cached_tokens(harness, "next", first + harness.replies["first"] + [1, 2]) == 224


def test_a_shared_system_prompt_gets_a_checkpoint_at_its_second_use():
    harness, system = StatefulHarness(200), prompt(300)
    assert [cached_tokens(harness, str(n), system + prompt(90, n + 1)) for n in range(3)] == [0, 0, 288]


def test_equal_prompts_wait_for_the_first_ones_checkpoint():
    harness = StatefulHarness(200)
    harness.finish(*(request(str(n), prompt(300)) for n in range(3)))
    assert [harness.last[str(n)].cached_tokens for n in range(3)] == [0, 288, 288]


def test_an_abort_while_swapped_frees_the_state_in_host_ram():
    harness = StatefulHarness(24, host=40)
    scheduler = harness.scheduler
    for n in range(2):
        scheduler.add(request(str(n), prompt(20, n), max_tokens=300))
    while scheduler.has_work and not scheduler.stats().totals.swaps:
        harness.step()
    (swapped,) = scheduler.waiting
    assert len(swapped.host_blocks) == (swapped.length - 1) // 16 + harness.state_blocks
    scheduler.remove(swapped.request.id)
    harness.finish()
    assert (scheduler.kv_cache.pool.num_free_blocks, scheduler.kv_cache.pool.host.num_free_blocks) == (24, 40)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **HYBRID)


@pytest.mark.parametrize("host_kv", [0, "4MiB"])
def test_preempted_and_resumed_replies_are_those_of_a_fresh_engine(hybrid, host_kv):
    def cheap_link(plan):
        return plan.replace_in_levels(hardware=replace(plan.hardware, link_bytes_per_s=1e15))

    engine = load(hybrid, kv_tokens=560, host_kv=host_kv, adjust=cheap_link)
    burst = [request(str(n), prompt(20, n), max_tokens=200) for n in range(2)]
    replies = generate(engine, *burst)
    totals = engine.stats().totals
    assert totals.preemptions and bool(totals.swaps) == bool(host_kv)
    turn = request("turn", burst[1].prompt + replies[1] + [1, 2, 3])
    replies += generate(engine, turn)
    assert engine.stats().totals.cached_tokens == 208
    assert replies == generate(load(hybrid, kv_tokens=2048), *burst, turn)


def test_ctrl_c_between_layers_restarts_the_state(hybrid, monkeypatch):
    one = request("a", prompt(100))
    engine = load(hybrid, adjust=lambda plan: plan.replace_in_levels(max_step_tokens=40))
    ops, calls = engine.runner.level.model.device.ops, iter(range(1000))

    def gated_delta_rule(*arguments, **more):
        if next(calls) == 4:
            raise KeyboardInterrupt
        type(ops).gated_delta_rule(ops, *arguments, **more)

    monkeypatch.setattr(ops, "gated_delta_rule", gated_delta_rule)
    with pytest.raises(KeyboardInterrupt):
        generate(engine, one)
    reply = []
    while engine.has_work:
        reply += [token.id for update in engine.step().outputs for token in update.tokens]
    assert [reply] == generate(load(hybrid), one)


def test_a_short_context_leaves_a_27b_hybrid_room_for_many_states():
    settings = EngineSettings(model="qwen3.5-27b", max_model_len=4096)
    plan = make_plan(read_spec(settings.model), preset("rtx-4080"), settings)
    assert plan.max_sequences >= 32 and plan.top_level.count_sequences_held(512) >= 32
    assert plan.num_state_blocks * plan.block_bytes == 178 * 2**20
    with pytest.raises(PlanError, match="recurrent state"):
        check_kv_handover(ServeConfig(model=settings.model, prefill_replicas=1), plan)
