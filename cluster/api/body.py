"""What every route's request holds. Types are checked here, and ranges by SamplingParams.

Unknown fields are ignored, as clients expect. A field that asks for what Headrace does not do is refused.
"""

from codecs import BOM_UTF8
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field

from cluster import limits
from cluster.api.foreign_fields import refuse_foreign_fields
from cluster.api.writer import Writer
from cluster.generation.prompts import Prompter
from cluster.generation.response import ResponseBuilder
from cluster.validation import Checked, Json, Label, parse_json, unsupported
from engine.core.errors import InvalidRequest
from engine.core.request import SamplingParams


def _listed(value: Any) -> Any:
    return [value] * bool(value) if isinstance(value, str) else value


def _few_biases(value: Any) -> Any:
    """pydantic would check each entry first."""
    if isinstance(value, dict) and len(value) > limits.BIASES:
        raise ValueError(f"has more than {limits.BIASES} entries")
    return value


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS, fail_fast=True),
    BeforeValidator(_listed, str | list[str]),
]
Choices = Annotated[int, Field(ge=1, le=limits.CHOICES)]


class Body(Checked):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """The route's own fields that are not supported, with the values that ask for nothing."""

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        if len(raw) > limits.MEMBERS and sum(map(raw.count, (b"{", b"[", b":"))) > limits.MEMBERS:
            raise InvalidRequest("body", f"has more than {limits.MEMBERS} opening brackets and colons")
        try:
            data = parse_json(raw.removeprefix(BOM_UTF8), allow_nan=True)  # a field's own check names it
        except ValueError as error:
            raise InvalidRequest("body", str(error)) from None
        if not isinstance(data, dict):
            raise InvalidRequest("body", "must be a JSON object")
        cls._refuse_unsupported(data)
        return cls.check(data)

    @classmethod
    def _refuse_unsupported(cls, data: Json) -> None:
        for name, harmless in cls.refused.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise unsupported(name)

    def asks_for(self, model: str) -> bool:
        return self.model in (None, "", model)


class GenerationBody(Body):
    stream: bool = False
    cache_salt: Label | None = None
    user: Label | None = None

    max_completion_tokens: int | None = Field(default=None, ge=0)
    max_output_tokens: int | None = Field(default=None, ge=0)

    # Passed on to SamplingParams, which has the defaults.
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(_few_biases)] = Field(default_factory=dict)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=limits.STOP_IDS, fail_fast=True)

    @classmethod
    def _refuse_unsupported(cls, data: Json) -> None:
        super()._refuse_unsupported(data)
        refuse_foreign_fields(data, own_fields=cls.model_fields)

    @property
    def caller(self) -> str | None:
        """The end user that the client speaks for."""
        return self.user

    @property
    def token_limit(self) -> int | None:
        """Each API has its own name for it, and clients mix them up."""
        given = (self.max_completion_tokens, self.max_output_tokens, self.max_tokens)
        return next((limit for limit in given if limit is not None), None)

    def begin(self, prompter: Prompter, model: str) -> Writer:
        """Check and tokenize the request. The writer holds its replies."""
        raise NotImplementedError

    def _sampling(self, **settled: Any) -> SamplingParams:
        shared = GenerationBody.model_fields
        given = {
            each.name: getattr(self, each.name) for each in fields(SamplingParams) if each.name in shared
        }
        given["max_tokens"] = self.token_limit
        try:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise InvalidRequest("logit_bias", "its keys must be token ids") from None
        return SamplingParams(
            **{name: value for each in (given, settled) for name, value in each.items() if value is not None}
        )


def with_choices(firsts: list[ResponseBuilder], count: int) -> list[ResponseBuilder]:
    return [reply for first in firsts for reply in (first, *map(first.another, range(1, count)))]
