"""A request to Messages, as a conversation."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cluster import limits
from cluster.api.anthropic.writer import MessagesWriter
from cluster.api.body import GenerationBody, Stops
from cluster.api.writer import Writer
from cluster.chat.conversation import Conversation, Effort, JsonSchema, Name, Schema, Text
from cluster.generation.prompts import Prompter
from cluster.validation import Checked, Json, Label, Typed

# Claude Code changes it from one request to the next, so nothing after it would be found in the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


def _blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _references_as_text(content: Any) -> Any:
    def as_text(block: Any) -> Any:
        is_reference = isinstance(block, dict) and block.get("type") == "tool_reference"
        return {"type": "text", "text": block.get("tool_name")} if is_reference else block

    return list(map(as_text, content)) if isinstance(content, list) else content


class Block(Typed):
    read = ("text", "thinking", "tool_use", "tool_result")
    refused = ("image", "document", "search_result", "container_upload")

    type: str
    text: str = ""
    thinking: str = ""
    id: Label = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: Label = ""
    content: Annotated[Text, BeforeValidator(_references_as_text)] = ""
    is_error: bool = False


class Turn(Checked):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(_blocks, str | list[Block]),
    ]

    def messages(self) -> Iterator[Json]:
        def of(kind: str) -> list[Block]:
            return [block for block in self.content if block.type == kind]

        for result in (results := of("tool_result")):
            content = f"Error: {result.content}" if result.is_error else result.content
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if of("text") or not results:
            yield {
                "role": self.role,
                "content": "\n".join(block.text for block in of("text")),
                "reasoning": "\n".join(block.thinking for block in of("thinking")),
                "tool_calls": [
                    {"id": b.id, "function": {"name": b.name, "arguments": b.input}} for b in of("tool_use")
                ],
            }


class Tool(Typed):
    """Those that Anthropic hosts or defines are accepted, but the model is not told of them."""

    read = ("custom",)

    type: str = "custom"
    name: Name | None = None
    description: str = ""
    input_schema: Schema = Field(default_factory=dict)
    strict: bool = False

    @model_validator(mode="after")
    def _needs_a_name(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError("a tool needs a name")
        return self


class ToolChoice(Checked):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Checked):
    type: str = "disabled"


class OutputConfig(Checked):
    format: JsonSchema | None = None
    effort: Effort = "high"


class Metadata(Checked):
    user_id: Label | None = None


class MessagesBody(GenerationBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],), "container": ()}

    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: Text = ""
    stop_sequences: Stops | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None
    metadata: Metadata = Metadata()
    chat_template_kwargs: Json = Field(default_factory=dict)

    @property
    def caller(self) -> str | None:
        return self.metadata.user_id or self.user

    def asks_for(self, model: str) -> bool:
        """Agents have Claude's names built in, for side tasks too."""
        return super().asks_for(model) or str(self.model).startswith("claude")

    def begin(self, prompter: Prompter, model: str) -> Writer:
        reply = prompter.chat(self.conversation(), self._sampling(stop=self.stop_sequences), self.cache_salt)
        return MessagesWriter(model, reply)

    def count(self, prompter: Prompter) -> Json:
        return {"input_tokens": len(prompter.tokenize(self.conversation()))}

    def conversation(self) -> Conversation:
        system = _BILLING_LINE.sub("", self.system)
        messages = [message for turn in self.messages for message in turn.messages()]
        last, choice = messages[-1], self.tool_choice
        functions = [
            t.model_dump() | {"parameters": t.input_schema} for t in self.tools if t.type == "custom"
        ]
        choices = {"any": "required", "tool": {"type": "function", "name": choice.name}}
        form = self.output_config.format or self.output_format
        return Conversation.check(
            {
                "messages": [{"role": "system", "content": system}] * bool(system) + messages,
                "tools": [{"function": function} for function in functions],
                "tool_choice": choices.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "response_format": form
                and {"type": "json_schema", "schema": form.definition, "strict": True},
                "reasoning_effort": "none" if self.thinking.type == "disabled" else self.output_config.effort,
                "continue_final_message": last["role"] == "assistant"
                and bool(last["content"])
                and not last["tool_calls"],
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )
