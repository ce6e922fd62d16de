"""A request to Responses, as a conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from cluster import limits
from cluster.api.responses.items import Item, declare, messages_of
from cluster.api.responses.tools import Tool, offers_of, qualified
from cluster.api.responses.writer import ResponsesWriter
from cluster.api.toolbox import Toolbox
from cluster.api.translated import Reasoning, TranslatedBody, agreed
from cluster.api.writer import Writer
from cluster.chat.conversation import Conversation, ResponseFormat, Schema
from cluster.generation.prompts import Prompter
from cluster.validation import Checked, Json, Label, unsupported

# The Open Responses specification lacks these two.
_ECHOED_EFFORTS = {"minimal": "low", "max": "xhigh"}


class TextOptions(Checked):
    format: ResponseFormat | None = None


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(TranslatedBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"conversation": (), "background": (False,)}

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(_items, str | list[Item]),
    ]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Label | Schema = "auto"
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[Label] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Schema = Field(default_factory=dict)
    prompt_cache_key: Label | None = None
    safety_identifier: Label | None = None

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise unsupported("", "logprobs are not supported on this route")
        return include

    def begin(self, prompter: Prompter, model: str) -> Writer:
        conversation = self.conversation()
        reply = prompter.chat(conversation, self._sampling(), self.cache_salt, "input")
        offers = {offer.name: offer for offer in offers_of(self._all_tools())}
        return ResponsesWriter(model, reply, self._echo(conversation), offers)

    def count(self, prompter: Prompter) -> Json:
        return {
            "object": "response.input_tokens",
            "input_tokens": len(prompter.tokenize(self.conversation())),
        }

    def conversation(self) -> Conversation:
        toolbox = Toolbox()
        toolbox.client_can_load = any(tool.type == "tool_search" for tool in self._all_tools())
        declare(self.tools, toolbox)
        messages = messages_of(self.input, toolbox)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        choice = self._tool_choice()
        chosen = [entry.get("name") for entry in _entries_of(choice)]
        form = agreed("response_format", self.response_format, "text.format", self.text.format)
        effort = agreed("reasoning_effort", self.reasoning_effort, "reasoning.effort", self.reasoning.effort)
        if self.reasoning.enabled is False:
            effort = agreed("reasoning.enabled", "none", "the effort", effort)
        own_budget = self.reasoning.max_tokens
        budget = agreed(
            "thinking_token_budget", self.thinking_token_budget, "reasoning.max_tokens", own_budget
        )
        return Conversation.check(
            {
                "messages": messages,
                "tools": toolbox.tools(chosen, may_call=choice != "none"),
                "tool_choice": choice,
                "parallel_tool_calls": self.parallel_tool_calls,
                "max_tool_calls": self.max_tool_calls,
                "response_format": form,
                "reasoning_effort": effort,
                "thinking_token_budget": budget,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _all_tools(self) -> list[Tool]:
        """With those that items of the input bring in."""
        tools = list(self.tools)
        for item in self.input:
            tools += item.tools
        return tools

    def _tool_choice(self) -> str | Json:
        """With the names that the model knows."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        if isinstance(tools := choice.get("tools"), list):
            return {"mode": "auto", **choice, "tools": list(map(_with_qualified_name, tools))}
        named: Json = _with_qualified_name(choice)
        return named

    def _echo(self, conversation: Conversation) -> Json:
        """The fields of a response that repeat its request."""
        effort = conversation.reasoning_effort
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.token_limit,
            "max_tool_calls": self.max_tool_calls,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "prompt_cache_key": self.prompt_cache_key,
            "reasoning": {"effort": _ECHOED_EFFORTS.get(effort or "", effort), "summary": None},
            "safety_identifier": self.safety_identifier,
            "text": {"format": _echoed_format(conversation.response_format)},
            "tool_choice": self._tool_choice(),
            "tools": [offer.echo for offer in offers_of(self.tools)],
            "user": self.user,
        }


def _entries_of(choice: str | Json) -> list[Json]:
    if isinstance(choice, str):
        return []
    entries = choice["tools"] if isinstance(choice.get("tools"), list) else [choice]
    return [entry for entry in entries if isinstance(entry, dict)]


def _with_qualified_name(entry: Any) -> Any:
    if isinstance(entry, dict) and isinstance(entry.get("namespace"), str) and "name" in entry:
        return {"type": entry.get("type"), "name": qualified(entry["namespace"], entry["name"])}
    return entry


def _echoed_format(form: ResponseFormat) -> Json:
    wanted = form.wanted
    if form.type != "json_schema" or wanted is None:
        return {"type": form.type}
    return {
        "type": form.type,
        "name": wanted.name,
        "description": wanted.description,
        "schema": wanted.definition,
        "strict": wanted.strict,
    }
