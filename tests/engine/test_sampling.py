"""Sampling, with transformers' logits processors as the oracle."""

import pytest
import torch
import transformers

from engine.core.errors import InvalidRequest
from engine.core.request import SamplingParams
from engine.core.step import Chunk
from engine.device.discovery import describe, open_device
from engine.sampling.sampler import Sampling
from tests.support.models import WHERE, generate, load, prompt, request

LOGITS = 1.5 * torch.randn(24, generator=torch.Generator().manual_seed(1))
DRAWS = 4000


def draw(logits, requests, outputs):
    """One token for each request, after its output so far."""
    device = open_device(WHERE, describe(WHERE))
    chunks = [
        Chunk(each, len(each.prompt) + len(output) - 1, [0], [], output)
        for each, output in zip(requests, outputs, strict=True)
    ]
    with device.active():
        return [
            tokens[0]
            for tokens in Sampling(device, logits.to(WHERE).repeat(len(chunks), 1), chunks, {}).wait()
        ]


def assert_distributed_as(tokens, logits):
    expected = len(tokens) * logits.softmax(0)
    counts = torch.bincount(torch.tensor([token.id for token in tokens]), minlength=len(logits))
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_squared < 50  # the 99.9th percentile at 23 degrees of freedom


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 6},
        {"temperature": 1.3, "top_p": 0.8},
        {"temperature": 0.9, "min_p": 0.1},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.7, "min_p": 0.05, "repetition_penalty": 1.8},
    ],
)
def test_tokens_follow_the_distribution_that_transformers_defines(params):
    history = [*LOGITS.topk(2).indices.tolist(), int(LOGITS.argmin())]
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    expected = LOGITS[None]
    for name, processor in processors.items():
        if name in params:
            expected = processor(params[name])(torch.tensor([history]), expected)
    requests = [request("a", history, seed=seed, **params) for seed in range(DRAWS)]
    assert_distributed_as(draw(LOGITS, requests, [[]] * DRAWS), expected[0])


def test_one_seed_gives_fresh_noise_at_each_position():
    requests = [request("a", [0], seed=5, temperature=1)] * DRAWS
    assert_distributed_as(draw(LOGITS, requests, [[0] * length for length in range(DRAWS)]), LOGITS)


def test_presence_and_frequency_count_only_the_output_and_add_to_the_bias():
    best, second, third = LOGITS.topk(3).indices.tolist()
    params = {"presence_penalty": 0.6, "frequency_penalty": 0.4, "logit_bias": {second: 0.7, 3: 2.0}}
    expected = LOGITS.clone()
    expected[best] -= 0.6 + 3 * 0.4
    expected[second] += 0.7 - 0.6 - 0.4
    expected[3] += 2.0
    requests = [request("a", [third], seed=seed, temperature=1, **params) for seed in range(DRAWS)]
    assert_distributed_as(draw(LOGITS, requests, [[best, second, best, best]] * DRAWS), expected)


def test_logprobs_are_the_models_own_before_any_filter_or_bias():
    requests = [request("a", [0], temperature=1, top_k=1, logit_bias={4: 100}, logprobs=3)] * 11
    *biased, greedy, plain = draw(
        LOGITS, [*requests, request("b", [0], logprobs=1), request("c", [0])], [[]] * 13
    )
    expected = LOGITS.log_softmax(0)
    for token in biased:
        assert (token.id, token.logprob) == (4, pytest.approx(expected[4].item(), abs=1e-5))
        assert [each for each, _ in token.top] == expected.topk(3).indices.tolist()
    assert greedy.top == ((greedy.id, greedy.logprob),)
    assert plain.logprob is None


def test_a_seeded_reply_does_not_depend_on_its_batch(tiny):
    engine = load(tiny)
    seeded, other_seed = (request(str(n), prompt(9), seed=n, temperature=1, top_p=0.9) for n in (7, 8))
    neighbour = request("neighbour", prompt(40, seed=3), temperature=2, top_k=3, max_tokens=3)
    (alone,) = generate(engine, seeded)
    _, different, batched = generate(engine, neighbour, other_seed, seeded)
    assert batched == alone != different


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("presence_penalty", None),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("max_tokens", -1),
        ("seed", 2**64),
        ("logprobs", 21),
        ("repetition_penalty", 0),
        ("logit_bias", {1: 101}),
        ("stop", [""]),
        ("stop", None),
        ("stop_token_ids", 2),
    ],
)
def test_a_bad_parameter_is_refused_by_name(field, value):
    with pytest.raises(InvalidRequest, match=f"^{field}: "):
        SamplingParams(**{field: value})
