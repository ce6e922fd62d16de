"""The decoder against transformers."""

import json

import pytest
import torch

from engine.core.errors import ModelError
from engine.device.cuda import CudaDevice
from engine.models.config import read_spec
from tests.support.models import (
    WHERE,
    generate,
    last_logits,
    load,
    oracle_logits,
    prompt,
    request,
    run,
    save_tiny_model,
)

FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral-window": ("mistral", {"sliding_window": 21, "head_dim": 24}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "num_key_value_heads": 4}),
    "ministral": (
        "ministral",
        {"sliding_window": 9, "head_dim": 16, "layer_types": ["sliding_attention"] + ["full_attention"] * 2},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2-late-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, "num_key_value_heads": 1}),
}

ORIGINAL = {"original_max_position_embeddings": 512}
FACTORS = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0} | ORIGINAL,
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "longrope": {"factor": 4.0} | FACTORS | ORIGINAL,
    "proportional": {"partial_rotary_factor": 0.5},
}


def decode_beside_oracle(engine, folder, tokens):
    """Our logits for each token of a greedy reply, and transformers' for the same tokens."""
    engine.add(request("a", tokens))
    ours, reply = [], []
    while engine.has_work:
        for update in engine.step().outputs:
            ours.append(last_logits(engine, 1)[0])
            reply.append(update.tokens[0].id)
    return torch.stack(ours), oracle_logits(folder, tokens + reply[:-1])[len(tokens) - 1 :]


def edit_config(folder, drop=(), **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in drop} | fields)
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers_while_streaming(tmp_path, name):
    family, fields = FAMILIES[name]
    folder = save_tiny_model(tmp_path, family, **fields)
    ours, theirs = decode_beside_oracle(load(folder, resident_layers=1), folder, prompt(61))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_half_precision_checkpoints_run_in_their_own_type(tmp_path, dtype, tolerance):
    folder = save_tiny_model(tmp_path, "qwen3", dtype, head_dim=32, attention_bias=True)
    engine = load(folder, resident_layers=1)
    ours, theirs = decode_beside_oracle(engine, folder, prompt(61))
    assert getattr(torch, engine.plan.dtype) == dtype
    assert (ours - theirs).norm() / theirs.norm() < tolerance


@pytest.mark.skipif(WHERE.type != "cuda", reason="needs a GPU")
def test_a_gpu_without_triton_matches_transformers_and_samples(tiny):
    device = CudaDevice(WHERE, fused=False)
    device.captures = False
    engine = load(tiny, on=device, dtype="float16", resident_layers=1)
    ours, theirs = decode_beside_oracle(engine, tiny, prompt(61))
    assert (ours - theirs).norm() / theirs.norm() < 0.004
    narrow = request("narrow", prompt(61), temperature=1, top_p=0, logprobs=1)
    assert generate(engine, narrow) == [ours.argmax(1).tolist()]


@pytest.mark.parametrize(
    ("kind", "legacy"), [(kind, False) for kind in ROPES] + [("llama3", True), ("yarn", True)]
)
def test_rope_variants_match_transformers_at_2000_tokens(tmp_path, kind, legacy):
    folder = save_tiny_model(tmp_path, "llama", num_hidden_layers=2)
    if legacy:
        scaling = {"type" if kind == "yarn" else "rope_type": kind} | ROPES[kind]
        edit_config(folder, drop=["rope_parameters"], rope_scaling=scaling, rope_theta=5000.0)
    else:
        edit_config(folder, rope_parameters={"rope_type": kind, "rope_theta": 5000.0} | ROPES[kind])
    engine = load(folder, kv_tokens=2048, max_model_len=2048)
    ours, theirs = decode_beside_oracle(engine, folder, prompt(2000))
    assert engine.plan.spec.ropes[0].parameters["rope_type"] == kind
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


def test_longrope_defaults_to_the_context_where_it_matches_transformers(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 5000.0} | ROPES["longrope"]
    folder = save_tiny_model(tmp_path, "llama", rope_parameters=rope)
    engine = load(folder, kv_tokens=2048)
    assert engine.plan.max_model_len == 512
    torch.testing.assert_close(*decode_beside_oracle(engine, folder, prompt(300)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised .bitsandbytes"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_model_that_cannot_run_exactly_is_refused_by_cause(tmp_path, fields, cause):
    edit_config(save_tiny_model(tmp_path, "llama"), **fields)
    with pytest.raises(ModelError, match=cause):
        read_spec(str(tmp_path))


def test_a_residual_past_float16s_range_is_carried(tmp_path):
    def inflate(model):
        model.model.layers[0].mlp.down_proj.weight[3] = 30000.0

    folder = save_tiny_model(tmp_path, "llama", edit=inflate)
    engine = load(folder, dtype="float16")
    ours, theirs = decode_beside_oracle(engine, folder, prompt(20))
    assert engine.runner.level.model.stages[0].decoder._buffers["residual"][:20].abs().max() > 65504
    assert (ours - theirs).norm() / theirs.norm() < 0.01


def test_logits_that_are_not_finite_fail_only_their_own_request(tmp_path):
    def spoil(model):
        model.model.embed_tokens.weight[7] = torch.nan

    engine = load(save_tiny_model(tmp_path, "llama", edit=spoil), kv_tokens=64)
    healthy = request("healthy", [1, 2, 3], max_tokens=40, logit_bias={7: -100})
    alone = generate(engine, healthy)
    updates = run(engine, request("spoilt", [7] * 20, temperature=1, top_p=0.9, logprobs=2), healthy)
    assert "not finite" in str(updates["spoilt"][-1].error)
    # The healthy request grows into the blocks that the other filled with NaN.
    assert [[update.tokens[0].id for update in updates["healthy"]]] == alone
