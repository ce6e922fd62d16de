"""Translates a Responses request into a `Conversation`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from cluster import limits
from cluster.api.responses.items import Item, declare_tools, items_to_messages
from cluster.api.responses.tools import Tool, client_tools_of, qualified_name
from cluster.api.responses.writer import ResponsesWriter
from cluster.api.thinking import ReasoningOptions, resolve_thinking
from cluster.api.tool_registry import ToolRegistry
from cluster.api.translated import TranslatedBody, merge_aliases
from cluster.api.writer import ResponseWriter
from cluster.chat.conversation import BoundedJson, Conversation, ResponseFormat
from cluster.generation.prompts import Prompter
from cluster.validation import Json, ShortString, StrictModel, unsupported

# The Open Responses specification lacks these two efforts, so a response reports the nearest.
_ECHOED_EFFORTS = {"minimal": "low", "max": "xhigh"}


class TextOptions(StrictModel):
    format: ResponseFormat | None = None


def _string_to_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(TranslatedBody):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {"conversation": (), "background": (False,)}

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_string_to_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ShortString | BoundedJson = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    include: list[ShortString] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: BoundedJson = Field(default_factory=dict)
    prompt_cache_key: ShortString | None = None
    safety_identifier: ShortString | None = None

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise unsupported("", "logprobs are not supported on this route")
        return include

    def prepare(self, prompter: Prompter, model: str) -> ResponseWriter:
        conversation = self.to_conversation()
        response = prompter.chat(conversation, self._sampling_params(), self.cache_salt, field="input")
        return ResponsesWriter(
            model,
            response,
            echoed_fields=self._echoed_fields(conversation),
            client_tools={tool.name: tool for tool in client_tools_of(self._all_tools())},
        )

    def count_tokens(self, prompter: Prompter) -> Json:
        return {
            "object": "response.input_tokens",
            "input_tokens": len(prompter.tokenize(self.to_conversation())),
        }

    def to_conversation(self) -> Conversation:
        registry = ToolRegistry()
        registry.client_can_load = any(tool.type == "tool_search" for tool in self._all_tools())
        declare_tools(self.tools, registry)
        messages = items_to_messages(self.input, registry)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        choice = self._tool_choice()
        chosen_names = [entry.get("name") for entry in _tool_choice_entries(choice)]
        response_format = merge_aliases(
            "response_format", self.response_format, "text.format", self.text.format
        )
        thinking = resolve_thinking(
            reasoning_effort=self.reasoning_effort,
            thinking_token_budget=self.thinking_token_budget,
            template_enable_thinking=self.chat_template_kwargs.get("enable_thinking"),
            reasoning=self.reasoning,
        )
        return Conversation.check(
            {
                "messages": messages,
                "tools": registry.final_tools(chosen_names, may_call=choice != "none"),
                "tool_choice": choice,
                "parallel_tool_calls": self.parallel_tool_calls,
                "max_tool_calls": self.max_tool_calls,
                "response_format": response_format,
                "reasoning_effort": thinking.effort,
                "thinking_token_budget": thinking.budget_tokens,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _all_tools(self) -> list[Tool]:
        """Returns the request's tools, and those that input items add."""
        tools = list(self.tools)
        for item in self.input:
            tools += item.tools
        return tools

    def _tool_choice(self) -> str | Json:
        """Returns `tool_choice` with the qualified names by which the model knows the tools."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        tools = choice.get("tools")
        if isinstance(tools, list):
            return {"mode": "auto", **choice, "tools": list(map(_with_qualified_name, tools))}
        named: Json = _with_qualified_name(choice)
        return named

    def _echoed_fields(self, conversation: Conversation) -> Json:
        """Returns the fields of a response that repeat the request."""
        effort = conversation.reasoning_effort
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.requested_max_tokens,
            "max_tool_calls": self.max_tool_calls,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "prompt_cache_key": self.prompt_cache_key,
            "reasoning": {"effort": _ECHOED_EFFORTS.get(effort or "", effort), "summary": None},
            "safety_identifier": self.safety_identifier,
            "text": {"format": _echoed_format(conversation.response_format)},
            "tool_choice": self._tool_choice(),
            "tools": [tool.as_response_entry for tool in client_tools_of(self.tools)],
            "user": self.user,
        }


def _tool_choice_entries(choice: str | Json) -> list[Json]:
    if isinstance(choice, str):
        return []
    entries = choice["tools"] if isinstance(choice.get("tools"), list) else [choice]
    return [entry for entry in entries if isinstance(entry, dict)]


def _with_qualified_name(entry: Any) -> Any:
    if isinstance(entry, dict) and isinstance(entry.get("namespace"), str) and "name" in entry:
        return {"type": entry.get("type"), "name": qualified_name(entry["namespace"], entry["name"])}
    return entry


def _echoed_format(response_format: ResponseFormat) -> Json:
    schema = response_format.output_schema
    if response_format.type != "json_schema" or schema is None:
        return {"type": response_format.type}
    return {
        "type": response_format.type,
        "name": schema.name,
        "description": schema.description,
        "schema": schema.definition,
        "strict": schema.strict,
    }
