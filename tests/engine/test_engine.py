"""The scheduler and the runner together."""

from itertools import count

import pytest

from engine.core.errors import InvalidRequest
from tests.support.models import VOCABULARY, generate, load, oracle_logits, prompt, request, run


def test_batched_chunked_replies_equal_transformers_greedy_ones(tiny):
    engine = load(tiny, resident_layers=1, kv_tokens=8192)
    lengths = (1, 16, 17, 300, 1900, 2000, 1000)
    assert sum(lengths) > engine.plan.max_step_tokens
    requests = [request(str(n), prompt(n, seed=n), max_tokens=6) for n in lengths]
    for each, reply in zip(requests, generate(engine, *requests), strict=True):
        assert oracle_logits(tiny, each.prompt + reply).argmax(1)[-7:-1].tolist() == reply


def test_a_cached_prefix_gives_the_same_reply(tiny):
    engine = load(tiny)
    fresh = generate(engine, request("first", prompt(100)))
    updates = run(engine, request("second", prompt(100)))["second"]
    assert [[update.tokens[0].id for update in updates]] == fresh
    assert updates[0].cached_tokens == 96


@pytest.mark.slow
def test_preempted_requests_give_the_replies_they_give_alone(tiny):
    sampling = {"max_tokens": 140, "temperature": 1, "frequency_penalty": 0.5}
    requests = [request(str(n), prompt(20, seed=n), seed=n, **sampling) for n in (1, 2)]
    alone = [generate(load(tiny), each)[0] for each in requests]
    engine = load(tiny, kv_tokens=256)
    assert generate(engine, *requests) == alone
    assert engine.stats().totals.preemptions > 0


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (request("a", prompt(64)), "prompt"),  # fits the model's context, but not the pool
        (request("a", []), "prompt"),
        (request("a", [VOCABULARY]), "prompt"),
        (request("a", [-1]), "prompt"),
        (request("a", [1], logit_bias={VOCABULARY: 1}), "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_the_next_is_served(tiny, bad, field):
    engine = load(tiny, kv_tokens=64)
    with pytest.raises(InvalidRequest) as refusal:
        engine.add(bad)
    assert refusal.value.field == field
    assert len(generate(engine, request("b", prompt(60), max_tokens=30_000))[0]) == 4


def test_an_interrupted_pass_leaves_the_engine_usable(tiny, monkeypatch):
    engine = load(tiny, resident_layers=0)
    expected = generate(engine, request("a", prompt(9)))

    def interrupt(*arguments):
        """A few products in. Those by streamed tiles are calls even in a pass that is a graph."""
        if next(products) == 3:
            raise KeyboardInterrupt

    products = count()
    engine.add(request("b", prompt(9)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner._device.ops, "linear", interrupt)
        engine.step()
    engine.abort("b")
    assert generate(engine, request("c", prompt(9))) == expected
