"""Tiny random checkpoints, and ways to run them through the engine and through transformers."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from engine.core.formats.packed import choose_packed_format
from engine.core.hardware import combine
from engine.core.memory_map import MemoryMap
from engine.core.plan import Plan
from engine.core.progress import NoProgress
from engine.core.request import Request, SamplingParams
from engine.core.settings import EngineSettings
from engine.core.sizes import ITEM_BYTES
from engine.device.discovery import describe, find_device, open_device
from engine.engine import Engine
from engine.models.config import read_spec
from engine.planning.builder import LevelBudget, LevelBuilder
from engine.planning.levels import climb, join_levels
from engine.planning.placement import cut_tiles, pack_tiles, stream_planes
from engine.planning.planner import make_plan
from engine.runner.calibration import survey_cells
from engine.runner.runner import Runner
from engine.startup import load_engine, plan_here
from engine.weights.cache.weight_cache import WeightCache
from engine.weights.cell_survey import surveys_for
from engine.weights.checkpoint import Checkpoint

VOCABULARY = 600
WHERE = find_device("auto")
"""With a GPU present, the engine's tests run on it."""


def save_tiny_model(
    folder, family, dtype=torch.float32, shard_size="1GB", edit=None, spread=0.12, towers=None, **fields
):
    """With `towers`, which has the other fields of a multimodal config, `fields` are its text model's."""
    shape = {
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
    }
    torch.manual_seed(0)
    if towers is None:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(shape | fields)))
    else:
        config = AutoConfig.for_model(family, text_config=shape | fields, **deepcopy(towers))
        model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        # transformers starts norms at one and biases at zero, which would hide their omission.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, spread)
            if "A_log" in name:  # memories that last from a token to hundreds
                parameter.uniform_(-6, 1)
            if "conv1d" in name:
                parameter.normal_(0, 0.5)
            if name.endswith("sinks"):
                parameter.normal_(1, 2)
            if name.endswith("router.scale"):
                parameter.uniform_(4, 12)
        for name, tensor in model.state_dict().items():
            if name.endswith(("layer_scalar", "per_expert_scale")):
                tensor.uniform_(0.5, 1.5)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


def as_devices(on):
    """`on` is one device, or a list with one for each stage."""
    return on if isinstance(on, list) else [on]


def plan_of(
    folder,
    *,
    on=None,
    tile_bytes=16384,
    ring_slots=3,
    resident_bits=None,
    cell_bits=None,
    top_kv_tokens=None,
    weight_format=None,
    **settings,
):
    """It neither packs nor speculates unless told to. `resident_bits` packs, and streams all lower bits.
    `cell_bits` does the same in the cell format, and so needs the checkpoint.

    With `top_kv_tokens`, higher levels give weights up for so much KV, and any burst may use them.
    """
    plain = {"kv_tokens": 512} | (
        {} if "speculation" in settings else {"packing": "off", "speculation": "off"}
    )
    settings = EngineSettings(model=str(folder), **(plain | settings))
    spec, draft = read_spec(settings.model), settings.draft_model and read_spec(settings.draft_model)
    card = describe(WHERE, share=1 / settings.gpus_per_replica)
    if on:
        device = as_devices(on)[0]
        card = replace(describe(device.where), fused=device.captures)
    hardware = combine([card] * settings.gpus_per_replica)
    plan = make_plan(spec, hardware, settings, draft, tile_bytes=tile_bytes, ring_slots=ring_slots)
    spec = plan.spec
    if resident_bits is None and cell_bits is None and top_kv_tokens is None and weight_format is None:
        return plan
    tiles = plan.base_level.tiles
    if weight_format is not None:
        tiles = tuple(tile.with_format(weight_format) for tile in tiles)
    if resident_bits is not None:
        formats = {each.name: choose_packed_format(spec, each, plan.dtype) for each in spec.matrices}
        formats = {name: each for name, each in formats.items() if each}
        tiles = pack_tiles(cut_tiles(spec, ITEM_BYTES[plan.dtype], tile_bytes), formats)
        nbytes = sum(
            tile.num_weights * (tile.format.bits - resident_bits) // 8
            for tile in tiles
            if tile.format.is_packed
        )
        tiles = stream_planes(tiles, formats, nbytes)
    if cell_bits is not None:
        spec, tiles = in_cells(plan, Checkpoint(str(folder), spec), tile_bytes, cell_bits)
    level_budget = None
    if top_kv_tokens is not None:
        shared_memory = (MemoryMap(runtime_bytes=0 if hardware.is_cpu else 2**31),) * len(hardware.stages)
        level_budget = LevelBudget(
            kv_tokens=top_kv_tokens, step_tokens=plan.max_step_tokens, shared_memory=shared_memory
        )
    builder = LevelBuilder(
        spec=spec,
        draft_spec=spec.mtp if settings.source == "mtp" else draft,
        hardware=hardware,
        settings=settings,
        dtype=plan.dtype,
        budgets=(),
        deal=tuple(spec.for_stage(stage.spec.own_layers) for stage in plan.base_level.stages),
        tile_bytes=tile_bytes,
        ring_slots=ring_slots,
        source=settings.source,
        experts=plan.base_level.experts,
        level_budget=level_budget,
    )
    base_level = builder.build(tiles, plan.base_level.num_kv_blocks)
    levels = (base_level,)
    if top_kv_tokens is not None:
        chosen = settings.model_copy(update={"speculation": "auto"})  # so that levels may give up planes
        budgets = tuple(stage.budget_bytes for stage in base_level.stage_plans)
        builder = replace(builder, budgets=budgets, settings=chosen)
        levels = join_levels(climb(builder, base_level, top_kv_tokens, within_base_level=True)).levels
    return Plan(levels=levels, burst_level_index=len(levels) - 1, num_host_blocks=plan.num_host_blocks)


def in_cells(plan, source, tile_bytes, resident_bits):
    """The surveyed spec, and its tiles with so many planes resident."""
    device = open_device(WHERE, describe(WHERE))
    surveys = surveys_for(plan.base_level, survey_cells(plan.base_level, source, device, None, NoProgress))
    formats = {name: each.format for name, each in surveys.items() if each.format}
    tiles = pack_tiles(cut_tiles(plan.spec, ITEM_BYTES[plan.dtype], tile_bytes), formats)
    tiles = [tile.with_resident_planes(resident_bits) if tile.matrix in formats else tile for tile in tiles]
    return replace(plan.spec, surveyed_cells=surveys), tuple(tiles)


def load(folder, *, on=None, adjust=lambda plan: plan, grammar_tokenizer=None, **settings):
    """An engine on the device `on`, or on this machine's own. `adjust` may rewrite the plan.

    It has a disk cache only if `disk_cache` names one.
    """
    plan = adjust(plan_of(folder, on=on, **settings))
    devices = as_devices(on) if on else [open_device(WHERE, plan.hardware) for _ in plan.hardware.stages]
    draft = (
        Checkpoint(plan.base_level.draft.spec.name, plan.base_level.draft.spec)
        if "draft_model" in settings or plan.base_level.drafts_with_mtp_head
        else None
    )
    checkpoint = Checkpoint(str(folder), plan.spec)
    cache = WeightCache(settings["disk_cache"], str(folder), checkpoint) if "disk_cache" in settings else None
    runner = Runner(plan, devices, checkpoint, NoProgress, draft, cache)
    return Engine(plan, runner, grammar_tokenizer)


def start(folder, **settings):
    """An engine as users get it, whose plan is corrected by what the checkpoint holds."""
    settings = EngineSettings(model=str(folder), **({"kv_tokens": 512, "speculation": "off"} | settings))
    return load_engine(settings, plan_here(settings), NoProgress)


def edit_tensors(folder, change, file="model.safetensors"):
    """`change` edits the file's tensors in place, as a dict by name."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file, {"format": "pt"})


def prompt(length, seed=0):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def request(name, tokens, seed=0, cache_salt=None, **sampling):
    params = SamplingParams(**({"temperature": 0, "max_tokens": 8} | sampling))
    return Request(name, tokens, params, seed, frozenset(params.stop_token_ids), cache_salt)


def run(engine, *requests):
    """Each request's updates, by its id."""
    for each in requests:
        engine.add(each)
    updates = defaultdict(list)
    while engine.has_work:
        for update in engine.step().outputs:
            updates[update.request_id].append(update)
    return updates


def generate(engine, *requests):
    """Each request's token ids, in the order given."""
    updates = run(engine, *requests)
    return [[token.id for update in updates[each.id] for token in update.tokens] for each in requests]


def last_logits(engine, num_rows):
    """A host copy of the logits of the latest forward pass's first chunks."""
    return engine.runner.level.model.logits[:num_rows].to("cpu", copy=True)


def logits_of_every_step(engine, *requests):
    engine.runs_ahead = False
    for each in requests:
        engine.add(each)
    steps = []
    while engine.has_work:
        steps.append(last_logits(engine, len(engine.step().outputs)))
    return torch.cat(steps)


def oracle_logits(folder, tokens):
    """transformers' logits at every position, in float32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_tiny_chat_model(folder, family="llama", **fields):
    """Random weights under a real tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    return save_tiny_model(folder, family, vocab_size=len(tokenizer) + 64, eos_token_id=2, **fields)
