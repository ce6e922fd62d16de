"""Translates the input items of a Responses request into chat messages."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from cluster import limits
from cluster.api.responses.tools import TOOL_SEARCH_NAME, Tool, client_tools_of, qualified_name
from cluster.api.tool_registry import ToolRegistry
from cluster.chat.content import Text, ToolResultText
from cluster.chat.conversation import CUSTOM_TOOL_PARAMETER
from cluster.validation import Json, ShortString, StrictModel, TypedModel, unsupported

_CALL_TYPES = ("function_call", "custom_tool_call", "tool_search_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")


class ReasoningText(StrictModel):
    text: str = ""


class Item(TypedModel):
    supported_types = (
        "message",
        "reasoning",
        *_CALL_TYPES,
        *_RESULT_TYPES,
        "tool_search_output",
        "additional_tools",
    )
    misplaced_fields: ClassVar[dict[str, str]] = {"text": "content"}

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    summary: list[ReasoningText] = Field(default_factory=list, max_length=limits.MAX_MESSAGES, fail_fast=True)
    call_id: ShortString = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: ToolResultText = ""
    tools: list[Tool] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("tool_calls"):
            raise unsupported("tool_calls", "is not read on this route; use items of type function_call")
        if data.get("type") == "reasoning":
            # Clients send the reasoning in `content` or in `summary`.
            return {"type": "reasoning", "summary": data.get("content") or data.get("summary") or []}
        return data

    @model_validator(mode="after")
    def _check_fields_for_type(self) -> Self:
        if self.type == "message" and self.role is None:
            raise ValueError("a message needs a role")
        if self.type in _RESULT_TYPES and self.content:
            raise ValueError(f"a {self.type} has its text in output, not in content")
        return self

    @property
    def as_tool_call(self) -> Json:
        name = qualified_name(self.namespace, self.name)
        arguments = self.arguments
        if self.type == "tool_search_call":
            name = TOOL_SEARCH_NAME
        elif self.type == "custom_tool_call":
            arguments = {CUSTOM_TOOL_PARAMETER: self.input}
        return {"id": self.call_id, "function": {"name": name, "arguments": arguments}}


def declare_tools(tools: Sequence[Tool], registry: ToolRegistry) -> None:
    for tool in tools:
        if tool.is_hosted:
            registry.skip_hosted(tool.type)
            continue
        for client_tool in tool.client_tools():
            registry.declare(
                client_tool.function, is_deferred=tool.defer_loading or client_tool.tool.defer_loading
            )


def _load_tools(tools: Sequence[Tool], registry: ToolRegistry) -> str:
    return registry.load(client_tool.function for client_tool in client_tools_of(tools))


def items_to_messages(items: Sequence[Item], registry: ToolRegistry) -> list[Json]:
    """Merges the separate reasoning, text and call items of one turn into one message."""
    messages: list[Json] = []
    is_past_system_prompt = False
    for item in items:
        if item.type == "reasoning":
            message = _current_assistant_message(messages, must_lack=("reasoning", "content", "tool_calls"))
            message["reasoning"] = "\n".join(part.text for part in item.summary)
        elif item.type in _CALL_TYPES:
            message = _current_assistant_message(messages)
            message["tool_calls"].append(item.as_tool_call)
        elif item.type in _RESULT_TYPES:
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "tool_search_output":
            content = _load_tools(item.tools, registry) or "No new function was found."
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif item.type == "additional_tools" and not is_past_system_prompt:
            declare_tools(item.tools, registry)
        elif item.type == "additional_tools":
            hosted_tools = [tool for tool in item.tools if tool.is_hosted]
            declare_tools(hosted_tools, registry)
            content = _load_tools(item.tools, registry)
            if content:
                messages.append({"role": "system", "content": content})
        elif item.role == "assistant":
            message = _current_assistant_message(messages, must_lack=("content",))
            message["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})

        if messages and messages[-1]["role"] not in ("system", "developer"):
            is_past_system_prompt = True
    return messages


def _current_assistant_message(messages: list[Json], must_lack: tuple[str, ...] = ()) -> Json:
    """Returns the last message if it is the assistant's and lacks these fields, or else appends one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(last.get(field) for field in must_lack):
        messages.append({"role": "assistant", "tool_calls": []})
    return messages[-1]
