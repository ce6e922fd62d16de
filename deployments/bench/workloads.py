"""Drives an engine with steady batches, and times its passes."""

from dataclasses import dataclass
from random import Random
from time import perf_counter

from engine.core.errors import PlanError
from engine.core.events import StepReport
from engine.core.plan import BLOCK_TOKENS, Plan, blocks_for
from engine.core.request import Request, SamplingParams
from engine.engine import Engine


@dataclass(frozen=True, slots=True)
class Workload:
    streams: int
    prompt_tokens: int
    output_tokens: int
    prefill_tokens: int = 0
    """A fresh prompt of this length rides along with every timed pass."""
    temperature: float = 0.0
    top_p: float = 1.0

    def prefill_room(self, plan: Plan) -> int:
        """The longest chunk that fits beside the streams. Negative if they do not fit themselves."""
        length = self.prompt_tokens + self.output_tokens
        if self.streams > plan.max_sequences or length > plan.max_model_len:
            return -1
        spare_blocks = plan.burst_level.num_kv_blocks - self.streams * (
            blocks_for(length) + plan.num_state_blocks
        )
        return min(
            max(spare_blocks - plan.num_state_blocks, min(spare_blocks, 0)) * BLOCK_TOKENS,
            plan.max_step_tokens - self.streams if self.streams < plan.max_sequences else 0,
            plan.max_model_len - 1,
        )

    def check_fits(self, plan: Plan) -> None:
        if self.prefill_tokens > self.prefill_room(plan):
            raise PlanError(
                f"{self.streams} streams of {self.prompt_tokens} + {self.output_tokens} tokens and a chunk "
                f"of {self.prefill_tokens} do not fit: the plan has "
                f"{plan.burst_level.kv_tokens} tokens of KV, a "
                f"context of {plan.max_model_len}, and passes of {plan.max_step_tokens} tokens and "
                f"{plan.max_sequences} sequences. Raise --kv-tokens, or lower --streams or --prefill-tokens."
            )


@dataclass(frozen=True, slots=True)
class Timing:
    level: int
    """The plan's, in the last pass."""
    passes: int
    pass_s: float
    """The mean, by the host's clock, with scheduling and sampling."""
    draft_s: float
    """The mean time spent drafting before a pass."""
    stall_s: float
    """The mean time that compute waited for the link, by the device's clock."""
    tokens_per_pass: float
    """For each stream."""
    draft_tokens: float
    """How many drafted tokens a pass verified for each stream."""
    streamed_bytes: float
    """The mean, with missed experts."""
    expert_hit_rate: float | None


def time_passes(engine: Engine, workload: Workload, random: Random) -> Timing:
    """Times only passes in which every stream decodes."""

    def add(name: str, prompt_tokens: int, max_tokens: int) -> None:
        prompt = [random.randrange(engine.limits.vocabulary) for _ in range(prompt_tokens)]
        params = SamplingParams(max_tokens=max_tokens, temperature=workload.temperature, top_p=workload.top_p)
        engine.add(Request(name, prompt, params, seed=random.getrandbits(63)))

    def step() -> StepReport:
        if workload.prefill_tokens:
            add("prefill", workload.prefill_tokens, 1)
        report = engine.step()
        drafted = report.drafting.verified_tokens if report.drafting else 0
        assert report.token_count - drafted == workload.streams + workload.prefill_tokens
        assert not any(update.error for update in report.updates)
        return report

    engine.scheduler.resize(0)  # an earlier workload may have grown the pool
    names = {f"stream-{index}" for index in range(workload.streams)}
    for name in sorted(names):
        add(name, workload.prompt_tokens, workload.output_tokens)

    def any_ended(report: StepReport) -> bool:
        return any(update.is_last for update in report.updates if update.request_id in names)

    started: set[str] = set()
    ended = False
    while started != names and not ended:
        report = engine.step()
        started.update(update.request_id for update in report.updates)
        ended = any_ended(report)
    if ended or any_ended(step()):  # one pass settles the ring
        raise PlanError(
            "The streams would end before a pass of all of them could be timed. Raise --output-tokens."
        )

    began_s, reports = perf_counter(), [step()]
    while not any_ended(reports[-1]):
        reports.append(step())
    spent_s, passes = perf_counter() - began_s, len(reports)
    for name in names:
        engine.abort(name)
    draftings = [report.drafting for report in reports if report.drafting]
    draft_s = sum(each.duration_s for each in draftings)
    tokens = sum(len(u.tokens) for report in reports for u in report.updates if u.request_id in names)
    hits, misses, _ = map(sum, zip(*(report.times.experts for report in reports), strict=True))
    return Timing(
        engine.stats().level,
        passes,
        pass_s=(spent_s - draft_s) / passes,
        draft_s=draft_s / passes,
        stall_s=sum(report.times.stall_s for report in reports) / passes,
        tokens_per_pass=tokens / passes / workload.streams,
        draft_tokens=sum(each.verified_tokens for each in draftings) / passes / workload.streams,
        streamed_bytes=sum(report.times.streamed_bytes for report in reports) / passes,
        expert_hit_rate=hits / (hits + misses) if hits + misses else None,
    )
