"""Drives an engine with steady batches, and times its passes."""

from dataclasses import dataclass
from random import Random
from time import perf_counter

from engine.core.errors import PlanError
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
        return min(
            plan.kv_tokens - self.streams * blocks_for(length) * BLOCK_TOKENS,
            plan.step_tokens - self.streams if self.streams < plan.max_sequences else 0,
            plan.max_model_len - 1,
        )

    def check_fits(self, plan: Plan) -> None:
        if self.prefill_tokens > self.prefill_room(plan):
            raise PlanError(
                f"{self.streams} streams of {self.prompt_tokens} + {self.output_tokens} tokens and a chunk "
                f"of {self.prefill_tokens} do not fit: the plan has {plan.kv_tokens} tokens of KV, a context "
                f"of {plan.max_model_len}, and passes of {plan.step_tokens} tokens and {plan.max_sequences} "
                "sequences. Raise --kv-tokens, or lower --streams or --prefill-tokens."
            )


@dataclass(frozen=True, slots=True)
class Timing:
    passes: int
    pass_s: float
    """The mean, by the host's clock, with scheduling and sampling."""
    stall_s: float
    """The mean time that compute waited for the link, by the device's clock."""


def time_passes(engine: Engine, workload: Workload, random: Random) -> Timing:
    """Times only passes in which every stream decodes."""

    def add(name: str, prompt_tokens: int, max_tokens: int) -> None:
        prompt = [random.randrange(engine.limits.vocabulary) for _ in range(prompt_tokens)]
        params = SamplingParams(max_tokens=max_tokens, temperature=workload.temperature, top_p=workload.top_p)
        engine.add(Request(name, prompt, params, seed=random.getrandbits(63)))

    def step() -> tuple[float, float]:
        if workload.prefill_tokens:
            add("prefill", workload.prefill_tokens, 1)
        report = engine.step()
        assert report.token_count == workload.streams + workload.prefill_tokens
        assert not any(update.error for update in report.updates)
        return perf_counter(), report.times.stall_s

    names = [f"stream-{index}" for index in range(workload.streams)]
    for name in names:
        add(name, workload.prompt_tokens, workload.output_tokens)
    started: set[str] = set()
    lead = 0  # passes that the first stream has had before the last one starts
    while len(started) < len(names):
        started.update(update.request_id for update in engine.step().updates)
        lead += bool(started)

    passes = workload.output_tokens - lead - 1  # one settles the ring
    if passes < 1:
        raise PlanError("The streams would end before all have started. Raise --output-tokens.")
    began_s, _ = step()
    ends_s, stalls_s = zip(*(step() for _ in range(passes)), strict=True)
    for name in names:
        engine.abort(name)
    return Timing(passes, (ends_s[-1] - began_s) / passes, sum(stalls_s) / passes)
