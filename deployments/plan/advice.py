"""Plans a slow box again with each change that might help, and ranks the changes that do."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from deployments.plan.box import Box
from deployments.plan.changes import Change, list_changes
from deployments.plan.replan import Trial, run_trials
from deployments.plan.totals import forecast_box_tokens_per_s
from engine.core.plan import Plan
from engine.core.spec import ModelSpec
from engine.planning.forecast import level_for

# A plan is slow if each stream gets less than this.
_SLOW_TOKENS_PER_S = 30
# A smaller gain than this is within the cost model's error.
_MIN_SPEEDUP = 1.1


@dataclass(frozen=True, slots=True)
class Advice:
    """Its fields are also those of each entry of `advice` in `headrace plan --json`."""

    change: str
    lossy: bool
    streams: int
    predicted_tokens_per_s: float
    """For all the streams together, on the whole box."""
    predicted_speedup: float | None
    """None if the box has too little RAM to run the plan without the change."""
    max_model_len: int
    """The context after the change."""


def advise(box: Box, plan: Plan, prompt_tokens: int, stream_counts: Sequence[int]) -> list[Advice]:
    """Returns the changes that help, with the lossless ones first, and then the fastest first.

    It judges by the largest of `stream_counts` that the box admits at once, or else by one stream.
    """
    for num_streams in sorted({1, *stream_counts}, reverse=True):
        if tokens_per_s := forecast_box_tokens_per_s(box, plan, num_streams, prompt_tokens):
            break
    streams_per_replica = ceil(num_streams / box.num_decode_replicas)
    level = level_for(plan, streams_per_replica, prompt_tokens)
    assert tokens_per_s and level, "a plan admits one prompt that fits its context"

    can_run = box.explain_ram_shortage(plan) is None
    waits_for_disk = level.manifest.mapped_share_in_ram < 1
    if can_run and not waits_for_disk and tokens_per_s / num_streams >= _SLOW_TOKENS_PER_S:
        return []

    changes = list(list_changes(box, plan, level, prompt_tokens, streams_per_replica))
    trials = [
        Trial(
            box=change.box,
            spec=plan.spec,
            draft_spec=_find_draft_spec(change, plan),
            num_streams=num_streams,
            prompt_tokens=prompt_tokens,
        )
        for change in changes
    ]

    advice = []
    for change, outcome in zip(changes, run_trials(trials), strict=True):
        if outcome is None:
            continue
        speedup = outcome.tokens_per_s / tokens_per_s if can_run else None
        if speedup is None or speedup >= _MIN_SPEEDUP:
            advice.append(
                Advice(
                    change=change.description,
                    lossy=change.is_lossy,
                    streams=num_streams,
                    predicted_tokens_per_s=outcome.tokens_per_s,
                    predicted_speedup=speedup,
                    max_model_len=outcome.max_model_len,
                )
            )
    return sorted(advice, key=lambda each: (each.lossy, -each.predicted_tokens_per_s))


def _find_draft_spec(change: Change, old_plan: Plan) -> ModelSpec | None:
    """Returns the draft model that the box has after the change."""
    old_draft_spec = old_plan.base_level.draft_model_spec
    if change.box.config.draft_model and old_draft_spec:
        return old_draft_spec
    return change.draft_spec
