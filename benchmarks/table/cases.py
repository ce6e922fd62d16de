"""The servers that are measured, and the loads on each."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.served import synthetic_settings
from engine.core.settings import EngineSettings

PROMPT_TOKENS = 512
VRAM = "15.5GiB"
DESKTOP_CPU_THREADS = 6
"""A mixture gets this many threads with a slowed link, as on the boxes that have such links."""

# The makers' defaults. The Qwen3 models share theirs.
_QWEN2_5_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_QWEN3_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_NO_SPECULATION = ("--speculation", "off")


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """Rounds of requests. A round's are sent at once, and the next round waits for the last response."""

    num_streams: int = 1
    prompt_tokens: int = PROMPT_TOKENS
    output_tokens: int = 256
    num_rounds: int = 2
    is_greedy: bool = False
    link_slowdown: int = 1
    """How many times slower the link is made."""
    with_llama_cpp: bool = False

    @property
    def name(self) -> str:
        """It is the load's key in the stored results."""
        name = f"{self.num_streams} of {self.prompt_tokens}"
        if self.is_greedy:
            name += ", greedy"
        if self.link_slowdown > 1:
            name += f", 1/{self.link_slowdown} link"
        return name

    @property
    def decodes(self) -> bool:
        return self.output_tokens > 1

    @property
    def is_long_context(self) -> bool:
        return self.decodes and self.prompt_tokens > PROMPT_TOKENS


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """One configuration of `headrace serve`, with synthetic weights."""

    title: str
    shape: str
    """The name of a built-in model architecture, such as qwen2.5-7b."""
    sampling: Mapping[str, float]
    loads: tuple[Load, ...]
    """They run in this order. The KV cache is slow to shrink, so those that need the least of it go first."""
    extra_flags: tuple[str, ...] = ()
    has_replayed_drafts: bool = False

    @property
    def flags(self) -> tuple[str, ...]:
        # No prompt leaves VRAM and returns, so a KV cache in host RAM would only slow the start.
        return ("--vram", VRAM, "--host-kv", "0", *self.extra_flags)

    @property
    def settings(self) -> EngineSettings:
        return synthetic_settings(self.shape, self.flags)

    @property
    def llama_cpp_loads(self) -> list[Load]:
        return [load for load in self.loads if load.with_llama_cpp]


_PROMPT_ALONE = Load(prompt_tokens=2048, output_tokens=1, num_rounds=3)

CASES = {
    "7b": Case(
        title="Qwen2.5-7B",
        shape="qwen2.5-7b",
        sampling=_QWEN2_5_SAMPLING,
        extra_flags=_NO_SPECULATION,
        loads=(
            Load(num_rounds=3, with_llama_cpp=True),
            Load(is_greedy=True),
            _PROMPT_ALONE,
            # The first bursts are slower, and these rounds are short enough for more to outweigh them.
            Load(num_streams=8, output_tokens=128, num_rounds=7, with_llama_cpp=True),
            Load(prompt_tokens=12_000, with_llama_cpp=True),
            Load(num_streams=32, output_tokens=128, num_rounds=3, with_llama_cpp=True),
        ),
    ),
    "14b": Case(
        title="Qwen2.5-14B",
        shape="qwen2.5-14b",
        sampling=_QWEN2_5_SAMPLING,
        has_replayed_drafts=True,
        loads=(
            Load(num_rounds=4, with_llama_cpp=True),
            Load(num_rounds=4, is_greedy=True),
            Load(num_rounds=4, link_slowdown=2),
            Load(num_rounds=4, link_slowdown=4),
            _PROMPT_ALONE,
            Load(num_streams=8, output_tokens=128, with_llama_cpp=True),
            Load(prompt_tokens=12_000, num_rounds=4),
            Load(num_streams=32, output_tokens=128, with_llama_cpp=True),
            Load(prompt_tokens=28_000, with_llama_cpp=True),
        ),
    ),
    "27b": Case(
        title="Qwen3.5-27B",
        shape="qwen3.5-27b",
        sampling=_QWEN3_SAMPLING,
        has_replayed_drafts=True,
        loads=(
            Load(with_llama_cpp=True),
            Load(link_slowdown=2),
            Load(link_slowdown=4),
            _PROMPT_ALONE,
            Load(num_streams=8, output_tokens=128, num_rounds=1, with_llama_cpp=True),
            Load(prompt_tokens=28_000),
        ),
    ),
    "30b-a3b": Case(
        title="Qwen3-30B-A3B",
        shape="qwen3-30b-a3b",
        sampling=_QWEN3_SAMPLING,
        extra_flags=_NO_SPECULATION,
        loads=(
            Load(with_llama_cpp=True),
            Load(link_slowdown=2, num_rounds=1),
            Load(link_slowdown=4, num_rounds=1),
            _PROMPT_ALONE,
            Load(num_streams=8, output_tokens=128, num_rounds=1, with_llama_cpp=True),
            Load(prompt_tokens=12_000, num_rounds=1),
            Load(num_streams=32, output_tokens=64, num_rounds=1),
        ),
    ),
    "27b-fp8": Case(
        title="Qwen3.5-27B in FP8",
        shape="qwen3.5-27b",
        sampling=_QWEN3_SAMPLING,
        extra_flags=("--quantization", "fp8"),
        has_replayed_drafts=True,
        loads=(Load(num_rounds=4),),
    ),
    "14b-int4": Case(
        title="Qwen2.5-14B in int4",
        shape="qwen2.5-14b",
        sampling=_QWEN2_5_SAMPLING,
        extra_flags=("--quantization", "int4", *_NO_SPECULATION),
        loads=(Load(num_rounds=3), Load(num_streams=32, output_tokens=128, num_rounds=3)),
    ),
    "27b-split": Case(
        title="Qwen3.5-27B in two stages",
        shape="qwen3.5-27b",
        sampling=_QWEN3_SAMPLING,
        extra_flags=("--gpus-per-replica", "2", "--device", "cuda:0"),
        has_replayed_drafts=True,
        loads=(Load(num_rounds=4),),
    ),
    "32b": Case(
        title="Qwen2.5-32B",
        shape="qwen2.5-32b",
        sampling=_QWEN2_5_SAMPLING,
        has_replayed_drafts=True,
        loads=(Load(),),
    ),
}
