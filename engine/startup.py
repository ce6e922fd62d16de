"""From settings to a plan, and from a plan to a loaded engine."""

import logging
from contextlib import closing
from dataclasses import replace

from llguidance import LLTokenizer
from tqdm import tqdm

from engine.core.errors import ModelError
from engine.core.hardware import Hardware
from engine.core.plan import Plan
from engine.core.planes import packed_bits
from engine.core.settings import EngineSettings
from engine.core.sizes import format_size
from engine.core.spec import ModelSpec
from engine.device.discovery import describe, find_device, open_device
from engine.device.requirements import check_triton_can_build
from engine.engine import Engine
from engine.models.config import is_shape, read_spec
from engine.planning.host_memory import check_host_memory, host_share_bytes, usable_host_memory
from engine.planning.planner import make_plan
from engine.runner.runner import Runner
from engine.weights.checkpoint import Checkpoint
from engine.weights.packing import survey
from engine.weights.source import Progress
from engine.weights.synthetic import SyntheticWeights

logger = logging.getLogger(__name__)


def plan_for(settings: EngineSettings, hardware: Hardware, prefill_only: bool = False) -> Plan:
    """Reads only config.json."""
    draft = None if settings.draft_model is None else read_spec(settings.draft_model)
    return make_plan(read_spec(settings.model), hardware, settings, draft, prefill_only=prefill_only)


def hardware_here(device: str, card_share: float = 1, replicas: int = 0) -> Hardware:
    """For one of so many replicas on this machine or, with none, for an engine in this process."""
    hardware = describe(find_device(device), card_share)
    return replace(hardware, host_bytes=host_share_bytes(usable_host_memory()[0], hardware.is_cpu, replicas))


def plan_here(settings: EngineSettings, hardware: Hardware | None = None, prefill_only: bool = False) -> Plan:
    """The plan for this machine. Refuses what cannot load."""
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
    """The engine's plan differs from the one given if the weights are not as the config suggests."""
    check_host_memory(plan, *usable_host_memory())  # again, since a download may lie between plan and load
    where = find_device(settings.device)
    draft = plan.base_level.draft.spec if plan.base_level.draft and settings.draft_model else None
    if settings.synthetic:
        device = open_device(where, plan.hardware)
        draft_source = SyntheticWeights(where) if draft else None
        return Engine(
            plan, Runner(plan, device, SyntheticWeights(where), progress, draft_source), grammar_tokenizer
        )

    checkpoint = Checkpoint(plan.spec.name, plan.spec)
    draft_checkpoint = Checkpoint(draft.name, draft) if draft else None
    with closing(checkpoint.digest):  # it is computed beside all that follows
        stored_spec = checkpoint.as_stored(plan.spec, plan.dtype)
        stored_draft = draft_checkpoint.as_stored(draft, plan.dtype) if draft and draft_checkpoint else None
        if stored_spec != plan.spec or stored_draft != draft:
            plan = _plan_as_stored(plan, stored_spec, settings, stored_draft)
        device = open_device(where, plan.hardware)
        if any(
            tile.packed
            for tile in (
                *plan.base_level.tiles,
                *(plan.base_level.experts.tiles if plan.base_level.experts else ()),
            )
        ):
            plan = _revise(plan, settings, stored_draft, survey(plan, checkpoint, where, progress))
            device.release()
        return Engine(plan, Runner(plan, device, checkpoint, progress, draft_checkpoint), grammar_tokenizer)


def _plan_as_stored(old: Plan, spec: ModelSpec, settings: EngineSettings, draft: ModelSpec | None) -> Plan:
    """The old plan has been shown already, so this says what changes."""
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


def _plan_again(plan: Plan, spec: ModelSpec, settings: EngineSettings, draft: ModelSpec | None) -> Plan:
    plan = make_plan(spec, plan.hardware, settings, draft, prefill_only=plan.prefill_only)
    check_host_memory(plan, *usable_host_memory())
    return plan


def _revise(
    plan: Plan, settings: EngineSettings, draft: ModelSpec | None, bits: dict[str, int | None]
) -> Plan:
    spec = plan.spec
    surprises = [
        each.name
        for each in (*spec.matrices, *spec.experts)
        if bits[each.name] != packed_bits(spec, each, plan.dtype)
    ]
    if not surprises:
        return plan
    plan = _plan_again(plan, replace(spec, surveyed_bits=bits), settings, draft)
    raw = sum(bits[name] is None for name in surprises)
    logger.warning(
        "Of the matrices of %s, %d pack badly and stay raw, and %d pack better than their type suggests. "
        "The plan now streams %s a pass and has a context of %d.",
        *(spec.name, raw, len(surprises) - raw, format_size(plan.streamed_bytes), plan.max_model_len),
    )
    return plan
