"""A step that is queued before the previous one's tokens are known gives the same responses."""

import pytest

from engine.runner.runner import Runner
from tests.support.hostile_device import HostileDevice
from tests.support.models import HYBRID, WHERE, generate, load, prompt, request, save_tiny_model


@pytest.fixture(scope="module", params=["dense", "hybrid"])
def folder(request, tiny, tmp_path_factory):
    if request.param == "dense":
        return tiny
    return save_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **HYBRID)


@pytest.fixture
def num_overlapped_passes(monkeypatch):
    steps = []
    submit = Runner.submit

    def watched_submit(self, step):
        if step.is_ahead:
            steps.append(step)
        submit(self, step)

    monkeypatch.setattr(Runner, "submit", watched_submit)
    return steps


def engine_of(folder, runs_ahead=True):
    device = HostileDevice("copies", captures=True) if WHERE.type == "cpu" else None
    engine = load(folder, on=device, dtype="float32", kv_tokens=2048)
    engine.runs_ahead = runs_ahead
    return engine


def test_responses_do_not_depend_on_running_ahead(folder, num_overlapped_passes):
    plain = engine_of(folder, runs_ahead=False)
    (unstopped,) = generate(plain, request("probe", prompt(13), max_tokens=20))
    requests = [
        request("stops", prompt(13), max_tokens=20, stop_token_ids=[unstopped[9]]),
        request("penalised", prompt(30, 1), 1, max_tokens=24, temperature=1, frequency_penalty=2),
        request("held open", prompt(13), max_tokens=18, min_tokens=12, stop_token_ids=[unstopped[11]]),
        request("short", prompt(5, 2), max_tokens=3),
    ]
    expected = generate(plain, *requests)
    assert not num_overlapped_passes

    engine = engine_of(folder)
    assert generate(engine, *requests) == expected
    assert len(num_overlapped_passes) > 10
    assert engine.stats().held_blocks == 0


def test_the_kv_of_a_request_that_is_aborted_with_a_step_in_flight_is_right(folder, num_overlapped_passes):
    plain = engine_of(folder, runs_ahead=False)
    (unstopped,) = generate(plain, request("probe", prompt(13), max_tokens=30))
    engine = engine_of(folder)
    # The last token ends a block, so the wasted step fills that block.
    for each in (plain, engine):
        each.add(request("first", prompt(13), max_tokens=30))
        for _ in range(19):
            each.step()
        each.abort("first")
    assert engine.has_work and num_overlapped_passes

    follow_up = request("second", prompt(13) + unstopped[:19] + prompt(6, 1))
    assert generate(engine, follow_up) == generate(plain, follow_up)


def test_ctrl_c_with_two_steps_in_flight_loses_no_token(folder, monkeypatch, num_overlapped_passes):
    each = request("a", prompt(13), max_tokens=30)
    (expected,) = generate(engine_of(folder, runs_ahead=False), each)
    engine = engine_of(folder)
    engine.add(each)
    outputs = [output for _ in range(6) for output in engine.step().outputs]

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner, "collect", interrupt)
        engine.step()
    assert num_overlapped_passes
    while engine.has_work:
        outputs += engine.step().outputs
    assert [token.id for output in outputs for token in output.tokens] == expected
