"""Request bodies. Types are checked here, and ranges by SamplingParams.

Null means absent. Unknown fields are ignored, as clients expect, but a field that asks for something
Headrace does not do is refused.
"""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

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


def _text(content: Any) -> Any:
    """A message's content as one string."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'parts must be {{"type": "text", "text": ...}}, and one has type {kind!r:.40}')
    return "\n".join(part["text"] for part in content)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    """What both routes take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(default=None, max_length=1024)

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
    logit_bias: dict[str, float] = {}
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
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in first["loc"])
            raise InvalidRequest(path[1:], first["msg"].removeprefix("Value error, ")) from None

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


class Message(_Object):
    model_config = ConfigDict(extra="allow")  # templates may read other keys, such as `name`

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        return self.model_dump() | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}

    def sampling(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        return self._sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
