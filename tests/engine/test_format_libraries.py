"""Checkpoints that each format's own library has written, against the values that it reads back."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.models.config import read_spec
from tests.engine.test_families import decode_beside_oracle, edit_config
from tests.support.models import edit_tensors, prompt, save_tiny_model, start

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "spread": 0.06}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("dense"), "qwen2", tie_word_embeddings=False, **SIZES)


def assert_same_model(coded, plain, kinds, **settings):
    """`kinds` has the kind of codes that each role of matrix must keep, in the plan and as loaded."""
    engine = start(coded, resident_layers=0, **settings)
    for spec in (read_spec(str(coded)), engine.plan.spec):
        weights = (*spec.matrices, *spec.experts)
        assert {each.name.split(".", 1)[-1]: each.scheme.kind for each in weights if each.scheme} == kinds
    torch.testing.assert_close(*decode_beside_oracle(engine, plain, prompt(20)), atol=2e-4, rtol=2e-4)


def in_every_layer(kind):
    return dict.fromkeys(("qkv", "out", "gate_up", "down"), kind)


def with_values(folder, tmp_path, values):
    plain = shutil.copytree(folder, tmp_path / "plain")
    edit_tensors(plain, lambda tensors: tensors.update(values))
    return plain


def calibrate(module):
    """Gives each of the library's scales the range of the weights that share it."""
    arguments = module.quantization_scheme.weights
    weight = module.weight
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.copy_(global_scale)
    block_rows, block_columns = torch.tensor(weight.shape) // torch.tensor(
        torch.atleast_2d(module.weight_scale).shape
    )
    blocks = weight.unflatten(1, (-1, block_columns)).unflatten(0, (-1, block_rows))
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    # Integer checkpoints come from 16-bit models, and have scales of that type.
    if arguments.type == "int":
        scales = scales.bfloat16()
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    if not arguments.symmetric:
        module.weight_zero_point.copy_(zero_points)


@torch.no_grad()
def write_with_compressed_tensors(folder, tmp_path, targets_by_preset, ignore):
    model = AutoModelForCausalLM.from_pretrained(folder)
    groups = {preset: preset_name_to_scheme(preset, targets) for preset, targets in targets_by_preset.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "coded")
    compressor.update_config(tmp_path / "coded")
    compressor.decompress_model(model)
    values = {f"{name}.weight": module.weight.float() for name, module in modules.items()}
    return tmp_path / "coded", with_values(folder, tmp_path, values)


@pytest.fixture
def unrounded_fp4(monkeypatch):
    """The library decodes FP4 in bfloat16, unless it is asked for another type."""
    monkeypatch.setattr(
        nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    )


@pytest.mark.parametrize(
    ("preset", "kind"),
    [
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8"),
        ("MXFP8", "mxfp8"),
        ("MXFP4A16", "mxfp4"),
        ("NVFP4", "nvfp4"),
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
        ("W8A16", "int8"),
        ("W8A8", "int8"),
    ],
)
def test_compressed_tensors(dense, tmp_path, unrounded_fp4, preset, kind):
    folders = write_with_compressed_tensors(dense, tmp_path, {preset: ["Linear"]}, ignore=["lm_head"])
    assert_same_model(*folders, in_every_layer(kind))


def test_compressed_tensors_with_a_format_for_each_matrix(dense, tmp_path, unrounded_fp4):
    targets = {
        "W4A16_ASYM": ["Linear"],
        "W8A16": ["model.layers.0.mlp.down_proj"],
        "NVFP4A16": [r"re:.*\.o_proj$", "lm_head"],
        "FP8_DYNAMIC": ["re:.*(gate|up)_proj"],
    }
    folders = write_with_compressed_tensors(dense, tmp_path, targets, ignore=[])
    kinds = {"qkv": "int4", "out": "nvfp4", "gate_up": "fp8", "down": "int8", "head": "nvfp4"}
    assert_same_model(*folders, kinds)


def test_gpt_oss_in_mxfp4(tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96, "sliding_window": 8}
    plain = save_tiny_model(tmp_path / "plain", "gpt_oss", **sizes)
    coded = shutil.copytree(plain, tmp_path / "coded")
    values = {}

    def quantise(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu().contiguous()

    torch.manual_seed(0)
    edit_tensors(coded, quantise)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(coded, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": unconverted})
    assert_same_model(coded, plain, {"experts.gate_up": "mxfp4", "experts.down": "mxfp4"}, expert_cache=0)


def write_with_modelopt(folder, tmp_path, recipe, fp8_modules=None):
    # ModelOpt takes ten seconds to import.
    from modelopt.torch import export, quantization

    recipe = copy.deepcopy(getattr(quantization, f"{recipe}_CFG"))
    if fp8_modules:
        recipe["quant_cfg"].append(
            {"quantizer_name": f"{fp8_modules}_quantizer", "cfg": {"num_bits": (4, 3)}}
        )
    model = AutoModelForCausalLM.from_pretrained(folder)
    quantization.quantize(model, recipe, lambda model: model(torch.tensor([prompt(20)])))
    export.export_hf_checkpoint(model, export_dir=tmp_path / "coded")

    tensors = load_file(tmp_path / "coded" / "model.safetensors")
    names = [name for name in tensors if f"{name}_scale" in tensors]
    values = {name: read_with_modelopt(quantization.qtensor, tensors, name) for name in names}
    return tmp_path / "coded", with_values(folder, tmp_path, values)


def read_with_modelopt(qtensor, tensors, name):
    codes = tensors[name]
    scale = tensors[f"{name}_scale"]
    shape = torch.Size((len(codes), SIZES["hidden_size"]))
    if f"{name}_scale_2" in tensors:
        kind = qtensor.NVFP4QTensor
        arguments = {"scale": scale, "double_scale": tensors[f"{name}_scale_2"], "block_sizes": {-1: 16}}
    elif codes.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor
        arguments = {"scale": scale.view(-1, 1), "block_sizes": {-1: 32}}
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP8QTensor
        arguments = {"scale": scale}
    elif scale.dim() == 4:
        kind = qtensor.FP8QTensor
        arguments = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
    else:
        kind = qtensor.FP8QTensor
        arguments = {"scale": scale.view(-1, 1)}
    return kind(shape, torch.float32, codes).dequantize(torch.float32, **arguments).contiguous()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("FP8_DEFAULT", "fp8"),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", "fp8"),
        ("MXFP8_DEFAULT", "mxfp8"),
        ("MXFP4_DEFAULT", "mxfp4"),
        ("NVFP4_DEFAULT", "nvfp4"),
        ("W4A16_NVFP4", "nvfp4"),
    ],
)
def test_modelopt(dense, tmp_path, recipe, kind):
    assert_same_model(*write_with_modelopt(dense, tmp_path, recipe), in_every_layer(kind))


@pytest.mark.slow
@pytest.mark.parametrize("described_in", ["config.json", "hf_quant_config.json"])
def test_modelopt_with_mixed_precision(dense, tmp_path, described_in):
    coded, plain = write_with_modelopt(dense, tmp_path, "NVFP4_DEFAULT", fp8_modules="*self_attn.*_proj.*")
    config = json.loads((coded / "config.json").read_text())
    assert config["quantization_config"]["quant_algo"] == "MIXED_PRECISION"
    if described_in == "hf_quant_config.json":
        edit_config(coded, quantization_config=None)
    assert_same_model(coded, plain, {"qkv": "fp8", "out": "fp8", "gate_up": "nvfp4", "down": "nvfp4"})
