"""What sliding windows do to a plan, for the shapes of real models."""

from dataclasses import replace

import pytest
from transformers import AutoConfig

from deployments.cli.tables import print_plan
from engine.core.errors import PlanError
from engine.core.settings import EngineSettings
from engine.core.spec import LayerSpec
from engine.models.config import read_spec
from engine.models.specs import build_spec
from engine.planning.capacity import capacity_of
from engine.planning.planner import make_plan
from engine.planning.presets import GPUS
from engine.planning.summary import summarise
from engine.planning.windows import choose_windows
from engine.scheduling.scheduler import Scheduler
from tests.support.models import request

GEMMA_3 = build_spec(
    "gemma-3-12b",
    AutoConfig.for_model(
        "gemma3_text",
        hidden_size=3840,
        intermediate_size=15360,
        num_hidden_layers=48,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=256,
        sliding_window=1024,
        vocab_size=262208,
        max_position_embeddings=131072,
        dtype="bfloat16",
    ),
)
GEMMA_3_BYTES_PER_TOKEN = 48 * 2 * 8 * 256 * 2
"""When every layer keeps every token, a sequence holds the KV cache's bytes divided by this."""


def with_layers(layers, max_positions):
    """Only the KV has the other model's shape."""
    return replace(GEMMA_3, layers=tuple(layers), max_positions=max_positions)


GEMMA_4 = with_layers(([LayerSpec(1024)] * 5 + [LayerSpec(kv_heads=2, head_size=512)]) * 5, 262144)
GPT_OSS = with_layers([LayerSpec(128, head_size=64), LayerSpec(head_size=64)] * 12, 131072)
MISTRAL = with_layers([LayerSpec(4096, head_size=128)] * 32, 32768)


def plan_for(spec, card="rtx-5060-ti", **flags):
    return make_plan(spec, GPUS[card], EngineSettings(model=spec.name, **flags))


@pytest.mark.parametrize("flags", [{}, {"quantization": "int4"}, {"host_ram": "12GiB"}])
def test_gemma_3_12b_holds_three_times_the_context_in_the_same_bytes_at_every_level(flags):
    plan = plan_for(GEMMA_3, **flags)
    for level in plan.levels:
        assert level.max_sequence_tokens >= 3 * level.memory.kv_bytes / GEMMA_3_BYTES_PER_TOKEN
    assert plan.max_model_len == min(131072, plan.top_level.max_sequence_tokens)

    longest = request("longest", [1] * (plan.max_model_len - 1))
    assert Scheduler("model", capacity_of(plan)).try_add(longest) is None
    assert summarise(plan)["full_context_sequences"] == 1


@pytest.mark.parametrize(
    ("spec", "table_sizes", "context"),
    [
        (GEMMA_3, [8] * 5, 92464),
        (GEMMA_4, [3] * 8 + [1], 153328),
        (GPT_OSS, [12], 32496),
        (MISTRAL, [3] * 9 + [2], 32768),
    ],
    ids=["gemma-3", "gemma-4", "gpt-oss", "mistral"],
)
def test_the_tables_and_the_context_of_each_family(spec, table_sizes, context):
    plan = plan_for(spec, kv_tokens=16384, speculation="off", packing="off")
    assert [len(layers) for layers in plan.windows.layers] == table_sizes
    assert (plan.kv_tokens, plan.max_model_len) == (16384, context)
    assert plan.base_level.memory.kv_bytes <= 1.1 * 16384 * plan.base_level.kv_bytes_per_token


def test_a_context_is_refused_only_if_one_sequence_does_not_fit_the_kv_cache():
    assert plan_for(GEMMA_3, kv_tokens=16384, max_model_len=92464).max_model_len == 92464
    with pytest.raises(PlanError, match="does not fit in --kv-tokens"):
        plan_for(GEMMA_3, kv_tokens=16384, max_model_len=92465)


def test_the_printed_plan_says_what_one_sequence_holds(capsys):
    print_plan(summarise(plan_for(GEMMA_3, kv_tokens=16384)))
    printed = " ".join(capsys.readouterr().out.split())
    assert "16,384 tokens; context of 92,464" in printed
    assert "40 layers keep only their window, so that KV holds one sequence of 92,464" in printed


def test_a_window_that_no_sequence_outgrows_changes_nothing():
    assert not choose_windows(with_layers([LayerSpec(262144)] * 32, 131072), None).num_tables
    assert not choose_windows(read_spec("qwen2.5-7b"), GEMMA_3).num_tables


def test_the_reference_attention_gets_no_more_scratch_for_the_longer_context():
    keeps_all = with_layers([LayerSpec()] * 48, 131072)
    windowed, full = (plan_for(spec, "t4", kv_tokens=8192).base_level for spec in (GEMMA_3, keeps_all))
    assert full.max_model_len < windowed.max_model_len < windowed.max_sequence_tokens
    assert windowed.memory.scratch_bytes - full.memory.scratch_bytes < windowed.budget_bytes / 32
