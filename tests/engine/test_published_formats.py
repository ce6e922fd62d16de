"""The variants of quantised checkpoints, and those that are refused."""

import json
import shutil
from zlib import crc32

import pytest
import torch
import transformers
from safetensors.torch import load_file

from engine.core.errors import ModelError
from engine.models.config import read_spec
from tests.engine.test_architectures import FAMILIES
from tests.engine.test_families import decode_beside_oracle, edit_config
from tests.engine.test_quantisation import FORMATS, GROUP, is_projection, publish, words
from tests.support.models import (
    MIXTURE,
    edit_tensors,
    load,
    logits_of_every_step,
    prompt,
    request,
    save_tiny_model,
    start,
)

UP = "model.layers.1.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
FLOAT8 = {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4}


def unstack_experts(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        prefix, stack = name.rsplit(".", 1)
        modules = ("gate_proj", "up_proj") if stack == "gate_up_proj" else ("down_proj",)
        for index, matrix in enumerate(tensors.pop(name)):
            for module, rows in zip(modules, matrix.chunk(len(modules)), strict=True):
                tensors[f"{prefix}.{index}.{module}.weight"] = rows.clone()


def assert_same_model(coded, plain):
    engine = load(coded, resident_layers=1)
    assert engine.plan.spec.quantisation
    torch.testing.assert_close(*decode_beside_oracle(engine, plain, prompt(20)), atol=2e-4, rtol=2e-4)


def write_gptq(tiny, tmp_path, config, make_zeros, pack_zeros, seed_of_order=None):
    """A GPTQ checkpoint with these zero points, and a plain one with the same values."""
    bits = config["bits"]
    coded = shutil.copytree(tiny, tmp_path / "coded")
    plain = shutil.copytree(tiny, tmp_path / "plain")
    values = {}

    def quantise(tensors):
        for name in list(filter(is_projection, tensors)):
            rows, columns = tensors.pop(name).shape
            codes = torch.randint(2**bits, (rows, columns))
            zeros = make_zeros((columns // GROUP, rows))
            scales = ((torch.rand(zeros.shape) + 0.5) * 0.3 / 2**bits).half()
            group = torch.arange(columns) // GROUP
            stem = name.removesuffix("weight")
            if seed_of_order:
                generator = torch.Generator().manual_seed(seed_of_order(name))
                group = group[torch.randperm(columns, generator=generator)]
                tensors[f"{stem}g_idx"] = group.int()
            values[name] = (codes - zeros[group].T) * scales[group].T.float()
            tensors[f"{stem}qweight"] = words(codes, bits).T.contiguous()
            tensors[f"{stem}qzeros"] = pack_zeros(zeros)
            tensors[f"{stem}scales"] = scales

    torch.manual_seed(0)
    edit_tensors(coded, quantise)
    edit_config(coded, quantization_config=config)
    edit_tensors(
        plain, lambda tensors: tensors.update({name: each.contiguous() for name, each in values.items()})
    )
    return coded, plain


@pytest.mark.parametrize(
    ("bits", "layout", "stored"), [(4, "gptq", 7), (4, "gptq", 8), (4, "gptq_v2", 7), (8, "gptq", 128)]
)
def test_a_symmetric_zero_is_the_middle_code_whichever_convention_stored_it(
    tiny, tmp_path, bits, layout, stored
):
    folders = write_gptq(
        tiny,
        tmp_path,
        GPTQ | {"bits": bits, "sym": True, "checkpoint_format": layout},
        make_zeros=lambda shape: torch.full(shape, 2 ** (bits - 1)),
        pack_zeros=lambda zeros: words(torch.full_like(zeros, stored), bits),
    )
    assert_same_model(*folders)


@pytest.mark.parametrize(
    ("meta", "pack_zeros"),
    [
        # GPTQModel 7.7 converts to the older format by one subtraction from each packed word.
        ({"quantizer": ["gptqmodel:7.7.0"]}, lambda zeros: words(zeros, 4) - 0x11111111),
        ({"quantizer": ["gptqmodel:7.10.0"]}, lambda zeros: words((zeros - 1) % 16, 4)),
        (None, lambda zeros: words((zeros - 1) % 16, 4)),
    ],
    ids=["by word", "by field in a later GPTQModel", "by field"],
)
def test_a_zero_point_of_0_leaves_its_neighbours_as_they_were(tiny, tmp_path, meta, pack_zeros):
    config = GPTQ | {"sym": False, "meta": meta}
    assert_same_model(*write_gptq(tiny, tmp_path, config, lambda shape: torch.randint(16, shape), pack_zeros))


def write_desc_act(folder, tmp_path, bits, seed_of_order):
    return write_gptq(
        folder,
        tmp_path,
        GPTQ | {"bits": bits, "desc_act": True, "checkpoint_format": "gptq_v2"},
        make_zeros=lambda shape: torch.randint(-1, 2, shape) + 2 ** (bits - 1),
        pack_zeros=lambda zeros: words(zeros, bits),
        seed_of_order=seed_of_order,
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_desc_act_keeps_its_codes_in_dense_matrices_and_experts_and_in_the_disk_cache(tmp_path, bits):
    sizes = MIXTURE | {"moe_intermediate_size": 64}
    folder = save_tiny_model(tmp_path / "model", "qwen3_moe", **sizes)
    # Matrices with the same input have the same order, and each expert has its own.
    coded, plain = write_desc_act(folder, tmp_path, bits, lambda name: crc32(name.rsplit(".", 2)[0].encode()))
    for _ in ("writes the cache", "reads it"):
        engine = start(coded, resident_layers=1, expert_cache=0, disk_cache=str(tmp_path / "cache"))
        spec = engine.plan.spec
        assert all(
            each.scheme.rows_per_order for each in (*spec.matrices, *spec.experts) if not each.sensitive
        )
        torch.testing.assert_close(*decode_beside_oracle(engine, plain, prompt(20)), atol=2e-4, rtol=2e-4)


def test_matrices_whose_orders_differ_are_dequantised_before_they_are_stacked(tiny, tmp_path):
    coded, plain = write_desc_act(tiny, tmp_path, 4, lambda name: crc32(name.encode()))
    engine = start(coded)
    quantised = {each.name.split(".")[1] for each in engine.plan.spec.matrices if each.scheme}
    assert quantised == {"out", "down"}
    torch.testing.assert_close(*decode_beside_oracle(engine, plain, prompt(20)), atol=2e-4, rtol=2e-4)


def test_gptqmodels_dynamic_rules_give_matrices_other_formats(tiny, tmp_path):
    coded, plain = publish(tiny, tmp_path / "narrow", "gptq")
    wide_coded, wide_plain = publish(tiny, tmp_path / "wide", "gptq v2, 8 bits")
    for folder, wide in ((coded, wide_coded), (plain, wide_plain)):
        downs = {
            name: each for name, each in load_file(wide / "model.safetensors").items() if "down_" in name
        }
        edit_tensors(folder, lambda tensors, downs=downs: tensors.update(downs))
    overrides = {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}
    edit_config(coded, quantization_config=GPTQ | {"dynamic": {r"+:.*\.down_proj": overrides}})
    kinds = {each.name.split(".")[1]: each.scheme.kind for each in read_spec(str(coded)).matrices[:-1]}
    assert kinds == {"qkv": "int4", "out": "int4", "gate_up": "int4", "down": "int8"}
    assert_same_model(coded, plain)


def test_a_container_named_in_ignore_leaves_its_children_quantised(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    ignore = ["model.language_model.layers.0.mlp", "model.language_model.layers.1.mlp.down_proj", "lm_head"]
    edit_config(tmp_path, quantization_config=compressed(ignore=ignore))
    assert [each.name for each in read_spec(str(tmp_path)).matrices if not each.scheme] == ["1.down", "head"]


@pytest.mark.parametrize(
    "target",
    [r"re:.*language_model.*mlp\.", r"re:^model[.]language_model[.]layers.*mlp", r"re:language_model.*mlp"],
)
def test_a_regex_may_name_a_module_as_a_multimodal_model_does(tiny, tmp_path, target):
    shutil.copy(tiny / "config.json", tmp_path)
    groups = {"group_0": {"weights": FLOAT8, "targets": [target]}}
    edit_config(tmp_path, quantization_config=compressed(config_groups=groups))
    quantised = {each.name.split(".")[1] for each in read_spec(str(tmp_path)).matrices if each.scheme}
    assert quantised == {"gate_up", "down"}


@pytest.mark.parametrize("layout", ["stacked", "stacked and transposed", "under moe"])
def test_other_layouts_of_quantised_experts(tmp_path, layout):
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 96, "num_hidden_layers": 1}
    if layout == "under moe":
        family, fields = FAMILIES["gemma4_moe"]
        fields = {key: value for key, value in fields.items() if key != "towers"} | {
            "moe_intermediate_size": 96
        }
        folder = save_tiny_model(tmp_path / "model", f"{family}_text", **fields)
    else:
        folder = save_tiny_model(tmp_path / "model", "qwen3_moe", **MIXTURE | sizes)
    edit_tensors(folder, unstack_experts)
    coded, _ = publish(folder, tmp_path, "fp8 blocks", spared=lambda key: ".experts." not in key)
    other = shutil.copytree(coded, tmp_path / "other")

    def rearrange(tensors):
        experts = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
        if layout == "under moe":
            tensors |= {name.replace(".experts.", ".moe.experts."): each for name, each in experts.items()}
            return
        prefix = "model.layers.0.mlp.experts"
        for suffix in ("", "_scale_inv"):
            for stack, modules in (("gate_up", ("gate", "up")), ("down", ("down",))):
                names = [
                    [f"{prefix}.{index}.{each}_proj.weight{suffix}" for each in modules] for index in range(8)
                ]
                stacked = torch.stack([torch.cat([experts[name] for name in each]) for each in names])
                tensors[f"{prefix}.{stack}_proj{suffix}"] = (
                    stacked if layout == "stacked" else stacked.mT
                ).contiguous()

    edit_tensors(other, rearrange)
    engines = [start(each) for each in (coded, other)]
    assert all(each.scheme for each in engines[1].plan.spec.experts)
    assert torch.equal(*(logits_of_every_step(engine, request("a", prompt(20))) for engine in engines))


def test_matrices_that_the_config_wrongly_lists_as_unquantised_keep_their_codes(tiny, tmp_path):
    coded, _ = publish(tiny, tmp_path, "awq")
    edit_config(coded, quantization_config=FORMATS["awq"][0] | {"modules_to_not_convert": ["mlp"]})
    assert all(each.scheme for each in start(coded).plan.spec.matrices[:-1])


def test_a_config_that_calls_asymmetric_zeros_symmetric_is_refused(tiny, tmp_path):
    coded, _ = publish(tiny, tmp_path, "gptq")
    edit_config(coded, quantization_config=GPTQ | {"sym": True})
    with pytest.raises(ModelError, match=r"says sym, but .*qzeros"):
        load(coded)


def test_quantize_config_json_completes_config_json_and_may_not_contradict_it(tiny, tmp_path):
    coded, plain = publish(tiny, tmp_path, "gptq v2, 8 bits")
    config = {"quant_method": "gptq", "bits": 8, "group_size": -1}
    edit_config(coded, quantization_config=config)
    (coded / "quantize_config.json").write_text(json.dumps(config | {"checkpoint_format": "gptq_v2"}))
    assert_same_model(coded, plain)
    edit_config(coded, quantization_config=config | {"checkpoint_format": "gptq"})
    with pytest.raises(ModelError, match=r"quantize_config\.json sets checkpoint_format"):
        load(coded)


@pytest.mark.parametrize(
    ("name", "last", "change", "cause"),
    [
        ("fp8 rows", "weight_scale", lambda scales: scales.to(torch.uint8), "is U8"),
        ("fp8 blocks", "weight_scale_inv", lambda scales: scales.to(torch.int32), "is I32"),
        ("fp8 blocks", "weight_scale_inv", lambda scales: scales[0, 0].clone(), "has shape"),
        ("fp8 rows", "weight", lambda codes: codes.float(), "_scale.* does not describe"),
        ("awq", "scales", lambda scales: scales.view(torch.int16), "is I16"),
        ("gptq", "g_idx", torch.zeros_like, "groups of group_size"),
        ("gptq", "g_idx", lambda groups: groups.float(), "is F32"),
    ],
)
def test_a_tensor_that_is_not_as_its_format_says_is_refused_by_name(
    tiny, tmp_path, name, last, change, cause
):
    coded, _ = publish(tiny, tmp_path, name)
    key = f"{UP}.{last}"
    edit_tensors(coded, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(ModelError, match=f"{key}.*{cause}"):
        load(coded)


@pytest.mark.parametrize(
    ("name", "last"), [("fp8 rows", "weight_zero_point"), ("fp8 blocks", "weight_scale"), ("awq", "weight")]
)
def test_a_tensor_that_its_format_does_not_have_is_refused_by_name(tiny, tmp_path, name, last):
    coded, _ = publish(tiny, tmp_path, name)
    edit_tensors(coded, lambda tensors: tensors.update({f"{UP}.{last}": torch.ones(160, 1)}))
    with pytest.raises(ModelError, match=f"{UP}.{last}"):
        load(coded)


def compressed(weights=FLOAT8, **fields):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}} | fields


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "disagree"),
        ({"quant_method": "awq", "w_bit": 8}, "8 bits"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "dynamic": {"+:.*down_proj": {"bits": 8}}}, "8 bits"),
        # GPTQModel's FP8 divides by the scales that others multiply by.
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        (compressed(FLOAT8 | {"symmetric": False}), "symmetric"),
        (compressed(FLOAT8 | {"actorder": "group"}), "actorder"),
        (compressed(FLOAT8 | {"strategy": "tensor_group"}), "tensor_group"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(format="dense"), "dense"),
        (compressed({"type": "int", "num_bits": 3}, format="pack-quantized"), "int3"),
        (compressed(FLOAT4 | {"group_size": 32}, format="nvfp4-pack-quantized"), "groups of 32"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantization_key_that_would_be_dropped_is_refused_by_name(tiny, tmp_path, config, cause):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(ModelError, match=cause):
        read_spec(str(tmp_path))


@pytest.mark.parametrize("name", ["GPTQConfig", "AwqConfig", "FineGrainedFP8Config"])
def test_every_key_that_transformers_writes_is_understood(tiny, tmp_path, name):
    arguments = {"bits": 4} if name == "GPTQConfig" else {}
    shutil.copy(tiny / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=getattr(transformers, name)(**arguments).to_dict())
    assert read_spec(str(tmp_path)).quantisation


def test_the_keys_of_qwens_own_fp8_checkpoints_are_understood(tiny, tmp_path):
    coded, plain = publish(tiny, tmp_path, "fp8 blocks")
    config = json.loads((coded / "config.json").read_text())["quantization_config"]
    keys = {"activation_scheme": "dynamic", "weight_per_tensor": False, "act_per_tensor": False}
    edit_config(coded, quantization_config=config | keys)
    assert_same_model(coded, plain)


def test_unquantised_tensors_keep_their_type_when_the_config_names_another(tiny, tmp_path):
    right, _ = publish(tiny, tmp_path, "awq")
    wrong = shutil.copytree(right, tmp_path / "wrong")
    edit_config(wrong, dtype="float16")
    one = request("a", prompt(12), max_tokens=2)
    assert torch.equal(logits_of_every_step(start(wrong), one), logits_of_every_step(start(right), one))
