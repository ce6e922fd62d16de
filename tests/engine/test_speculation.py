"""Speculation changes how many passes a reply takes, and nothing else."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from engine.speculation.ngram import find_continuation
from tests.support.hostile_device import HostileDevice
from tests.support.models import (
    generate,
    last_logits,
    load,
    oracle_logits,
    prompt,
    request,
    run,
    save_tiny_model,
)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("target"), "qwen2", torch.bfloat16, vocab_size=608)


@pytest.fixture(scope="module")
def sources(target, tmp_path_factory):
    """Settings for each source. The draft model is the target with noise, and with fewer padding ids."""

    def resemble(model):
        weights = type(model).from_pretrained(target).state_dict()
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name][: len(parameter)] + 0.05 * (parameter - parameter.mean()))

    draft = save_tiny_model(tmp_path_factory.mktemp("draft"), "qwen2", torch.bfloat16, edit=resemble)
    return {
        "planes": {"speculation": "planes"},
        "cells": {"speculation": "planes", "cell_bits": 4},
        "ngram": {"speculation": "ngram"},
        "draft": {"speculation": "draft", "draft_model": str(draft)},
    }


def overlapping(plan):
    return plan.replace_in_levels(speculation=replace(plan.base_level.speculation, can_overlap_drafting=True))


def never_run_out_of_time(engine, monkeypatch):
    """Make draft steps seem free, so that they go on for the whole of each pass."""
    monkeypatch.setattr("engine.speculation.speculator.perf_counter", lambda: 0.0)
    monkeypatch.setattr("engine.speculation.model_proposer.perf_counter", lambda: 0.0)
    meter = engine.runner.level.speculator.proposer.size_policy.draft_costs
    monkeypatch.setattr(meter, "record", lambda *measured: None)
    monkeypatch.setattr(meter, "costs", replace(meter.costs, times_s=(0,) * len(meter.costs.sizes)))


def mixed_requests():
    """Every kind of sampling, with prompts long enough to share passes with the others' drafts."""
    kinds = [
        {},
        {"logprobs": 3, "logit_bias": {605: 4, 7: 4}},
        {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
        {"temperature": 0.3, "min_p": 0.3, "logit_bias": {5: 5, 6: 5, 603: 5}},
        {"repetition_penalty": 1.3},
        {"temperature": 0.5, "frequency_penalty": 0.4, "presence_penalty": -1.5, "logprobs": 0},
        {"temperature": 1, "stop_token_ids": list(range(20))},
    ]
    lengths = (1, 15, 16, 33, 300, 90, 250)
    return [
        request(str(n), prompt(length, seed=n), seed=n, max_tokens=40 + 7 * n, **kind)
        for n, (kind, length) in enumerate(zip(kinds, lengths, strict=True))
    ]


def assert_same_replies(engine, plain, requests):
    ours, theirs = run(engine, *requests), run(plain, *requests)
    for each in requests:
        got, expected = ([t for update in side[each.id] for t in update.tokens] for side in (ours, theirs))
        assert [token.id for token in got] == [token.id for token in expected]
        assert ours[each.id][-1].finish_reason == theirs[each.id][-1].finish_reason
        for one, other in zip(got, expected, strict=True):
            assert one.logprob == pytest.approx(other.logprob, abs=1e-4)
            assert [token for token, _ in one.top] == [token for token, _ in other.top]


@pytest.mark.parametrize("source", ["planes", "cells", "ngram", "draft"])
@pytest.mark.parametrize("depth", [None, 1, 12])
def test_replies_are_those_of_an_engine_that_does_not_speculate(target, sources, source, depth):
    engine = load(target, dtype="float32", kv_tokens=1024, draft_tokens=depth, **sources[source])
    assert_same_replies(engine, load(target, dtype="float32", kv_tokens=1024), mixed_requests())
    totals = engine.stats().totals
    assert (
        depth is None
        or 0 < totals.accepted_tokens < totals.verified_draft_tokens <= 4 * depth * totals.drafts
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["planes", "draft"])
@pytest.mark.parametrize("slow", ["copies", "compute"])
def test_drafting_during_a_pass_saves_steps_before_the_next_and_changes_no_reply(
    target, sources, source, slow, monkeypatch
):
    settings = {"dtype": "float32", "draft_tokens": 3, "kv_tokens": 1024} | sources[source]
    engine = load(target, on=HostileDevice(slow), adjust=overlapping, resident_bits=8, **settings)
    assert engine.plan.streamed_bytes
    never_run_out_of_time(engine, monkeypatch)
    assert_same_replies(engine, load(target, dtype="float32", kv_tokens=1024), mixed_requests())

    engine.add(request("alone", prompt(9), max_tokens=60))
    draftings = []
    kept = []
    while engine.has_work:
        draftings += filter(None, [engine.step().draft_stats])
        kept += [draft.nodes for draft in engine.runner.level.speculator.drafts.values()]
    assert sum(each.num_overlapped_passes for each in draftings) > 0
    assert any(kept)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("planes", [{"resident_bits": 7}, {"cell_bits": 5}], ids=["packed", "cells"])
def test_fused_drafts_that_run_beside_the_pass_leave_its_logits_exact(tmp_path, monkeypatch, planes):
    shape = {"hidden_size": 512, "intermediate_size": 1536, "vocab_size": 608}
    folder = save_tiny_model(tmp_path, "qwen2", torch.bfloat16, spread=0.04, **shape)
    settings = {"dtype": "float16", "speculation": "planes", "draft_tokens": 5, "tile_bytes": 2**19}
    engine = load(folder, adjust=overlapping, **planes, **settings)
    assert engine.plan.streamed_bytes and engine.plan.base_level.draft.buffers["unpacked"].nbytes == 0
    never_run_out_of_time(engine, monkeypatch)
    requests = [request(str(n), prompt(n, seed=n), max_tokens=100, logprobs=0) for n in (3, 70)]
    updates = run(engine, *requests)
    assert engine.stats().totals.accepted_tokens > 100
    for each in requests:
        tokens = [token for update in updates[each.id] for token in update.tokens]
        expected = oracle_logits(folder, each.prompt + [token.id for token in tokens])[-101:-1].log_softmax(1)
        assert [token.logprob for token in tokens] == pytest.approx(expected.amax(1).tolist(), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["planes", "ngram", "draft"])
def test_preempted_requests_give_the_replies_they_give_alone(target, sources, source):
    sampling = {"max_tokens": 140, "temperature": 0.2, "frequency_penalty": 0.01, "logit_bias": {5: 2, 6: 2}}
    requests = [request(str(n), prompt(20, seed=n), seed=n, **sampling) for n in (1, 2)]
    engine = load(target, dtype="float32", kv_tokens=256, draft_tokens=6, **sources[source])
    assert_same_replies(engine, load(target, dtype="float32"), requests)
    totals = engine.stats().totals
    assert totals.preemptions > 0 and totals.accepted_tokens > 0
    assert engine.scheduler.kv_cache.pool.num_free_blocks == engine.plan.base_level.num_kv_blocks


@pytest.mark.slow
def test_only_exact_kv_reaches_the_prefix_cache(target):
    settings = {"dtype": "float32", "speculation": "planes", "draft_tokens": 10}
    engine = load(target, resident_bits=6, **settings)
    first = prompt(10)
    history = first + generate(engine, request("a", first, max_tokens=90))[0]
    assert engine.stats().totals.accepted_tokens < engine.stats().totals.verified_draft_tokens
    assert run(engine, request("b", history, max_tokens=1))["b"][0].cached_tokens == 96
    expected = oracle_logits(target, history)[-1]
    torch.testing.assert_close(last_logits(engine, 1)[0], expected, atol=1e-4, rtol=1e-4)


def test_a_draft_model_keeps_up_through_cached_prefixes_and_passes_without_drafts(target):
    engine = load(target, dtype="float32", speculation="draft", draft_model=str(target), draft_tokens=5)
    history = prompt(40) + generate(engine, request("a", prompt(40), max_tokens=45))[0]
    assert run(engine, request("b", history, max_tokens=37))["b"][0].cached_tokens == 80
    totals = engine.stats().totals
    assert totals.accepted_tokens > 4.4 * totals.drafts  # A model always agrees with itself.


@pytest.mark.slow
def test_sampled_tokens_follow_the_models_distribution(target):
    """The third token of replies to one prompt, against its exact probabilities from transformers."""
    settings = {"dtype": "float32", "speculation": "planes", "draft_tokens": 2, "kv_tokens": 2048}
    engine = load(target, resident_bits=6, **settings)
    start, allowed, count = prompt(3), [11, 12, 13], 1500
    sampling = {"temperature": 1, "max_tokens": 4, "logit_bias": dict.fromkeys(allowed, 40)}
    requests = [request(str(n), start, seed=n, **sampling) for n in range(count)]
    # A full batch would leave a CUDA graph no rows for draft tokens.
    size = 20 if engine.plan.base_level.uses_cuda_graphs else count
    replies = [
        reply
        for first in range(0, count, size)
        for reply in generate(engine, *requests[first : first + size])
    ]
    totals = engine.stats().totals
    assert count / 2 < totals.accepted_tokens < totals.verified_draft_tokens - 30

    chances = {(): 1.0}
    for _ in range(3):
        chances = {
            (*before, token): chance * share
            for before, chance in chances.items()
            for token, share in zip(
                allowed,
                oracle_logits(target, [*start, *before])[-1, allowed].softmax(0).tolist(),
                strict=True,
            )
        }
    seen = Counter(tuple(reply[:3]) for reply in replies)
    chi_squared = sum((seen[key] - count * chance) ** 2 / (count * chance) for key, chance in chances.items())
    assert chi_squared < 54.1  # exceeded once in 1,000 times, with 26 degrees of freedom


def test_a_wider_top_plane_is_accepted_more_often(target):
    def acceptance(bits):
        settings = {"dtype": "float32", "speculation": "planes", "draft_tokens": 4}
        engine = load(target, resident_bits=bits, **settings)
        assert {tile.format.bits for tile in engine.plan.base_level.draft.tiles} == {bits}
        generate(engine, *(request(str(n), prompt(8, seed=n), max_tokens=50) for n in range(6)))
        return engine.stats().totals.accepted_tokens / engine.stats().totals.drafts

    assert acceptance(8) > acceptance(6) > 0.8


def test_logits_that_are_not_finite_fail_a_request_only_once_it_reaches_them(tmp_path):
    clean = save_tiny_model(tmp_path / "clean", "qwen2", torch.bfloat16)
    reply = generate(load(clean, dtype="float32"), request("a", prompt(9), max_tokens=12))[0]
    assert reply[5] not in reply[:5] + prompt(9)

    def poison(model):
        model.model.embed_tokens.weight[reply[5]] = torch.nan

    broken = save_tiny_model(tmp_path / "broken", "qwen2", torch.bfloat16, edit=poison)
    engine = load(broken, dtype="float32", speculation="draft", draft_model=str(clean), draft_tokens=10)
    updates = run(engine, request("a", prompt(9), max_tokens=12))["a"]
    assert [token.id for update in updates for token in update.tokens] == reply[:6]
    assert "not finite" in str(updates[-1].error)


def test_an_interrupted_draft_leaves_the_engine_usable(target, monkeypatch):
    engine = load(target, dtype="float32", speculation="planes", draft_tokens=4)
    expected = generate(engine, request("a", prompt(9), max_tokens=20))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    engine.add(request("b", prompt(9), max_tokens=20))
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner.level.speculator, "verify", interrupt)
        engine.step()
    engine.abort("b")
    assert generate(engine, request("b", prompt(9), max_tokens=20)) == expected


@pytest.mark.parametrize(
    ("history", "kind", "start"),
    [
        ([1, 2, 3, 4], 0, []),
        ([7], 0, []),
        ([1, 2, 3, 9, 1, 2], 2, [3, 9, 1, 2, 3]),
        ([5, 6, 1, 2, 3, 8, 1, 2, 4, 5, 6, 1, 2], 4, [3, 8, 1, 2, 4]),  # a longer match beats a later one
        ([0xD800, 150_000] * 6, 8, [0xD800, 150_000, 0xD800, 150_000, 0xD800]),
    ],
)
def test_ngrams_continue_the_longest_latest_match(history, kind, start):
    match_length, tokens = find_continuation("".join(map(chr, history)))
    assert (match_length, tokens[:5]) == (kind, start)
