"""A request as the engine takes it: token ids, and how to continue them."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from engine.core.errors import InvalidRequest

MAX_TOP_LOGPROBS = 20

# Each numeric field's type and inclusive range.
RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, inf),
    "min_tokens": (int, 0, inf),
    "temperature": (float, 0, 2),
    "top_k": (int, -1, inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_TOP_LOGPROBS),
}
_NEVER_NONE = {"min_tokens", "presence_penalty", "frequency_penalty"}


def _check_number(name: str, value: object, kind: type, low: float, high: float) -> None:
    if isinstance(value, int | float) and isinstance(value, int | kind) and low <= value <= high:
        return
    noun = "an integer" if kind is int else "a number"
    span = f"of at least {low}" if high == inf else f"from {low} to {high}"
    raise InvalidRequest(name, f"must be {noun} {span}, not {value!r:.40}")


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. docs/api.md describes each field.

    What is None takes the model's default. With none, the temperature is 1 and the rest is off.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, limits in RANGES.items():
            value = getattr(self, name)
            if value is not None or name in _NEVER_NONE:
                _check_number(name, value, *limits)
        for name, kind in (("logit_bias", Mapping), ("stop", Sequence), ("stop_token_ids", Sequence)):
            if not isinstance(getattr(self, name), kind):
                raise InvalidRequest(
                    name, f"must be a {kind.__name__.lower()}, not {getattr(self, name)!r:.40}"
                )
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, float, -100, 100)
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise InvalidRequest("stop", "must hold only strings that are not empty")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens", f"must not exceed max_tokens, which is {self.max_tokens}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: list[int]
    sampling: SamplingParams
    seed: int
    """Always set, so that a reply can be rebuilt from its request."""
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str | None = None
    output: Sequence[int] = ()
    """The reply so far, if it began on another engine. It counts toward `max_tokens`."""
    grammar: str | None = None
    """In llguidance's Lark syntax. The reply must match it, and it ends with an EOS id."""
    _distinct: "array[int]" = field(default_factory=lambda: array("q"), init=False, compare=False, repr=False)

    @property
    def distinct_prompt_ids(self) -> "array[int]":
        """Kept, since a repetition penalty needs them for every token."""
        if not self._distinct:
            self._distinct.extend(set(self.prompt))
        return self._distinct

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def min_context(self) -> int:
        """A request that wants no reply may fill the context."""
        return self.length + (self.sampling.max_tokens != 0)

    @property
    def scores(self) -> bool:
        """Whether it needs logits for its whole prompt, so that no cache can spare it any."""
        return self.sampling.prompt_logprobs is not None and not self.output


@dataclass(frozen=True, slots=True)
class Limits:
    """What a loaded engine can take."""

    max_model_len: int
    vocabulary: int

    def overflow(self, prompt_field: str, length: str) -> InvalidRequest:
        problem = (
            f"this model's maximum context length is {self.max_model_len} tokens, and a prompt of "
            f"{length} tokens leaves no room for a reply"
        )
        return InvalidRequest(prompt_field, problem, code="context_length_exceeded")

    def check(self, request: Request, prompt_field: str = "prompt") -> None:
        if not request.prompt:
            raise InvalidRequest(prompt_field, "must hold at least one token")
        if request.min_context > self.max_model_len:
            raise self.overflow(prompt_field, str(request.length))
        self.check_ids(prompt_field, request.prompt)
        self.check_ids("logit_bias", request.sampling.logit_bias)
        self.check_ids("stop_token_ids", request.sampling.stop_token_ids)

    def check_ids(self, field: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not (isinstance(token, int) and 0 <= token < self.vocabulary):
                problem = f"{token!r:.40} is not a token id; they run from 0 to {self.vocabulary - 1}"
                raise InvalidRequest(field, problem)
