"""The levels that the planner puts above a plan, and the host RAM that they and the KV tier take."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from deployments.serve.config import ServeConfig
from deployments.serve.sizing import check_kv_handover, resolve_config
from engine.core.errors import PlanError
from engine.core.settings import EngineSettings
from engine.core.sizes import GiB
from engine.models.config import read_spec
from engine.planning.decode_estimate import estimate_decode
from engine.planning.host_memory import check_host_memory
from engine.planning.planner import make_plan
from engine.planning.presets import preset


def plan(model="qwen2.5-14b", card="rtx-5060-ti", ram_gib=None, prefill_only=False, **chosen):
    hardware = replace(preset(card), host_bytes=ram_gib and ram_gib * GiB)
    return make_plan(
        read_spec(model), hardware, EngineSettings(model=model, **chosen), prefill_only=prefill_only
    )


def speed_at(made, context):
    level = next(level for level in made.levels if level.kv_tokens >= context)
    return estimate_decode(level, 1, context).tokens_per_s


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.sampled_from(["qwen2.5-7b", "llama-3.1-8b", "qwen2.5-14b"]),
    st.sampled_from(["t4", "rtx-4060-ti", "rtx-5080"]),
    st.sampled_from([None, 16, 28]),
    st.fixed_dictionaries(
        {
            "vram": st.sampled_from([None, "6GiB", "8GiB", "12GiB"]),
            "max_model_len": st.sampled_from([None, 512, 32768]),
            "speculation": st.sampled_from(["auto", "off", "planes"]),
            "kv_dtype": st.sampled_from(["auto", "fp8"]),
        }
    ),
)
def test_every_level_fits_the_same_arena_and_only_gives_weights_up(model, card, ram_gib, chosen):
    try:
        made = plan(model, card, ram_gib, **chosen)
    except PlanError:
        assume(False)
    assert made.max_model_len == (chosen["max_model_len"] or made.max_model_len) <= made.top_level.kv_tokens
    for level in made.levels:
        assert level.memory.total_bytes <= made.budget_bytes
        assert (level.buffers, level.padded_shapes, level.manifest) == (
            made.base_level.buffers,
            made.base_level.padded_shapes,
            made.base_level.manifest,
        )
        moving = {"resident_bytes": 0, "ring_bytes": 0, "kv_bytes": 0}
        assert replace(level.memory, **moving) == replace(made.base_level.memory, **moving)
        assert chosen["speculation"] != "planes" or level.speculation.source == "planes"
    for lower, upper in pairwise(made.levels):
        assert upper.num_kv_blocks > lower.num_kv_blocks
        for old, new in zip(lower.tiles, upper.tiles, strict=True):
            assert replace(new, num_resident_planes=old.num_resident_planes) == old
            assert new.num_resident_planes <= old.num_resident_planes
    if len(made.levels) > 1 and ram_gib:
        assert made.host_bytes <= 0.9 * ram_gib * GiB


def test_by_default_one_stream_is_near_the_best_and_the_whole_context_is_in_reach():
    made = plan()
    assert made.max_model_len == 32768 and made.base_level.speculation.source == "planes"
    for tokens in (1024, 8192, 16000, 32768):
        assert speed_at(made, tokens) >= 0.85 * speed_at(plan(kv_tokens=tokens), tokens)
    assert made.top_level.draft


@pytest.mark.parametrize("pin", [{"kv_tokens": 4096}, {"resident_layers": 20}])
def test_a_given_pool_or_placement_is_kept(pin):
    assert len(plan(**pin).levels) == 1


def test_a_model_that_is_resident_when_packed_stays_so_for_ample_kv_or_the_context_asked_for():
    for chosen, tokens in (({}, 16000), ({"max_model_len": 24000}, 24000)):
        made = plan("llama-3.1-8b", "rtx-4080", **chosen)
        assert made.kv_tokens >= tokens and not made.streamed_bytes


def test_a_short_context_still_leaves_a_burst_ample_kv():
    assert plan(max_model_len=512, vram="8GiB").top_level.kv_tokens >= 16384


def test_weights_take_host_ram_first_and_kv_what_is_left():
    plans = [plan(ram_gib=gib) for gib in (13, 24, 200)]
    assert plans[0].max_model_len < plans[1].max_model_len == plans[2].max_model_len == 32768
    tiers_gib = [each.num_host_blocks * each.block_bytes / GiB for each in plans]
    assert tiers_gib[0] == 0 and 4 < tiers_gib[1] < 6 and 15.9 < tiers_gib[2] <= 16


def test_a_given_host_tier_is_kept_and_refused_by_name_if_it_cannot_be():
    made = plan(ram_gib=24, host_kv="9GiB")
    assert made.num_host_blocks * made.block_bytes == 9 * GiB and made.max_model_len < 32768
    assert plan(ram_gib=200, host_kv="0").num_host_blocks == 0
    with pytest.raises(PlanError, match="Lower --host-kv"):
        check_host_memory(made, 20 * GiB, "this machine")
    with pytest.raises(PlanError, match=r"--host-kv is 1.0 MiB, but one block takes 3.0 MiB"):
        plan(host_kv="1MiB")


def test_a_prefill_replica_has_its_own_plan_with_the_same_blocks_and_context():
    # Packed weights already get long steps, so only raw ones leave room for longer.
    for model, packing, longer in (("qwen2.5-7b", "off", True), ("qwen2.5-14b", "auto", False)):
        decode, prefill = (
            plan(model, ram_gib=24, prefill_only=only, packing=packing) for only in (False, True)
        )
        assert decode.base_level.speculation and not prefill.base_level.speculation
        assert (prefill.max_step_tokens > decode.max_step_tokens) == longer
        assert (prefill.block_bytes, prefill.max_model_len) == (decode.block_bytes, decode.max_model_len)


def test_pools_divide_the_gpus_and_need_a_host_tier():
    config = ServeConfig(model="m", prefill_replicas=1)
    assert resolve_config(config, num_gpus=4).replicas == 3
    with pytest.raises(ValidationError, match="host-kv cannot be 0"):
        ServeConfig(model="m", prefill_replicas=1, host_kv=0)
    with pytest.raises(PlanError, match="Set --host-kv"):
        check_kv_handover(config, plan(ram_gib=13))
    assert "computed again" in check_kv_handover(config, plan(host_kv="1GiB")).notes[-1]
