"""What the chat APIs share. A request to Responses or Messages is translated into a conversation."""

from typing import Literal, TypeVar

from pydantic import Field

from cluster.api.body import GenerationBody
from cluster.chat.conversation import Effort, ResponseFormat
from cluster.validation import Checked, Json
from engine.core.errors import InvalidRequest

T = TypeVar("T")


class Thinking(Checked):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    budget_tokens: int = Field(default=0, ge=0)


class Reasoning(Checked):
    effort: Effort | None = None
    # OpenRouter has these as well.
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=1)


class TranslatedBody(GenerationBody):
    """Clients mix the APIs up, so these fields of Chat Completions hold here too."""

    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(default=None, ge=1)
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(default=None, ge=1)
    chat_template_kwargs: Json = Field(default_factory=dict)


def agreed(field: str, value: T | None, own_field: str, own_value: T | None) -> T | None:
    """The value of a setting that has two names."""
    if value is not None and own_value is not None and value != own_value:
        raise InvalidRequest(field, f"disagrees with {own_field}")
    return own_value if value is None else value
