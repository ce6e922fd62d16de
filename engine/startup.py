"""Turns settings into a plan, and a plan into a loaded engine."""

import logging
from contextlib import closing
from dataclasses import replace

from llguidance import LLTokenizer
from tqdm import tqdm

from engine.core.errors import ModelError
from engine.core.formats.base import WeightFormat
from engine.core.formats.cells import CellFormat
from engine.core.formats.packed import PackedFormat, choose_packed_format
from engine.core.hardware import Hardware
from engine.core.plan import Plan
from engine.core.settings import EngineSettings
from engine.core.sizes import format_size
from engine.core.spec import ModelSpec
from engine.device.base import Device
from engine.device.discovery import describe, find_device, open_device
from engine.device.requirements import check_triton_can_build
from engine.engine import Engine
from engine.models.config import is_shape, read_spec
from engine.planning.free_ram import usable_host_memory
from engine.planning.host_memory import check_host_memory, host_share_bytes
from engine.planning.planner import make_plan
from engine.runner.calibration import survey_cells
from engine.runner.runner import Runner
from engine.weights.checkpoint import Checkpoint
from engine.weights.source import Progress, WeightSource
from engine.weights.survey import survey
from engine.weights.synthetic import SyntheticWeights

logger = logging.getLogger(__name__)

# A survey that changes what streams by more than this share is logged.
_NOTABLE_CHANGE = 0.1


def plan_for(settings: EngineSettings, hardware: Hardware, prefill_only: bool = False) -> Plan:
    """Plans for any hardware. It reads only the models' config.json."""
    draft = None if settings.draft_model is None else read_spec(settings.draft_model)
    return make_plan(read_spec(settings.model), hardware, settings, draft, prefill_only=prefill_only)


def hardware_here(device: str, card_share: float = 1, replicas: int = 0) -> Hardware:
    """Describes this machine to one of its `replicas`. With 0, the engine runs in this process."""
    hardware = describe(find_device(device), card_share)
    usable_bytes, _ = usable_host_memory()
    return replace(hardware, host_bytes=host_share_bytes(usable_bytes, hardware.is_cpu, replicas))


def plan_here(settings: EngineSettings, hardware: Hardware | None = None, prefill_only: bool = False) -> Plan:
    """Plans for this machine, and raises if the model could not load here."""
    for model in (settings.model, settings.draft_model):
        if model and is_shape(model) and not settings.synthetic:
            raise ModelError(f"{model} is a built-in shape with no weights; add --synthetic.")
    plan = plan_for(settings, hardware or hardware_here(settings.device), prefill_only)
    if plan.hardware.fused:
        check_triton_can_build()
    check_host_memory(plan, *usable_host_memory())
    return plan


def load_engine(
    settings: EngineSettings,
    plan: Plan,
    progress: Progress = tqdm,
    grammar_tokenizer: LLTokenizer | None = None,
) -> Engine:
    """Loads the model. It plans again if the tensors turn out to differ from what the config says."""
    # Free RAM may have changed since the plan was made.
    check_host_memory(plan, *usable_host_memory())
    where = find_device(settings.device)
    draft_spec = None
    if plan.base_level.draft and settings.draft_model:
        draft_spec = plan.base_level.draft.spec

    if settings.synthetic:
        device = open_device(where, plan.hardware)
        source = SyntheticWeights(where)
        if _uses(plan, CellFormat):
            plan = _survey_cells(plan, settings, source, device, grammar_tokenizer, progress)
        runner = Runner(plan, device, source, progress, SyntheticWeights(where) if draft_spec else None)
        return Engine(plan, runner, grammar_tokenizer)

    checkpoint = Checkpoint(plan.spec.name, plan.spec)
    draft_checkpoint = Checkpoint(draft_spec.name, draft_spec) if draft_spec else None
    # The checkpoint is hashed in the background during all that follows.
    with closing(checkpoint.digest):
        stored_spec = checkpoint.as_stored(plan.spec, plan.dtype)
        stored_draft_spec = None
        if draft_spec and draft_checkpoint:
            stored_draft_spec = draft_checkpoint.as_stored(draft_spec, plan.dtype)
        if stored_spec != plan.spec or stored_draft_spec != draft_spec:
            plan = _plan_as_stored(plan, stored_spec, settings, stored_draft_spec)

        device = open_device(where, plan.hardware)
        # Either survey may make the planner prefer the other format.
        while True:
            if _uses(plan, CellFormat) and not plan.spec.surveyed_cells:
                plan = _survey_cells(plan, settings, checkpoint, device, grammar_tokenizer, progress)
            elif _uses(plan, PackedFormat) and not plan.spec.surveyed_bits:
                surveyed_bits = survey(plan, checkpoint, where, progress)
                plan = _plan_as_surveyed(plan, surveyed_bits, settings, stored_draft_spec)
                device.release()
            else:
                break
        return Engine(plan, Runner(plan, device, checkpoint, progress, draft_checkpoint), grammar_tokenizer)


def _uses(plan: Plan, format_type: type[WeightFormat]) -> bool:
    level = plan.base_level
    expert_tiles = level.experts.tiles if level.experts else ()
    return any(isinstance(tile.format, format_type) for tile in (*level.tiles, *expert_tiles))


def _survey_cells(
    old: Plan,
    settings: EngineSettings,
    source: WeightSource,
    device: Device,
    tokenizer: LLTokenizer | None,
    progress: Progress,
) -> Plan:
    """Plans again with the sizes that the matrices really have in cells."""
    surveys = survey_cells(old.base_level, source, device, tokenizer, progress)
    device.release()
    plan = _plan_again(old, replace(old.spec, surveyed_cells=surveys), settings, draft=None)
    if abs(plan.streamed_bytes - old.streamed_bytes) > _NOTABLE_CHANGE * old.streamed_bytes:
        logger.warning(
            "The weights of %s pack into another size than their type suggests. "
            "The plan now streams %s a pass and has a context of %d.",
            plan.spec.name,
            format_size(plan.streamed_bytes),
            plan.max_model_len,
        )
    return plan


def _plan_as_stored(old: Plan, spec: ModelSpec, settings: EngineSettings, draft: ModelSpec | None) -> Plan:
    """The user has seen the old plan already, so this logs what changes."""
    if old.spec.tied and not spec.tied:
        logger.warning("The stored head of %s differs from its embedding, so it is not tied.", spec.name)
    if spec.dtype != old.spec.dtype and settings.dtype == "auto":
        logger.warning(
            "The config of %s says %s, but its tensors need %s. Planning again for that; --dtype changes it.",
            spec.name,
            old.spec.dtype,
            spec.dtype,
        )
    plan = _plan_again(old, spec, settings, draft)
    for note in plan.notes:
        if note not in old.notes:
            logger.warning(note)
    return plan


def _plan_as_surveyed(
    old: Plan, surveyed_bits: dict[str, int | None], settings: EngineSettings, draft: ModelSpec | None
) -> Plan:
    """Plans again if any matrix packs into another size than the old plan assumed."""
    spec = old.spec
    num_unpackable = 0
    num_smaller = 0
    for matrix in (*spec.matrices, *spec.experts):
        assumed_format = choose_packed_format(spec, matrix, old.dtype)
        code_bits = surveyed_bits[matrix.name]
        if assumed_format is None or code_bits == assumed_format.code_bits:
            continue
        if code_bits is None:
            num_unpackable += 1
        else:
            num_smaller += 1
    spec = replace(spec, surveyed_bits=surveyed_bits)
    if num_unpackable == 0 and num_smaller == 0:
        return old.replace_in_levels(spec=spec)

    plan = _plan_again(old, spec, settings, draft)
    logger.warning(
        "Of the matrices of %s, %d pack badly and stay raw, and %d pack better than their type suggests. "
        "The plan now streams %s a pass and has a context of %d.",
        spec.name,
        num_unpackable,
        num_smaller,
        format_size(plan.streamed_bytes),
        plan.max_model_len,
    )
    return plan


def _plan_again(old: Plan, spec: ModelSpec, settings: EngineSettings, draft: ModelSpec | None) -> Plan:
    plan = make_plan(spec, old.hardware, settings, draft, prefill_only=old.prefill_only)
    check_host_memory(plan, *usable_host_memory())
    return plan
