"""Engines whose weights are in cells: what they load, and that their trees change no response."""

import json
from dataclasses import replace

import pytest
import torch

from cluster.generation.text_processor import TextProcessor
from engine.core.formats.cells import CellFormat
from engine.core.settings import EngineSettings
from engine.planning.summary import summarise
from engine.startup import load_engine, plan_here
from engine.weights.checkpoint import Checkpoint
from engine.weights.source import read_rows
from tests.engine.test_architectures import _GEMMA
from tests.engine.test_quantisation import publish
from tests.engine.test_speculation import assert_same_replies, mixed_requests
from tests.support.hostile_device import HostileDevice
from tests.support.models import (
    HYBRID,
    SMOL,
    generate,
    last_logits,
    load,
    logits_of_every_step,
    oracle_logits,
    plan_of,
    prompt,
    request,
    run,
    save_tiny_model,
    start,
)

FAMILIES = {"qwen2": {}, "qwen3_5_text": HYBRID, "gemma3_text": _GEMMA | {"sliding_window": 5}}
DRAFTING = {"dtype": "float32", "speculation": "planes", "cell_bits": 4, "kv_tokens": 4096}


def save(folder, family="qwen2", dtype=torch.bfloat16, **fields):
    return save_tiny_model(folder, family, dtype, vocab_size=608, **FAMILIES[family], **fields)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def cell_formats(engine):
    return {
        tile.matrix: tile.format
        for tile in engine.plan.base_level.tiles
        if isinstance(tile.format, CellFormat)
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_trees_change_no_reply_of_a_hybrid_or_under_a_sliding_window(tmp_path, family):
    folder = save(tmp_path, family)
    engine = load(folder, draft_tokens=8, **DRAFTING)
    requests = [
        replace(each, sampling=replace(each.sampling, max_tokens=24)) for each in mixed_requests()[1:6]
    ]
    assert_same_replies(engine, load(folder, dtype="float32", kv_tokens=4096), requests)
    totals = engine.stats().totals
    assert totals.drafts < totals.accepted_tokens and totals.verified_draft_tokens > 8 * totals.drafts


@pytest.mark.slow
def test_a_hybrids_state_follows_a_long_path_and_is_a_valid_checkpoint_after_it(hybrid):
    engine = load(
        hybrid, dtype="float32", speculation="draft", draft_model=str(hybrid), draft_tokens=31, kv_tokens=4096
    )
    updates = run(engine, request("a", prompt(70), max_tokens=66))["a"]
    assert max(len(update.tokens) for update in updates) > 24
    history = prompt(70) + [token.id for update in updates for token in update.tokens]
    assert run(engine, request("b", history, max_tokens=1))["b"][0].cached_tokens == 128
    torch.testing.assert_close(
        last_logits(engine, 1)[0], oracle_logits(hybrid, history)[-1], atol=1e-3, rtol=0
    )


@pytest.mark.slow
def test_a_hybrid_that_is_aborted_during_a_pass_leaves_no_wrong_checkpoint(hybrid):
    engine = load(
        hybrid, dtype="float32", speculation="draft", draft_model=str(hybrid), draft_tokens=20, kv_tokens=4096
    )
    # This prompt is too short for a checkpoint of its own, so only the state at the abort could be one.
    engine.add(request("a", prompt(40), max_tokens=60))
    engine.step()
    engine.submit()
    engine.abort("a")
    engine.collect()
    generate(engine, request("b", prompt(40), max_tokens=1))
    torch.testing.assert_close(
        last_logits(engine, 1)[0], oracle_logits(hybrid, prompt(40))[-1], atol=1e-3, rtol=0
    )


@pytest.mark.slow
def test_preempted_hybrids_give_the_replies_they_give_alone(hybrid):
    # The pool holds both states and the trees at first, but not both responses.
    kv_tokens = 16 * plan_of(hybrid).num_state_blocks + 256
    engine = load(
        hybrid, draft_tokens=3, host_kv="4MiB", **DRAFTING | {"kv_tokens": kv_tokens, "cell_bits": 6}
    )
    requests = [request(str(n), prompt(2, seed=n), seed=n, max_tokens=170, temperature=0.3) for n in (1, 2)]
    assert_same_replies(engine, load(hybrid, dtype="float32", kv_tokens=4096), requests)
    assert engine.stats().totals.preemptions > 0


@pytest.mark.parametrize("slow", ["copies", "compute"])
def test_streamed_cells_give_the_logits_of_raw_weights_at_every_level(tmp_path, slow):
    folder = save(tmp_path, intermediate_size=512)
    asked = request("a", prompt(30), max_tokens=3)
    settings = {"speculation": "off", "cell_bits": 5, "kv_tokens": 64, "top_kv_tokens": 400}
    engine = load(folder, on=HostileDevice(slow), **settings)
    expected = logits_of_every_step(load(folder, on=HostileDevice(slow)), asked)
    assert len(engine.plan.levels) > 2
    for index in (len(engine.plan.levels) - 1, 1, 0):
        engine.scheduler.kv_cache.set_level(index)
        assert torch.equal(logits_of_every_step(engine, replace(asked, cache_salt=str(index))), expected)


@pytest.mark.parametrize("source", ["fp8 checkpoint", "int8"])
def test_quantised_weights_draft_from_cells_and_give_the_same_replies(tmp_path, source):
    folder = save(tmp_path / "model", hidden_size=128, intermediate_size=256, spread=0.08)
    settings = {"dtype": "float32", "quantization": source}
    if source == "fp8 checkpoint":
        folder, _ = publish(folder, tmp_path / "fp8", "fp8 blocks")
        del settings["quantization"]
    engine = start(folder, speculation="planes", draft_tokens=3, **settings)
    assert {each.value_type for each in cell_formats(engine).values()} == {source.split()[0], "bfloat16"}
    assert_same_replies(
        engine, start(folder, **settings), [request("a", prompt(9), max_tokens=12, logprobs=2)]
    )
    assert engine.stats().totals.accepted_tokens > 5


def test_the_survey_finds_the_narrowest_type_that_holds_each_matrix(tmp_path):
    def narrow(model):
        for name, parameter in model.named_parameters():
            if "layers.0.mlp.down" not in name:
                parameter.copy_(
                    parameter.half() if "layers.1.mlp.down" in name else parameter.half().bfloat16()
                )

    folder = save(tmp_path, dtype=torch.float32, edit=narrow)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    engine = load(folder, **DRAFTING)
    types = {name: each.value_type for name, each in cell_formats(engine).items()}
    assert "0.down" not in types and types.pop("1.down") == "float16" and set(types.values()) == {"bfloat16"}
    assert_same_replies(engine, load(folder, dtype="float32"), [request("a", prompt(9), logprobs=2)])


@pytest.mark.slow
def test_a_real_model_drafts_from_four_to_five_bits_and_is_rebuilt_bit_for_bit():
    settings = EngineSettings(
        model=SMOL, device="cpu", vram="120MiB", kv_tokens=128, speculation="planes", draft_tokens=3
    )
    plan = plan_here(settings)
    tokenizer = TextProcessor(SMOL).grammar_tokenizer(plan.spec.vocabulary)
    engine = load_engine(settings, plan, grammar_tokenizer=tokenizer)
    summary = summarise(engine.plan)
    assert 4 <= summary["speculation"]["draft_bits"] <= 5 and summary["packed_bits"] < 11.6

    level = engine.runner.level
    checkpoint = Checkpoint(SMOL, plan.spec)
    for weight in plan.spec.matrices:
        original = torch.empty(weight.shape, dtype=torch.bfloat16)
        read_rows(checkpoint, weight, 0, original)
        for first_row, values in level.model.stages[0].weights.unpacked_rows(weight.name):
            assert torch.equal(
                values.view(torch.int16), original[first_row:][: len(values)].view(torch.int16)
            )
    level.enter()

    generate(engine, request("a", tokenizer.tokenize_str("One, two, three, four, five,"), max_tokens=5))
    assert engine.stats().totals.accepted_tokens == 3
