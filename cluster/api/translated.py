"""What Responses and Messages share. Both translate their request into a `Conversation`."""

from typing import TypeVar

from pydantic import Field, PositiveInt

from cluster.api.body import GenerationBody
from cluster.chat.conversation import ReasoningEffort, ResponseFormat
from cluster.validation import Json
from engine.core.errors import InvalidRequest

T = TypeVar("T")


class TranslatedBody(GenerationBody):
    """Accepts these fields of Chat Completions too, because clients mix the APIs up."""

    response_format: ResponseFormat | None = None
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: PositiveInt | None = None
    parallel_tool_calls: bool = True
    max_tool_calls: PositiveInt | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)


def merge_aliases(field: str, value: T | None, other_field: str, other_value: T | None) -> T | None:
    """Returns the value of a setting that has two names. Raises if they are set differently."""
    if value is None:
        return other_value
    if other_value is not None and other_value != value:
        raise InvalidRequest(field, f"disagrees with {other_field}")
    return value
