"""Prompt logprobs, with transformers as the oracle, and the bounds on a reply's length."""

import pytest
import torch

from engine.core.errors import InvalidRequest
from engine.core.spec import HEAD
from tests.engine.test_architectures import FAMILIES
from tests.support.models import generate, load, oracle_logits, prompt, request, run, save_tiny_model


def scores_of(updates):
    scores = {at: token for update in updates for at, token in (update.prompt_logprobs or {}).items()}
    return [scores[at] for at in sorted(scores)]


def assert_scored(folder, tokens, updates):
    expected, scores = oracle_logits(folder, tokens)[:-1].log_softmax(1), scores_of(updates)
    assert [each.id for each in scores] == tokens[1:]
    own = expected.gather(1, torch.tensor(tokens[1:], dtype=torch.long)[:, None])[:, 0]
    assert [each.logprob for each in scores] == pytest.approx(own.tolist(), abs=2e-3)
    assert [each.top[0][1] for each in scores] == pytest.approx(expected.amax(1).tolist(), abs=2e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"resident_layers": 0}, {"speculation": "ngram", "draft_tokens": 4}]
)
def test_prompts_are_scored_in_slices_beside_decodes_and_whatever_is_cached(tiny, settings):
    engine, prompts = load(tiny, **settings), [prompt(length, length) for length in (1, 2, 33, 150)]
    decoding = request("decoding", [5, 6, 7] * 4, max_tokens=30)
    expected = generate(engine, decoding, request("cached", prompts[-1], max_tokens=1))[0]
    scoring = [request(str(n), each, prompt_logprobs=1, max_tokens=n % 2) for n, each in enumerate(prompts)]
    updates = run(engine, decoding, *scoring)
    assert len(prompts[-1]) > engine.plan.base_level.num_logit_rows
    for n, tokens in enumerate(prompts):
        assert_scored(tiny, tokens, updates[str(n)])
        assert (len(updates[str(n)][-1].tokens), updates[str(n)][-1].finish_reason) == (n % 2, "length")
    assert [token.id for update in updates["decoding"] for token in update.tokens] == expected


@pytest.mark.parametrize("settings", [{"resident_bits": 8}, {"resident_bits": 12}])
def test_a_packed_head_scores_a_whole_chunk_in_one_pass(tmp_path, settings):
    folder = save_tiny_model(
        tmp_path, "qwen2", torch.bfloat16, hidden_size=256, intermediate_size=512, spread=0.05, vocab_size=640
    )
    engine, tokens = load(folder, dtype="float32", speculation="planes", **settings), prompt(200)
    assert any(tile.format.is_packed for tile in engine.plan.base_level.tiles if tile.matrix == HEAD)
    updates = run(engine, request("a", tokens, prompt_logprobs=5, max_tokens=1))["a"]
    assert_scored(folder, tokens, updates)
    assert [token for token, _ in updates[0].prompt_logprobs[9].top] == oracle_logits(folder, tokens)[8].topk(
        5
    ).indices.tolist()
    assert engine.stats().totals.passes == 1


@pytest.mark.parametrize("name", ["gemma4", "granitemoe"])
def test_prompts_are_scored_by_capped_and_scaled_logits(tmp_path, name):
    family, fields = FAMILIES[name]
    folder = save_tiny_model(tmp_path, family, **fields)
    tokens = prompt(40)
    updates = run(load(folder), request("a", tokens, prompt_logprobs=1, max_tokens=1, logprobs=1))["a"]
    assert_scored(folder, tokens, updates)
    expected = oracle_logits(folder, tokens)[-1].log_softmax(0).max().item()
    assert updates[-1].tokens[0].logprob == pytest.approx(expected, abs=2e-4)


def test_a_prompt_that_wants_no_reply_may_fill_the_context(tiny):
    engine, tokens = load(tiny), prompt(512)
    assert_scored(tiny, tokens, run(engine, request("a", tokens, prompt_logprobs=1, max_tokens=0))["a"])
    with pytest.raises(InvalidRequest, match="maximum context length"):
        engine.add(request("a", tokens, prompt_logprobs=1, max_tokens=1))


def test_a_greedy_tokens_score_is_exactly_the_top_one(tiny):
    engine, start = load(tiny), prompt(10)
    tokens = start + generate(engine, request("a", start, max_tokens=40))[0]
    scores = scores_of(run(engine, request("b", tokens, prompt_logprobs=1, max_tokens=0))["b"])
    assert all(each.top == ((each.id, each.logprob),) for each in scores[9:])


@pytest.mark.parametrize("settings", [{}, {"speculation": "ngram", "draft_tokens": 4}])
def test_min_tokens_bans_the_stop_ids_until_it_is_reached(tiny, settings):
    eager = {
        "stop_token_ids": [3],
        "logit_bias": {3: 100, 4: 50},
        "max_tokens": 30,
        "temperature": 1.0,
        "top_k": 1,
    }
    replies = generate(
        load(tiny, **settings), *(request(str(n), prompt(5), min_tokens=n, **eager) for n in (0, 11))
    )
    assert replies == [[3], [4] * 11 + [3]]
