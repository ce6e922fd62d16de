"""Request bodies. Types are checked here, and ranges by SamplingParams.

Unknown fields are ignored, as clients expect. A field that asks for what Headrace does not do is refused.
"""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from cluster.text.messages import Conversation
from cluster.validation import Checked
from engine.core.errors import InvalidRequest
from engine.core.request import MAX_TOP_LOGPROBS, SamplingParams

_MAX_PROMPTS = 2048

# Each field that is not supported, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "min_tokens": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "audio": (),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> list[Any]:
    prompts = [value] if isinstance(value, str) or _is_ids(value) else value
    if not (isinstance(prompts, list) and all(isinstance(each, str) or _is_ids(each) for each in prompts)):
        raise ValueError("must be a string, an array of token ids, or an array of either")
    return prompts


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


class StreamOptions(Checked):
    include_usage: bool = False


class Body(Checked):
    """What both routes take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(default=None, max_length=1024)
    user: str | None = Field(default=None, max_length=1024)

    # Passed on to SamplingParams, which has the defaults.
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] = Field(default_factory=dict)
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_listed)] = Field(
        [], max_length=64
    )
    stop_token_ids: list[int] = Field([], max_length=1024)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = from_json(raw)
        except ValueError as error:
            raise InvalidRequest("body", f"is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise InvalidRequest("body", "must be a JSON object")
        for name, harmless in _UNSUPPORTED.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise InvalidRequest(name, "is not supported", code="unsupported_parameter")
        return cls.check(data)

    def _sampling(self, **settled: Any) -> SamplingParams:
        given = {each.name: getattr(self, each.name) for each in fields(SamplingParams)} | settled
        try:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise InvalidRequest("logit_bias", "its keys must be token ids") from None
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})


class CompletionBody(Body):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts), Field(max_length=_MAX_PROMPTS)]
    max_tokens: int | None = 16
    logprobs: int | None = None

    def sampling(self) -> SamplingParams:
        return self._sampling()


class ChatBody(Body, Conversation):
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def sampling(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        return self._sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
