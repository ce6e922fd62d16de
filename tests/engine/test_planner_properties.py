"""The planner's default is its best plan, for every preset and built-in shape."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import cycle

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine.core.errors import PlanError
from engine.core.settings import EngineSettings
from engine.core.sizes import GiB, MiB
from engine.core.spec import LayerSpec
from engine.models.config import SHAPES, read_spec
from engine.planning.cost import decode_time_s
from engine.planning.planner import make_plan
from engine.planning.presets import GPUS
from engine.planning.score import score

spec_of = cache(read_spec)
models = st.sampled_from(list(SHAPES))
cards = st.sampled_from(list(GPUS))


@cache
def plan_of(model, card, **flags):
    return make_plan(spec_of(model), GPUS[card], EngineSettings(model=model, **flags))


def score_of(model, card, **flags):
    """A plan that is refused scores nothing."""
    with suppress(PlanError):
        return score(plan_of(model, card, **flags).base_level)
    return 0


def lossless_flags(model, card):
    """A smaller KV cache than the default's is faster by serving less, so none is listed."""
    default = plan_of(model, card)
    num_layers = len(spec_of(model).layers)
    yield {"packing": "off"}
    for speculation in ("off", "ngram", "planes"):
        yield {"speculation": speculation}
    yield {"draft_tokens": 3}
    yield {"kv_tokens": default.kv_tokens}
    yield {"kv_tokens": 2 * default.kv_tokens}
    yield {"max_model_len": default.max_model_len}
    yield {"resident_layers": num_layers // 2}
    yield {"resident_layers": num_layers}
    if spec_of(model).moe:
        yield {"expert_cache": 4 * GiB}


@settings(max_examples=12)
@given(models, cards, st.floats(0.2, 1), st.floats(0.2, 1))
@example("qwen2.5-7b", "rtx-5060-ti", 11 / 15.5, 1)
def test_more_vram_never_gives_a_slower_plan(model, card, first_share, second_share):
    less, more = sorted(
        int(share * GPUS[card].vram_bytes) // MiB * MiB for share in (first_share, second_share)
    )
    assert score_of(model, card, vram=more) >= score_of(model, card, vram=less)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "model"), [*zip(GPUS, cycle(SHAPES)), ("t4", "llama-3.1-8b")])
def test_no_flag_beats_the_default(card, model):
    for flags in lossless_flags(model, card):
        flag_score = score_of(model, card, **flags)
        default_score = score_of(model, card)
        if flag_score and not GPUS[card].fused:
            # Without Triton, attention takes VRAM for the longest context, so a shorter one is faster.
            context = plan_of(model, card, **flags).max_model_len
            default_score = max(default_score, score_of(model, card, max_model_len=context))
        assert flag_score <= 1.05 * default_score, flags


def test_a_model_that_fits_raw_is_packed_if_that_is_faster():
    level = plan_of("qwen2.5-7b", "rtx-5060-ti").base_level
    assert level.speculation.source == "planes"
    assert score(level) > 1.5 * score_of("qwen2.5-7b", "rtx-5060-ti", packing="off")


def test_attention_costs_no_more_once_the_context_outgrows_a_sliding_window():
    full = spec_of("qwen2.5-7b")
    windowed = replace(full, layers=(LayerSpec(window=1024),) * len(full.layers))

    def times_s(spec):
        level = make_plan(spec, GPUS["h100"], EngineSettings(model=spec.name, speculation="off")).base_level
        return [decode_time_s(level, 8, context) for context in (512, 1024, 16384)]

    short, at_window, long = times_s(windowed)
    assert short < at_window == long < times_s(full)[-1]
