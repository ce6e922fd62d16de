"""Renders a conversation with the model's chat template."""

import re
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, get_args

from cluster.chat.call_format import ToolCallFormat
from cluster.chat.conversation import Conversation, Function, Message, ReasoningEffort
from cluster.chat.json_calls import HERMES
from cluster.chat.message_adapter import (
    adapt_messages,
    move_system_to_last_user,
    protect_quoted_end_marker,
    to_template_tool,
    with_defaults_as_text,
    with_thinking_block,
)
from cluster.chat.reasoning import ReasoningFormat
from cluster.chat.template_probe import TemplateProbe
from cluster.chat.template_scans import shorten_scans
from cluster.text.special_token_escaper import SpecialTokenEscaper
from cluster.validation import Json
from engine.core.errors import InvalidRequest

_EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
_LABEL_PATTERN = re.compile(r"Label\d+x")


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    text: str
    """The text has any BOS token, and the special tokens that the client wrote are escaped."""
    reasoning: ReasoningFormat | None
    """None if the response cannot start with reasoning."""
    is_thinking_off: bool = False


class ChatTemplate:
    def __init__(self, hf_tokenizer: Any, escaper: SpecialTokenEscaper) -> None:
        if isinstance(hf_tokenizer.chat_template, str):
            hf_tokenizer.chat_template = shorten_scans(hf_tokenizer.chat_template)
        self._hf_tokenizer = hf_tokenizer
        self._escaper = escaper
        # transformers would take these for its own arguments, one of which replaces the template.
        self._reserved_variables = {
            "self",
            "messages",
            *signature(hf_tokenizer.apply_chat_template).parameters,
            *hf_tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
            *hf_tokenizer.special_tokens_map,
        }

        probe = TemplateProbe(hf_tokenizer)
        # A model without a call format of its own is taught Hermes's in the system prompt.
        self.call_format: ToolCallFormat = probe.call_format or HERMES
        self._reasoning = probe.reasoning
        self.has_channels = probe.reasoning is not None and probe.reasoning.has_channels
        self._capabilities = probe.find_capabilities()
        self._known_efforts = probe.find_reasoning_efforts()

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that structure a response. Some tokenizers have special tokens for them."""
        return self.call_format.markers + (self._reasoning.markers if self._reasoning else ())

    def render(self, conversation: Conversation) -> RenderedPrompt:
        """Raises InvalidRequest if the template refuses the chat, or would drop a part of it."""
        if self._hf_tokenizer.chat_template is None:
            problem = "this model has no chat template; send it a plain prompt instead"
            raise InvalidRequest("messages", problem)
        reserved = conversation.chat_template_kwargs.keys() & self._reserved_variables
        if reserved:
            raise InvalidRequest("chat_template_kwargs", f"{min(reserved)} is not a variable of the template")

        functions = conversation.prompt_functions
        if not self._capabilities.any_enum_default:
            functions = [with_defaults_as_text(function) for function in functions]
        tools = [to_template_tool(function) for function in functions]
        messages = self._prepare_messages(conversation, tools)
        variables = self._effort_variables(conversation.reasoning_effort) | conversation.chat_template_kwargs
        arguments = self._escaper.escape(variables)
        if tools and self._capabilities.tools:
            arguments["tools"] = self._escaper.escape(tools)
        arguments["continue_final_message"] = conversation.continue_final_message
        arguments["add_generation_prompt"] = not conversation.continue_final_message
        text = self._render_checked(messages, arguments)

        reasoning = self._reasoning
        if reasoning is None:
            return RenderedPrompt(text, reasoning=None)
        if conversation.continue_final_message:
            continued_text = self._escaper.escape(messages[-1]["content"]).strip()
            return _prompt_for_continuation(text, continued_text, reasoning)
        is_thinking_off = variables.get("enable_thinking") is False
        prompt = _prompt_for_new_message(text, reasoning, is_thinking_off)
        return replace(prompt, is_thinking_off=is_thinking_off)

    def _prepare_messages(self, conversation: Conversation, tools: list[Json]) -> list[Json]:
        client_messages = list(conversation.messages)
        custom_tool = conversation.forced_custom_tool
        if custom_tool is not None:
            instruction = (
                f"Use the tool {custom_tool.name} now. Write its input as plain text, and nothing else."
            )
            client_messages.append(Message(role="user", content=instruction))
        messages = adapt_messages(client_messages, tools, self._capabilities)

        if self._reasoning is not None:
            num_finished = len(messages)
            if conversation.continue_final_message:
                num_finished -= 1
            for index in range(num_finished):
                messages[index] = protect_quoted_end_marker(messages[index], self._reasoning)
        return messages

    def _render_checked(self, messages: list[Json], arguments: Json) -> str:
        try:
            dropped = self._find_dropped_input(messages, arguments)
            if dropped and messages[0]["role"] == "system":
                messages = move_system_to_last_user(messages)
                dropped = self._find_dropped_input(messages, arguments)
            text = self._apply_template(self._escaper.escape(messages), arguments)
        except Exception as error:
            # A template may raise any kind of error.
            cause = self._escaper.unescape(str(error))
            problem = f"the model's chat template refused them: {cause:.300}"
            raise InvalidRequest("messages", problem) from error
        if dropped:
            raise InvalidRequest("messages", f"the model's chat template would leave out {dropped}")
        return text

    def _find_dropped_input(self, messages: list[Json], arguments: Json) -> str:
        """Describes the first input that the template would drop. Returns "" if there is none.

        A template may escape or trim a text, so each text is replaced by a label to search for.
        """
        description_by_label: dict[str, str] = {}

        def new_label(description: str) -> str:
            label = f"Label{len(description_by_label)}x"
            description_by_label[label] = description
            return label

        labelled_messages = []
        for message in messages:
            labelled = dict(message)
            if message["content"]:
                labelled["content"] = new_label(f"a {message['role']} message")
            if message.get("tool_calls"):
                labelled["tool_calls"] = [
                    call | {"function": {"name": new_label("a tool call"), "arguments": {}}}
                    for call in message["tool_calls"]
                ]
            labelled_messages.append(labelled)
        if "tools" in arguments:
            labelled_tool = to_template_tool(Function(name=new_label("the tools")))
            arguments = arguments | {"tools": [labelled_tool]}

        text = self._apply_template(labelled_messages, arguments)
        rendered_labels = set(_LABEL_PATTERN.findall(text))
        for label, description in description_by_label.items():
            if label not in rendered_labels:
                return description
        return ""

    def _effort_variables(self, effort: ReasoningEffort | None) -> Json:
        """Returns the template variables for the nearest effort that the template knows."""
        if effort is None:
            return {}
        variables: Json = {"enable_thinking": effort != "none"}

        # The substitute must not turn thinking on or off. In Harmony, no effort does that.
        candidates: list[ReasoningEffort]
        if effort == "none" and not self.has_channels:
            candidates = [known for known in self._known_efforts if known == "none"]
        else:
            candidates = [known for known in self._known_efforts if known != "none"]
        if candidates:
            rank = _EFFORTS.index(effort)
            variables["reasoning_effort"] = min(
                candidates, key=lambda known: abs(_EFFORTS.index(known) - rank)
            )
        return variables

    def _apply_template(self, messages: list[Json], arguments: Json) -> str:
        if self._capabilities.reasoning_only_as_block:
            messages = [with_thinking_block(message) for message in messages]
        text: str = self._hf_tokenizer.apply_chat_template(conversation=messages, tokenize=False, **arguments)
        return text


def _prompt_for_new_message(text: str, reasoning: ReasoningFormat, is_thinking_off: bool) -> RenderedPrompt:
    """Works out from the end of the prompt whether its reasoning is open, closed or optional."""
    if reasoning.has_channels and is_thinking_off:
        # The template has no switch, so the response is given empty reasoning.
        closed_text = text + reasoning.start_marker + reasoning.end_marker + reasoning.next_message
        return RenderedPrompt(closed_text, replace(reasoning, is_allowed=False))
    stripped_text = text.rstrip()
    if stripped_text.endswith(reasoning.end_marker):
        return RenderedPrompt(text, replace(reasoning, is_allowed=False))
    if not stripped_text.endswith(reasoning.start_marker):
        return RenderedPrompt(text, reasoning)
    if is_thinking_off:
        # This template always opens the reasoning, so it is closed here.
        closed_text = f"{text}\n{reasoning.end_marker}\n\n"
        return RenderedPrompt(closed_text, replace(reasoning, is_allowed=False))
    return RenderedPrompt(text, replace(reasoning, is_open=True))


def _prompt_for_continuation(text: str, continued_text: str, reasoning: ReasoningFormat) -> RenderedPrompt:
    """Works out whether the message that the model continues is still inside its reasoning."""
    marker = reasoning.start_marker
    preceding_text = text[: text.rfind(continued_text)].rstrip()
    has_started = continued_text.startswith(marker) or preceding_text.endswith(marker)
    if has_started and reasoning.end_marker not in continued_text:
        return RenderedPrompt(text, replace(reasoning, is_open=True))
    return RenderedPrompt(text, reasoning=None)
