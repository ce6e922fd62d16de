"""Corrects a plan, which was made from config.json alone, by what the checkpoint's tensors hold."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from llguidance import LLTokenizer

from engine.core.errors import ModelError
from engine.core.formats.base import WeightFormat
from engine.core.formats.cells import CellFormat
from engine.core.formats.packed import PackedFormat, choose_packed_format
from engine.core.plan import Plan
from engine.core.progress import Progress
from engine.core.settings import EngineSettings
from engine.core.sizes import format_size
from engine.core.spec import ModelSpec
from engine.device.base import Device
from engine.planning.free_ram import usable_host_memory
from engine.planning.host_memory import check_host_memory
from engine.planning.planner import make_plan
from engine.runner.calibration import survey_cells, survey_quality
from engine.weights.cache.weight_cache import WeightCache
from engine.weights.cell_survey import SurveyRecords, surveys_for
from engine.weights.checkpoint import Checkpoint
from engine.weights.source import WeightSource
from engine.weights.survey import survey

logger = logging.getLogger(__name__)

# A survey that changes what streams by more than this share is logged.
_NOTABLE_CHANGE = 0.1


class Replanner:
    """The user has seen the first plan already, so this logs what changes."""

    def __init__(self, settings: EngineSettings, progress: Progress, tokenizer: LLTokenizer | None) -> None:
        self._settings = settings
        self._progress = progress
        self._tokenizer = tokenizer

    def open_mtp_head(self, plan: Plan) -> Checkpoint | None:
        """Returns None if the settings rule the head out, or if the checkpoint has no usable one.

        Quantisers often drop the head's tensors, and leave its config as it is.
        """
        spec = plan.spec.mtp
        if spec is None or not self._settings.may_use_mtp_head:
            return None
        try:
            return Checkpoint(spec.name, spec)
        except ModelError as error:
            if self._settings.speculation == "mtp":
                raise
            logger.warning("The MTP head of %s cannot draft. %s", spec.name, error)
            return None

    def as_stored(
        self,
        old: Plan,
        checkpoint: Checkpoint,
        draft_checkpoint: Checkpoint | None,
        mtp_checkpoint: Checkpoint | None,
    ) -> Plan:
        """Plans again if the tensors' types, the head's tie or the MTP head differ from the config."""
        spec = checkpoint.as_stored(old.spec, old.dtype)
        if spec.mtp and self._settings.may_use_mtp_head:
            mtp = mtp_checkpoint.as_stored(spec.mtp, old.dtype) if mtp_checkpoint else None
            spec = replace(spec, mtp=mtp)
        old_draft_spec = old.base_level.draft_model_spec
        draft_spec = None
        if old_draft_spec and draft_checkpoint:
            draft_spec = draft_checkpoint.as_stored(old_draft_spec, old.dtype)
        if spec == old.spec and draft_spec == old_draft_spec:
            return old

        if old.spec.tied and not spec.tied:
            logger.warning("The stored head of %s differs from its embedding, so it is not tied.", spec.name)
        if spec.dtype != old.spec.dtype and self._settings.dtype == "auto":
            logger.warning(
                "The config of %s says %s, but its tensors need %s. "
                "Planning again for that; --dtype changes it.",
                spec.name,
                old.spec.dtype,
                spec.dtype,
            )
        plan = self._plan_again(old, spec, draft_spec)
        for note in plan.notes:
            if note not in old.notes:
                logger.warning(note)
        return plan

    def as_surveyed(
        self, plan: Plan, source: WeightSource, device: Device, cache: WeightCache | None
    ) -> Plan:
        """Plans again with the sizes that the matrices really pack into. The cache may have the surveys."""

        def find_survey(kind: str, make_survey: Callable[[], Any], quality: int = 0) -> Any:
            found = cache.survey(kind, plan.base_level, make_survey, quality) if cache else make_survey()
            device.release()
            return found

        # Either survey may make the planner prefer the other format.
        while True:
            if _uses(plan, CellFormat) and not plan.spec.surveyed_cells:
                make = partial(survey_cells, plan.base_level, source, device, self._tokenizer, self._progress)
                quality = survey_quality(plan.base_level, self._tokenizer)
                plan = self._with_cell_survey(plan, find_survey("cells", make, quality))
            # Synthetic weights always pack as planned.
            elif _uses(plan, PackedFormat) and not plan.spec.surveyed_bits and not self._settings.synthetic:
                make_bits = partial(survey, plan, source, device.where, self._progress)
                plan = self._with_surveyed_bits(plan, find_survey("packed", make_bits))
            else:
                return plan

    def _with_cell_survey(self, old: Plan, records: SurveyRecords) -> Plan:
        spec = replace(old.spec, surveyed_cells=surveys_for(old.base_level, records))
        plan = self._plan_again(old, spec, old.base_level.draft_model_spec)
        if abs(plan.streamed_bytes - old.streamed_bytes) > _NOTABLE_CHANGE * old.streamed_bytes:
            logger.warning(
                "The weights of %s pack into another size than their type suggests. "
                "The plan now streams %s a pass and has a context of %d.",
                spec.name,
                format_size(plan.streamed_bytes),
                plan.max_model_len,
            )
        return plan

    def _with_surveyed_bits(self, old: Plan, surveyed_bits: dict[str, int | None]) -> Plan:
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

        plan = self._plan_again(old, spec, old.base_level.draft_model_spec)
        logger.warning(
            "Of the matrices of %s, %d pack badly and stay raw, and %d pack better than their type "
            "suggests. The plan now streams %s a pass and has a context of %d.",
            spec.name,
            num_unpackable,
            num_smaller,
            format_size(plan.streamed_bytes),
            plan.max_model_len,
        )
        return plan

    def _plan_again(self, old: Plan, spec: ModelSpec, draft_spec: ModelSpec | None) -> Plan:
        plan = make_plan(spec, old.hardware, self._settings, draft_spec, prefill_only=old.prefill_only)
        check_host_memory(plan, *usable_host_memory())
        return plan


def _uses(plan: Plan, format_type: type[WeightFormat]) -> bool:
    return any(isinstance(tile.format, format_type) for tile in plan.base_level.tiles_with_experts)
