"""A request to Messages, as a conversation."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from cluster import limits
from cluster.api.anthropic.blocks import Block, ResultBlock, Tool, Turn
from cluster.api.anthropic.writer import MessagesWriter
from cluster.api.body import Stops
from cluster.api.toolbox import Toolbox
from cluster.api.translated import Thinking, TranslatedBody, agreed
from cluster.api.writer import Writer
from cluster.chat.content import Text
from cluster.chat.conversation import Conversation, Effort, JsonSchema, ResponseFormat
from cluster.generation.prompts import Prompter
from cluster.validation import Checked, Json, Label, unsupported
from engine.core.errors import InvalidRequest

# Claude Code changes it from one request to the next, so nothing after it would be found in the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class ToolChoice(Checked):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def in_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class OutputConfig(Checked):
    format: JsonSchema | None = None
    effort: Effort | None = None


class Metadata(Checked):
    user_id: Label | None = None


class MessagesBody(TranslatedBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: Text = ""
    stop_sequences: Stops | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None
    metadata: Metadata = Metadata()

    @property
    def caller(self) -> str | None:
        return self.metadata.user_id or self.user

    def asks_for(self, model: str) -> bool:
        """Agents have Claude's names built in, for side tasks too."""
        return super().asks_for(model) or str(self.model).startswith("claude")

    def begin(self, prompter: Prompter, model: str) -> Writer:
        stop = agreed("stop", self.stop or None, "stop_sequences", self.stop_sequences or None)
        reply = prompter.chat(self.conversation(), self._sampling(stop=stop), self.cache_salt)
        return MessagesWriter(model, reply)

    def count(self, prompter: Prompter) -> Json:
        return {"input_tokens": len(prompter.tokenize(self.conversation()))}

    def conversation(self) -> Conversation:
        toolbox = Toolbox()
        for tool in self.tools:
            if tool.type == "custom":
                toolbox.declare(tool.function, tool.defer_loading)
            else:
                toolbox.pass_over(tool.type)
        messages = list(self._messages(toolbox))
        last = messages[-1] if messages else {}
        choice = self.tool_choice
        own_budget = (self.thinking.budget_tokens or None) if self.thinking else None
        budget = agreed("thinking_token_budget", self.thinking_token_budget, "budget_tokens", own_budget)
        continues = last.get("role") == "assistant" and bool(last["content"]) and not last["tool_calls"]
        return Conversation.check(
            {
                "messages": messages,
                "tools": toolbox.tools(chosen=[choice.name], may_call=choice.type != "none"),
                "tool_choice": choice.in_chat,
                "parallel_tool_calls": self.parallel_tool_calls and not choice.disable_parallel_tool_use,
                "max_tool_calls": self.max_tool_calls,
                "response_format": self._response_format(),
                "reasoning_effort": self._effort(),
                "thinking_token_budget": budget,
                "continue_final_message": continues,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _response_format(self) -> ResponseFormat | None:
        wanted = agreed(
            "output_format", self.output_format, "output_config.format", self.output_config.format
        )
        own = ResponseFormat(type="json_schema", schema=wanted.definition, strict=True) if wanted else None
        return agreed("response_format", self.response_format, "output_config.format", own)

    def _effort(self) -> Effort:
        """A system message may change the effort for the turns after it."""
        own = self.output_config.effort
        for turn in self.messages:
            own = turn.output_config.effort or own
        if self.thinking is None:
            unset: Effort = "high" if self.thinking_token_budget else "none"
            return self.reasoning_effort or unset
        if self.thinking.type == "disabled":
            own = "none"
        return agreed("reasoning_effort", self.reasoning_effort, "thinking", own) or "high"

    def _messages(self, toolbox: Toolbox) -> Iterator[Json]:
        if system := _BILLING_LINE.sub("", self.system):
            yield {"role": "system", "content": system}
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            if turn.role == "assistant":
                yield _assistant_message(turn)
            elif turn.role == "user":
                yield from _user_messages(turn, toolbox)
            else:
                is_cleared = turn.clear_at == "next_user_message" and index < last_user
                if content := _system_text(turn, toolbox, is_cleared):
                    yield {"role": "system", "content": content}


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


def _user_messages(turn: Turn, toolbox: Toolbox) -> Iterator[Json]:
    results = turn.blocks("tool_result")
    for result in results:
        content = "\n".join(_result_text(block, toolbox) for block in result.content)
        if result.is_error or result.status == "failed":
            content = f"Error: {content}"
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if turn.blocks("text") or not results:
        yield {"role": "user", "content": _text_of(turn)}


def _result_text(block: ResultBlock, toolbox: Toolbox) -> str:
    if block.type == "text":
        return block.text
    function = toolbox.named(block.tool_name)
    description = toolbox.load([function]) if function else ""
    return description or block.tool_name


def _system_text(turn: Turn, toolbox: Toolbox, is_cleared: bool) -> str:
    lines = []
    for block in turn.content:
        if block.tool is not None:
            lines.append(_change_tools(block, toolbox))
        elif not is_cleared:
            lines.append(block.text)
    return "\n".join(filter(None, lines))


def _change_tools(block: Block, toolbox: Toolbox) -> str:
    """Returns the text that tells the model."""
    assert block.tool is not None
    definition = block.tool.definition
    if definition is not None and definition.type != "custom":
        raise unsupported("messages", f"a hosted tool of type {definition.type:.40} cannot be added")
    function = definition.function if definition else toolbox.named(block.tool.name)
    if function is None:
        raise InvalidRequest("messages", f"{block.tool.name!r:.80} in a {block.type} is not one of the tools")
    return toolbox.load([function]) if block.type == "tool_addition" else toolbox.remove(function.name)
