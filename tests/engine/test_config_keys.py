"""A config key that changes the arithmetic is applied or refused."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoConfig

from engine.core.errors import ModelError
from engine.core.spec import ClampedSwiGLU, QueryScaling
from engine.models.config import read_spec
from tests.engine.test_families import FACTORS, decode_beside_oracle, edit_config
from tests.support.models import HYBRID, load, prompt

ORIGINAL = {"rope_theta": 5000.0, "original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
LONGROPE = {"rope_type": "longrope", "factor": 4.0} | FACTORS | ORIGINAL


def config_only(folder, family, **fields):
    shape = HYBRID if family.startswith("qwen3_5") else {"num_hidden_layers": 2}
    if family == "gemma4_text":
        shape = {"num_hidden_layers": 12, "hidden_size_per_layer_input": 0}
    saved = json.loads(AutoConfig.for_model(family, **shape).to_json_string())
    (folder / "config.json").write_text(json.dumps(saved | fields))
    return str(folder)


@pytest.mark.parametrize(
    ("rope", "keys", "attention_factor"),
    [
        # In YaRN's own code, attn_factor multiplies the paper's 0.1 ln(factor) + 1.
        (YARN, {"attn_factor": 0.7}, 0.7 * (0.1 * math.log(4) + 1)),
        (LONGROPE, {"short_mscale": 1.4, "long_mscale": 2.0}, 1.4),
    ],
)
def test_rope_factors_that_transformers_drops_are_applied(tiny, tmp_path, rope, keys, attention_factor):
    ours = shutil.copytree(tiny, tmp_path / "ours")
    theirs = shutil.copytree(tiny, tmp_path / "theirs")
    edit_config(ours, drop=["rope_parameters"], rope_scaling=rope | keys)
    edit_config(theirs, rope_parameters=rope | {"attention_factor": attention_factor})
    torch.testing.assert_close(*decode_beside_oracle(load(ours), theirs, prompt(40)), atol=1e-4, rtol=1e-4)


def test_a_mixture_that_does_not_normalise_its_weights_is_read_so_in_any_family(tmp_path):
    for family in ("mixtral", "qwen3_5_moe_text"):
        assert read_spec(config_only(tmp_path, family)).moe.normalised
        assert not read_spec(config_only(tmp_path, family, norm_topk_prob=False)).moe.normalised


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("llama", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_parameters": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ("llama", {"rope_parameters": YARN | {"mscale": 0.7}}, "mscale"),
        ("llama", {"rope_parameters": YARN | {"attn_factor": 0.9, "attention_factor": 1.1}}, "both"),
        ("llama", {"rope_parameters": YARN | {"attn_factor": "high"}}, "attn_factor.*not a number"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000}}, "alpha"),
        ("llama", {"rope_parameters": {"factor": 4.0}}, "type default sets factor"),
        ("llama", {"rope_parameters": YARN | {"type": "linear"}}, "rope_parameters.type"),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 64}, "original_max"),
        ("llama", {"rope_theta": 5e5}, "sets rope_theta to 500000"),
        ("mixtral", {"rope_scaling": YARN}, "rope_parameters.rope_t"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"logit_scale": 0.5}, "logit_scale"),
        ("llama", {"attention_multiplier": 1.0}, "attention_multiplier"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("llama", {"hidden_activation": "gelu_pytorch_tanh"}, "hidden_activation"),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("llama", {"swiglu_limit": 7.0}, "swiglu_limit"),
        ("llama", {"attention_k_eq_v": True}, "attention_k_eq_v"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma4_text", {"final_logit_softcapping": 0.0}, "final_logit_softcapping"),
        ("gemma4_text", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"5": {"intermediate_size": 64}}}, "sets intermediate_size"),
        ("gemma4_text", {"per_layer_config": {"5": {"head_dim": 64}}}, "one type different heads"),
        ("gpt_oss", {"experts_per_token": 2}, "experts_per_token"),
        ("gpt_oss", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 262144}}, "dual_chunk_attention_config"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"hidden_act": "gelu_pytorch_tanh"}, "gated-delta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_would_be_dropped_is_refused_by_name(tmp_path, family, fields, cause):
    with pytest.raises(ModelError, match=cause):
        read_spec(config_only(tmp_path, family, **fields))


def test_gpt_oss_has_its_limit_and_is_in_bfloat16_if_no_type_is_named(tmp_path):
    spec = read_spec(config_only(tmp_path, "gpt_oss", swiglu_limit=3.0))
    assert spec.activation == ClampedSwiGLU(alpha=1.702, limit=3.0)
    assert spec.dtype == "bfloat16"


@pytest.mark.parametrize("model_type", ["mistral3", "ministral3"])
def test_mistral3_is_read_as_its_text_model(tmp_path, model_type):
    def read_with_text_model(text_type):
        fields = {"model_type": model_type, "text_config": {"model_type": text_type}}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return read_spec(str(tmp_path))

    assert read_with_text_model("ministral3").query_scaling == QueryScaling(beta=0.1, period_tokens=16384)
    assert read_with_text_model("mistral").query_scaling is None
    with pytest.raises(ModelError, match="text model's type 'olmo2'"):
        read_with_text_model("olmo2")


def test_gemma4s_per_layer_embeddings_are_refused_where_they_are_only_a_default(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_text"}))
    with pytest.raises(ModelError, match="hidden_size_per_layer_input"):
        read_spec(str(tmp_path))


def test_keys_are_checked_in_the_text_config_of_a_multimodal_model(tmp_path):
    fields = {"model_type": "qwen3_5", "text_config": HYBRID | {"is_causal": False}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match="is_causal"):
        read_spec(str(tmp_path))


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "llama", "architectures": ["LLaMAForCausalLM"], "rope_interleaved": False},
        {"model_type": "llama", "unsloth_version": "2025.1", "rope_scaling": None, "rope_theta": 500000},
        {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0, "extrapolation_factor": 1}},
        {"model_type": "llama", "sliding_window": 8, "use_sliding_window": False},
        {"model_type": "llama", "sliding_window": 4096, "max_position_embeddings": 4096},
        {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "logit_scale": 1.0},
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 1e6},
        },
        {
            "model_type": "phi3",
            "original_max_position_embeddings": 4096,
            "max_position_embeddings": 131072,
            "rope_theta": 10000.0,
            "rope_scaling": {
                "type": "su",
                "short_factor": [1.0] * 48,
                "long_factor": [2.0] * 48,
                "original_max_position_embeddings": 4096,
            },
        },
    ],
    ids=lambda fields: fields["model_type"],
)
def test_older_spellings_and_keys_that_change_nothing_are_accepted(tmp_path, fields):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert read_spec(str(tmp_path)).layers
