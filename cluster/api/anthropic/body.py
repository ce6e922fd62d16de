"""Translates a Messages request into a `Conversation`."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from cluster import limits
from cluster.api.anthropic.blocks import Block, ResultBlock, Tool, Turn
from cluster.api.anthropic.writer import MessagesWriter
from cluster.api.body import StopStrings
from cluster.api.thinking import ThinkingOptions, resolve_thinking
from cluster.api.tool_registry import ToolRegistry
from cluster.api.translated import TranslatedBody, merge_aliases
from cluster.api.writer import ResponseWriter
from cluster.chat.content import Text
from cluster.chat.conversation import Conversation, JsonSchema, ReasoningEffort, ResponseFormat
from cluster.generation.prompts import Prompter
from cluster.validation import Json, ShortString, StrictModel, unsupported
from engine.core.errors import InvalidRequest

# Claude Code changes this line in every request, so it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def as_chat_choice(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class OutputConfig(StrictModel):
    format: JsonSchema | None = None
    effort: ReasoningEffort | None = None


class Metadata(StrictModel):
    user_id: ShortString | None = None


class MessagesBody(TranslatedBody):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    stop_sequences: StopStrings | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None
    metadata: Metadata = Metadata()

    @property
    def end_user(self) -> str | None:
        return self.metadata.user_id or self.user

    def accepts_model(self, served_model: str) -> bool:
        """Also accepts any Claude model, because agents have those names built in."""
        return super().accepts_model(served_model) or str(self.model).startswith("claude")

    def prepare(self, prompter: Prompter, model: str) -> ResponseWriter:
        stop = merge_aliases("stop", self.stop or None, "stop_sequences", self.stop_sequences or None)
        response = prompter.chat(self.to_conversation(), self._sampling_params(stop=stop), self.cache_salt)
        return MessagesWriter(model, response)

    def count_tokens(self, prompter: Prompter) -> Json:
        return {"input_tokens": len(prompter.tokenize(self.to_conversation()))}

    def to_conversation(self) -> Conversation:
        registry = ToolRegistry()
        for tool in self.tools:
            if tool.type == "custom":
                registry.declare(tool.function, tool.defer_loading)
            else:
                registry.skip_hosted(tool.type)
        messages = list(self._messages(registry))
        choice = self.tool_choice
        thinking = resolve_thinking(
            reasoning_effort=self.reasoning_effort,
            thinking_token_budget=self.thinking_token_budget,
            template_enable_thinking=self.chat_template_kwargs.get("enable_thinking"),
            thinking=self.thinking,
            output_config_effort=self._latest_output_effort(),
            is_off_by_default=True,
        )
        return Conversation.check(
            {
                "messages": messages,
                "tools": registry.final_tools(chosen_names=[choice.name], may_call=choice.type != "none"),
                "tool_choice": choice.as_chat_choice,
                "parallel_tool_calls": self.parallel_tool_calls and not choice.disable_parallel_tool_use,
                "max_tool_calls": self.max_tool_calls,
                "response_format": self._response_format(),
                "reasoning_effort": thinking.effort,
                "thinking_token_budget": thinking.budget_tokens,
                "continue_final_message": _ends_with_assistant_text(messages),
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _response_format(self) -> ResponseFormat | None:
        schema = merge_aliases(
            "output_format", self.output_format, "output_config.format", self.output_config.format
        )
        if schema is None:
            return self.response_format
        strict_format = ResponseFormat(type="json_schema", schema=schema.definition, strict=True)
        return merge_aliases("response_format", self.response_format, "output_config.format", strict_format)

    def _latest_output_effort(self) -> ReasoningEffort | None:
        """Returns `output_config.effort`, which a message may change for the turns after it."""
        effort = self.output_config.effort
        for turn in self.messages:
            effort = turn.output_config.effort or effort
        return effort

    def _messages(self, registry: ToolRegistry) -> Iterator[Json]:
        system_prompt = _BILLING_LINE.sub("", self.system)
        if system_prompt:
            yield {"role": "system", "content": system_prompt}

        user_indices = [index for index, turn in enumerate(self.messages) if turn.role == "user"]
        last_user_index = max(user_indices, default=0)
        for index, turn in enumerate(self.messages):
            if turn.role == "assistant":
                yield _assistant_message(turn)
            elif turn.role == "user":
                yield from _user_messages(turn, registry)
            else:
                is_cleared = turn.clear_at == "next_user_message" and index < last_user_index
                content = _system_text(turn, registry, is_cleared)
                if content:
                    yield {"role": "system", "content": content}


def _ends_with_assistant_text(messages: list[Json]) -> bool:
    if not messages:
        return False
    last = messages[-1]
    return last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"]


def _text_of(turn: Turn) -> str:
    return "\n".join(block.text for block in turn.blocks("text"))


def _assistant_message(turn: Turn) -> Json:
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in turn.blocks("tool_use")
    ]
    return {
        "role": "assistant",
        "content": _text_of(turn),
        "reasoning": "\n".join(block.thinking for block in turn.blocks("thinking")),
        "tool_calls": calls,
    }


def _user_messages(turn: Turn, registry: ToolRegistry) -> Iterator[Json]:
    results = turn.blocks("tool_result")
    for result in results:
        content = "\n".join(_result_text(block, registry) for block in result.content)
        if result.is_error or result.status == "failed":
            content = f"Error: {content}"
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if turn.blocks("text") or not results:
        yield {"role": "user", "content": _text_of(turn)}


def _result_text(block: ResultBlock, registry: ToolRegistry) -> str:
    if block.type == "text":
        return block.text
    function = registry.find(block.tool_name)
    description = registry.load([function]) if function else ""
    return description or block.tool_name


def _system_text(turn: Turn, registry: ToolRegistry, is_cleared: bool) -> str:
    lines = []
    for block in turn.content:
        if block.tool is not None:
            lines.append(_apply_tool_change(block, registry))
        elif not is_cleared:
            lines.append(block.text)
    return "\n".join(filter(None, lines))


def _apply_tool_change(block: Block, registry: ToolRegistry) -> str:
    """Adds or removes a tool. Returns text that tells the model so."""
    assert block.tool is not None
    definition = block.tool.definition
    if definition is not None and definition.type != "custom":
        raise unsupported("messages", f"a hosted tool of type {definition.type:.40} cannot be added")
    function = definition.function if definition else registry.find(block.tool.name)
    if function is None:
        raise InvalidRequest("messages", f"{block.tool.name!r:.80} in a {block.type} is not one of the tools")
    if block.type == "tool_addition":
        return registry.load([function])
    return registry.remove(function.name)
