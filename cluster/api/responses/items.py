"""The input items of a request to Responses, as messages."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from cluster import limits
from cluster.api.responses.tools import SEARCH_NAME, Tool, offers_of, qualified
from cluster.api.toolbox import Toolbox
from cluster.chat.content import ResultText, Text
from cluster.chat.conversation import CUSTOM_INPUT
from cluster.validation import Checked, Json, Label, Typed, unsupported

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class Thought(Checked):
    text: str = ""


class Item(Typed):
    read = ("message", "reasoning", *_CALLS, *_RESULTS, "tool_search_output", "additional_tools")
    misplaced: ClassVar[dict[str, str]] = {"text": "content"}

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    summary: list[Thought] = Field(default_factory=list, max_length=limits.MESSAGES, fail_fast=True)
    call_id: Label = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: ResultText = ""
    tools: list[Tool] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _thoughts_as_summary(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("tool_calls"):
            raise unsupported("tool_calls", "is not read on this route; use items of type function_call")
        if data.get("type") == "reasoning":
            return {"type": "reasoning", "summary": data.get("content") or data.get("summary") or []}
        return data

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a role")
        if self.type in _RESULTS and self.content:
            raise ValueError(f"a {self.type} has its text in output, not in content")
        return self

    @property
    def as_call(self) -> Json:
        name = SEARCH_NAME if self.type == "tool_search_call" else qualified(self.namespace, self.name)
        arguments = {CUSTOM_INPUT: self.input} if self.type == "custom_tool_call" else self.arguments
        return {"id": self.call_id, "function": {"name": name, "arguments": arguments}}


def declare(tools: Sequence[Tool], toolbox: Toolbox) -> None:
    for tool in tools:
        if tool.is_hosted:
            toolbox.pass_over(tool.type)
            continue
        for offer in tool.offers():
            toolbox.declare(offer.function, is_deferred=tool.defer_loading or offer.tool.defer_loading)


def _load(tools: Sequence[Tool], toolbox: Toolbox) -> str:
    return toolbox.load(offer.function for offer in offers_of(tools))


def messages_of(items: Sequence[Item], toolbox: Toolbox) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    messages: list[Json] = []
    has_begun = False

    def assistant_turn(unless_it_has: tuple[str, ...] = ()) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            turn = assistant_turn(unless_it_has=("reasoning", "content", "tool_calls"))
            turn["reasoning"] = "\n".join(thought.text for thought in item.summary)
        elif item.type in _CALLS:
            assistant_turn()["tool_calls"].append(item.as_call)
        elif item.type in _RESULTS:
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "tool_search_output":
            content = _load(item.tools, toolbox) or "No new function was found."
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif item.type == "additional_tools" and not has_begun:
            declare(item.tools, toolbox)
        elif item.type == "additional_tools":
            declare([tool for tool in item.tools if tool.is_hosted], toolbox)
            if content := _load(item.tools, toolbox):
                messages.append({"role": "system", "content": content})
        elif item.role == "assistant":
            assistant_turn(unless_it_has=("content",))["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})
        has_begun = has_begun or (bool(messages) and messages[-1]["role"] not in ("system", "developer"))
    return messages
