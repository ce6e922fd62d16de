"""Resolves the many request fields that control thinking to one effort and one token budget."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from pydantic import NonNegativeInt, PositiveInt

from cluster.chat.conversation import ReasoningEffort
from cluster.validation import StrictModel
from engine.core.errors import InvalidRequest

T = TypeVar("T")

_TEMPLATE_SWITCH = "chat_template_kwargs.enable_thinking"


class ThinkingOptions(StrictModel):
    """Anthropic's `thinking` field."""

    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    budget_tokens: NonNegativeInt = 0
    """Zero means that there is no budget."""


class ReasoningOptions(StrictModel):
    """OpenAI's `reasoning` field. OpenRouter adds `enabled` and `max_tokens`."""

    effort: ReasoningEffort | None = None
    enabled: bool | None = None
    max_tokens: PositiveInt | None = None


@dataclass(frozen=True, slots=True)
class ThinkingSettings:
    effort: ReasoningEffort | None
    """None leaves the choice to the chat template."""
    budget_tokens: int | None


def resolve_thinking(
    *,
    reasoning_effort: ReasoningEffort | None,
    thinking_token_budget: int | None,
    reasoning: ReasoningOptions | None = None,
    thinking: ThinkingOptions | None = None,
    enable_thinking: bool | None = None,
    template_enable_thinking: object = None,
    output_config_effort: ReasoningEffort | None = None,
    is_off_by_default: bool = False,
) -> ThinkingSettings:
    """Combines the request fields of these names. Raises InvalidRequest if two disagree."""
    efforts = {"reasoning_effort": reasoning_effort}
    switches = {"enable_thinking": enable_thinking}
    if isinstance(template_enable_thinking, bool):
        switches[_TEMPLATE_SWITCH] = template_enable_thinking
    budgets = {"thinking_token_budget": thinking_token_budget}
    if reasoning is not None:
        efforts["reasoning.effort"] = reasoning.effort
        switches["reasoning.enabled"] = reasoning.enabled
        budgets["reasoning.max_tokens"] = reasoning.max_tokens
    if thinking is not None:
        switches["thinking"] = thinking.type != "disabled"
        budgets["thinking.budget_tokens"] = thinking.budget_tokens or None
        if switches["thinking"]:
            # Anthropic's clients also send an effort when thinking is off.
            efforts["output_config.effort"] = output_config_effort

    # An effort is a switch too: "none" turns thinking off, and any other turns it on.
    effort_switches = {field: effort != "none" for field, effort in efforts.items() if effort is not None}
    effort = _common_value(efforts)
    is_enabled = _common_value({**effort_switches, **switches})
    budget_tokens = _common_value(budgets)

    if is_enabled is None and is_off_by_default:
        is_enabled = budget_tokens is not None
    # The template's own variable needs no effort beside it.
    is_left_to_template = [name for name, value in switches.items() if value is not None] == [
        _TEMPLATE_SWITCH
    ]
    if effort is None and is_enabled is not None and not is_left_to_template:
        effort = "high" if is_enabled else "none"
    return ThinkingSettings(effort=effort, budget_tokens=budget_tokens)


def _common_value(value_by_field: dict[str, T | None]) -> T | None:
    """Returns the value of the fields that are set. Raises if they differ."""
    given = [(field, value) for field, value in value_by_field.items() if value is not None]
    if not given:
        return None
    first_field, first_value = given[0]
    for field, value in given[1:]:
        if value != first_value:
            raise InvalidRequest(first_field, f"disagrees with {field}")
    return first_value
