"""The families that are not like Llama against transformers, in every way that a pass can run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engine.models.config import read_spec
from tests.support.models import (
    HYBRID,
    MIXTURE,
    generate,
    load,
    logits_of_every_step,
    prompt,
    request,
    run,
    save_tiny_model,
    start,
)

_GEMMA = {
    "head_dim": 24,
    "sliding_window": 13,
    "query_pre_attn_scalar": 40,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 4 for i in range(6)],
    "long_factor": [3.0] * 6,
}
_TINY_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 13,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
_GEMMA4_MOE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
    "towers": {
        "vision_config": _TINY_TOWER
        | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8},
        "audio_config": _TINY_TOWER | {"output_proj_dims": 16},
    },
}
_MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 128.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
    "towers": {"vision_config": _TINY_TOWER | {"model_type": "pixtral"}, "tie_word_embeddings": False},
}
_QWEN3_VL = {
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
    "towers": {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
}
_GRANITE = {
    "num_local_experts": 4,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}


def _reach_swiglu_limit(model):
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj *= 4
        layer.mlp.experts.down_proj /= 8


# As in the real model, the experts are as wide as the hidden size, so `down_proj` is square.
_GPT_OSS = {
    "head_dim": 16,
    "intermediate_size": 64,
    "sliding_window": 13,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 131072,
    "edit": _reach_swiglu_limit,
}
FAMILIES = {
    "gpt_oss": ("gpt_oss", _GPT_OSS),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_moe": ("gemma4", _GEMMA4_MOE),
    "granitemoe": ("granitemoe", _GRANITE),
    "ministral3": ("mistral3", _MINISTRAL3),
    "qwen3_next": ("qwen3_next", HYBRID | MIXTURE | {"shared_expert_intermediate_size": 80}),
    "qwen3_vl": ("qwen3_vl", _QWEN3_VL),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN3_VL | MIXTURE),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", {"pad_token_id": 0, "sliding_window": 37}),
    "phi4-mini": (
        "phi3",
        {"pad_token_id": 0, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 512}
        | {"tie_word_embeddings": True},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", MIXTURE | {"num_hidden_layers": 4, "mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | MIXTURE | {"shared_expert_intermediate_size": 80}),
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    family, fields = FAMILIES[request.param]
    return save_tiny_model(tmp_path_factory.mktemp(request.param), family, **fields)


def assert_matches_transformers(engine, model, *requests):
    """Every token's five best logprobs, and the token itself."""
    updates = run(engine, *requests)
    for each in requests:
        reply = [token for update in updates[each.id] for token in update.tokens]
        assert len(reply) == each.sampling.max_tokens
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([each.prompt + [token.id for token in reply[:-1]]])).logits[
                0
            ]
        theirs = logits[len(each.prompt) - 1 :].log_softmax(1).topk(5)
        ours = torch.tensor([[logprob for _, logprob in token.top] for token in reply])
        torch.testing.assert_close(ours, theirs.values, atol=2e-4, rtol=1e-4)
        assert [token.id for token in reply] == theirs.indices[:, 0].tolist()


def oracle(folder):
    is_multimodal = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def streamed(folder, **settings):
    """Half of the layers, and any experts with the least cache."""
    has_experts = read_spec(str(folder)).moe is not None
    return load(folder, resident_layers=1, **settings, **({"expert_cache": 0} if has_experts else {}))


def test_resident_logits_match_transformers_and_streamed_ones_are_the_same_bits(folder):
    one = request("a", prompt(61), max_tokens=6, logprobs=5)
    engine = load(folder)
    assert_matches_transformers(engine, oracle(folder), one)
    other = request("b", prompt(70, seed=1))
    assert torch.equal(logits_of_every_step(engine, other), logits_of_every_step(streamed(folder), other))


def test_chunked_prompts_batched_with_decodes_match_transformers(folder):
    engine = streamed(
        folder,
        kv_tokens=2048,
        adjust=lambda plan: plan.replace_in_levels(max_step_tokens=23, max_sequences=8),
    )
    requests = [request(str(n), prompt(n, n), max_tokens=20, logprobs=5) for n in (1, 16, 33, 90)]
    assert_matches_transformers(engine, oracle(folder), *requests)


def test_speculation_matches_transformers_whether_drafts_are_accepted_or_not(folder, monkeypatch):
    requests = [request(str(n), prompt(n, n), max_tokens=70, logprobs=5) for n in (5, 29)]
    replies = dict(zip(("5", "29"), generate(load(folder, kv_tokens=2048), *requests), strict=True))

    def nearly_right(proposer, step, drafts):
        for draft in drafts:
            done, reply = len(draft.chunk.output), replies[draft.chunk.request.id]
            node = draft.root
            for n, token in list(enumerate(reply))[done:]:
                node = draft.add_child(node, token ^ (n in (3, 4, 27, 58)), chance=1)

    monkeypatch.setattr("engine.speculation.ngram.NgramProposer.propose", nearly_right)
    engine = streamed(folder, kv_tokens=2048, speculation="ngram", draft_tokens=20)
    assert_matches_transformers(engine, oracle(folder), *requests)
    totals = engine.stats().totals
    assert 80 < totals.accepted_tokens < totals.verified_draft_tokens - 20


@pytest.mark.slow
@pytest.mark.parametrize("source", ["draft", "planes"])
def test_a_hybrid_drafts_for_a_hybrid(tmp_path, source):
    folder = save_tiny_model(tmp_path / "model", "qwen3_5_text", torch.bfloat16, **HYBRID)
    settings = {"resident_bits": 8}
    if source == "draft":
        draft = shutil.copytree(folder, tmp_path / "draft")
        tensors = load_file(draft / "model.safetensors")
        save_file(
            {k: v + 0.002 * torch.randn_like(v) for k, v in tensors.items()}, draft / "model.safetensors"
        )
        settings = {"draft_model": str(draft)}
    engine = load(folder, dtype="float32", kv_tokens=4096, speculation=source, draft_tokens=6, **settings)
    requests = [request(str(n), prompt(n, n), max_tokens=50, logprobs=5) for n in (5, 29)]
    assert_matches_transformers(engine, oracle(folder), *requests)
    totals = engine.stats().totals
    assert 2 * totals.drafts < totals.accepted_tokens < totals.verified_draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "ministral3"])
def test_trees_drafted_from_cells_match_transformers(tmp_path, name):
    family, fields = FAMILIES[name]
    folder = save_tiny_model(tmp_path, family, torch.bfloat16, vocab_size=608, **fields)
    engine = load(folder, dtype="float32", speculation="planes", cell_bits=4, draft_tokens=8, kv_tokens=2048)
    assert_matches_transformers(engine, oracle(folder), request("a", prompt(29), max_tokens=24, logprobs=5))
    totals = engine.stats().totals
    assert 0 < totals.accepted_tokens < totals.verified_draft_tokens


def test_the_text_of_gemma4_unified_matches_transformers(tmp_path):
    fields = {key: value for key, value in _GEMMA4.items() if key != "hidden_size_per_layer_input"}
    towers = {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
    }
    folder = save_tiny_model(tmp_path, "gemma4_unified", towers=towers, attention_k_eq_v=True, **fields)
    assert_matches_transformers(load(folder), oracle(folder), request("a", prompt(40), logprobs=5))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe"])
def test_sinks_router_biases_and_scales_work_in_16_bits(tmp_path, name):
    family, fields = FAMILIES[name]
    folder = save_tiny_model(tmp_path, family, torch.float16, **fields)
    engine = start(folder)
    assert engine.plan.dtype == "float16"
    ours = logits_of_every_step(engine, request("a", prompt(30), max_tokens=1))[0]
    theirs = oracle(folder)(input_ids=torch.tensor([prompt(30)])).logits[0, -1]
    assert (ours.cpu() - theirs).norm() / theirs.norm() < 0.01


_VISION = {"gemma3": _TINY_TOWER, "qwen3_5": _QWEN_TOWER}


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_the_text_part_of_a_multimodal_checkpoint_loads(tmp_path, name):
    family, fields = FAMILIES[name]
    text = oracle(save_tiny_model(tmp_path / "text", family, **fields))
    vision = _VISION[name.removesuffix("_moe")]
    config = AutoConfig.for_model(name, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    # Qwen publishes a layer's experts in one tensor, as transformers holds them.
    whole.save_pretrained(folder := tmp_path / "whole", save_original_format=name == "gemma3")
    names = load_file(folder / "model.safetensors").keys()
    assert any("language_model." in each for each in names)
    assert any(each.endswith("experts.gate_up_proj") for each in names) == ("moe" in name)
    model = oracle(folder)
    assert_matches_transformers(load(folder), model, request("a", prompt(40), logprobs=5))
