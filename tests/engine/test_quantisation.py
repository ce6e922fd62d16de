"""Lossy weights: made at load, and as published."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.core.errors import ModelError, PlanError
from engine.core.formats.quantised import GROUP_COLUMNS, QuantScheme, scheme_for
from engine.core.settings import EngineSettings
from engine.device.quantised import Quantised, quantise
from engine.models.config import read_spec
from engine.planning.planner import make_plan
from engine.planning.presets import preset
from engine.startup import load_engine, plan_here
from tests.engine.test_families import decode_beside_oracle, edit_config
from tests.support.hostile_device import HostileDevice
from tests.support.models import (
    HYBRID,
    MIXTURE,
    WHERE,
    load,
    logits_of_every_step,
    oracle_logits,
    plan_of,
    prompt,
    request,
    save_tiny_model,
)

GROUP = 32
MODELS = {
    "dense": ("qwen2", {}),
    "hybrid mixture": (
        "qwen3_5_moe_text",
        HYBRID | MIXTURE | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32},
    ),
}


def is_projection(key):
    return key.endswith(("_proj.weight", "proj_qkv.weight", "proj_z.weight"))


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    family, fields = MODELS[request.param]
    return save_tiny_model(tmp_path_factory.mktemp("plain"), family, **fields)


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.007), ("fp8", 0.028), ("int4", 0.09)])
def test_rounding_loses_no_more_than_the_format_must(kind, error):
    values = (
        torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 2, 64)[:, None]
    )
    values[3], values[5, :64] = 0, values[5, :64].abs()
    scheme, out = QuantScheme(kind, 64), torch.empty_like(values)
    Quantised(quantise(values, scheme).to_bytes(scheme), scheme, 256).unpack(out)
    assert not out[3].any()
    assert ((out - values).norm(dim=1) / values.norm(dim=1)).nanmean() < error


@pytest.mark.parametrize("kind", GROUP_COLUMNS)
def test_streamed_equals_resident_and_both_match_transformers_on_the_rounded_values(folder, tmp_path, kind):
    experts = {"expert_cache": 0} if read_spec(str(folder)).moe else {}
    resident = load(folder, quantization=kind)
    streamed = load(folder, quantization=kind, resident_layers=0, **experts)
    one = request("a", prompt(70))
    logits = logits_of_every_step(resident, one)
    assert torch.equal(logits, logits_of_every_step(streamed, one))
    rounded = shutil.copytree(folder, tmp_path / "rounded")
    tensors = load_file(folder / "model.safetensors")
    for key in filter(is_projection, tensors):
        scheme = scheme_for(kind, GROUP_COLUMNS[kind], tensors[key].shape[1])
        tensors[key] = quantise(tensors[key].to(WHERE), scheme).dequantise().cpu()
    save_file(tensors, rounded / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(logits[0], oracle_logits(rounded, one.prompt)[-1], atol=3e-4, rtol=3e-4)
    assert streamed.plan.streamed_bytes < plan_of(folder, resident_layers=0).streamed_bytes / 2
    assert any(note.startswith("Lossy") and kind in note for note in resident.plan.notes)


@pytest.mark.parametrize("slow", ["copies", "compute"])
def test_quantised_tiles_stream_and_return_in_any_order_that_the_marks_allow(tiny, slow):
    one = request("a", prompt(100))
    engine = load(tiny, on=HostileDevice(slow), quantization="int4", kv_tokens=64, top_kv_tokens=128)
    resident = load(tiny, on=HostileDevice(slow), quantization="int4")
    assert len(engine.plan.levels) > 1
    torch.testing.assert_close(logits_of_every_step(engine, one), logits_of_every_step(resident, one))


def words(fields, bits, order=None):
    """Packs the last axis, as the makers' packers do."""
    count = 32 // bits
    fields = fields.numpy().astype(np.uint32).reshape(len(fields), -1, count)
    packed = sum(fields[:, :, source] << (bits * place) for place, source in enumerate(order or range(count)))
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def as_integers(method, bits, group, shape):
    """Random tensors of the format, and the weights that they stand for."""
    (rows, columns), groups = shape, shape[1] // (group or shape[1])
    codes, zeros = torch.randint(2**bits, shape), torch.randint(-1, 2, (rows, groups)) + 2 ** (bits - 1)
    scales = ((torch.rand(rows, groups) + 0.5) * 0.4 / 2**bits).half()
    values = (codes.view(rows, groups, -1) - zeros[:, :, None]) * scales[:, :, None].float()
    tensors = {"scales": scales.T.contiguous()}
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return tensors | {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}, values
    tensors |= {
        "qweight": words(codes, bits).T.contiguous(),
        "qzeros": words(zeros.T - int(method == "gptq"), bits),
    }
    return tensors | {"g_idx": torch.arange(columns, dtype=torch.int32) // (group or columns)}, values


def as_fp8(name, block, shape):
    codes = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    rows, columns = (size or whole for size, whole in zip(block, shape, strict=True))
    scales = (torch.rand(-(-shape[0] // rows), -(-shape[1] // columns)) + 0.5) / 800
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
    return {"weight": codes, name: scales if any(block) else scales[0, 0]}, codes.float() * spread


_FLOAT8 = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
FORMATS = {
    "fp8 blocks": (
        {"quant_method": "fp8", "weight_block_size": [48, 64]},
        as_fp8,
        "weight_scale_inv",
        (48, 64),
    ),
    "fp8 tensors": ({"quant_method": "fp8"}, as_fp8, "weight_scale", (0, 0)),
    "fp8 rows": (
        {"quant_method": "compressed-tensors", "config_groups": _FLOAT8},
        as_fp8,
        "weight_scale",
        (1, 0),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
        as_integers,
        "awq",
        4,
        GROUP,
    ),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP}, as_integers, "gptq", 4, GROUP),
    "gptq v2, 8 bits": (
        {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        *(as_integers, "gptq_v2", 8, 0),
    ),
}


def publish(folder, tmp_path, name, spared=lambda key: False):
    """A checkpoint in the format, and a plain one with the same values."""
    config, make, *arguments = FORMATS[name]
    coded, plain = (shutil.copytree(folder, tmp_path / each) for each in ("coded", "plain"))
    tensors, values = load_file(folder / "model.safetensors"), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for key in values:
        if is_projection(key) and not spared(key):
            own, whole = make(*arguments, tensors.pop(key).shape)
            tensors |= {key.removesuffix("weight") + last: each for last, each in own.items()}
            values[key] = whole.flatten(1)
    save_file(tensors, coded / "model.safetensors", {"format": "pt"})
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    edit_config(coded, quantization_config=config)
    return coded, plain


@pytest.mark.parametrize("name", FORMATS)
def test_published_checkpoints_match_transformers_on_the_values_that_they_stand_for(folder, tmp_path, name):
    coded, plain = publish(folder, tmp_path, name)
    engine = load(coded, resident_layers=1)
    assert (
        sum(tile.format.is_lossy for tile in engine.plan.base_level.tiles)
        > len(engine.plan.base_level.tiles) / 3
    )
    torch.testing.assert_close(*decode_beside_oracle(engine, plain, prompt(30)), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", ["awq", "fp8 blocks"])
def test_matrices_that_the_config_fails_to_list_as_unquantised_stay_exact(folder, tmp_path, name):
    coded, plain = publish(folder, tmp_path, name, spared=lambda key: "o_proj" in key or "k_proj" in key)
    settings = EngineSettings(model=str(coded), kv_tokens=512, speculation="off")
    engine = load_engine(settings, plan_here(settings))
    assert not any(
        tile.format.is_lossy
        for tile in engine.plan.base_level.tiles
        if tile.matrix.endswith((".out", ".qkv"))
    )
    torch.testing.assert_close(*decode_beside_oracle(engine, plain, prompt(30)), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down_proj": {"bits": 2}}}, "with 2 bits"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
    ],
)
def test_other_formats_are_refused_by_name_with_what_to_use(tiny, tmp_path, config, cause):
    edit_config(folder := shutil.copytree(tiny, tmp_path / "model"), quantization_config=config)
    with pytest.raises(ModelError, match=f"{cause}.*Use an FP8, AWQ or GPTQ"):
        read_spec(str(folder))


@pytest.mark.parametrize(
    ("last", "change", "cause"),
    [
        ("scales", lambda values: None, "lacks .*scales"),
        ("qzeros", lambda values: values[:1], "qzeros .* has shape"),
        ("g_idx", lambda values: values.flip(0), "desc_act"),
        ("scales", lambda values: values * torch.nan, "not finite"),
    ],
)
def test_a_damaged_quantised_checkpoint_is_refused_by_cause(tiny, tmp_path, last, change, cause):
    coded, _ = publish(tiny, tmp_path, "gptq")
    tensors, key = load_file(coded / "model.safetensors"), f"model.layers.1.mlp.up_proj.{last}"
    if (changed := change(tensors.pop(key))) is not None:
        tensors[key] = changed
    save_file(tensors, coded / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        load(coded)
    with pytest.raises(PlanError, match="quantised already"):
        plan_of(coded, quantization="int8")


def test_14b_in_int4_is_resident_on_a_16_gb_card():
    settings = EngineSettings(model="qwen2.5-14b", quantization="int4")
    plan = make_plan(read_spec(settings.model), preset("rtx-4080"), settings)
    assert not plan.streamed_bytes and plan.kv_tokens > 16384
    with pytest.raises(PlanError, match="is quantised to 4 bits"):
        make_plan(plan.spec, plan.hardware, settings.model_copy(update={"speculation": "planes"}))


@pytest.mark.parametrize("slow", ["copies", "compute"])
@pytest.mark.parametrize("wide_layers", [[0], [1, 4, 5]])
def test_layers_whose_experts_are_unquantised_widen_no_others(tmp_path, wide_layers, slow):
    sizes = {"num_hidden_layers": 7, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = save_tiny_model(tmp_path / "model", "qwen3_moe", **sizes)
    prefixes = [f"model.layers.{layer}." for layer in wide_layers]
    coded, plain = publish(folder, tmp_path, "awq", spared=lambda key: key.startswith(tuple(prefixes)))
    edit_config(coded, quantization_config=FORMATS["awq"][0] | {"modules_to_not_convert": prefixes})

    smallest = plan_of(coded, expert_cache=0).base_level.memory.expert_bytes
    cached = load(coded, on=HostileDevice(slow, captures=True), expert_cache=smallest)
    narrow, wide = cached.plan.base_level.experts.with_others
    assert list(wide.layers) == wide_layers and wide.is_resident == (len(wide_layers) == 1)
    assert narrow.record_bytes < wide.record_bytes / 5 and not narrow.is_resident
    torch.testing.assert_close(*decode_beside_oracle(cached, plain, prompt(90)), atol=2e-4, rtol=2e-4)
    assert cached.stats().totals.expert_misses >= narrow.num_experts + wide.num_experts * (
        not wide.is_resident
    )
