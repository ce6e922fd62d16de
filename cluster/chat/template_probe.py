"""Learns what a chat template supports by rendering small trial chats."""

import re
from typing import Any, get_args

from cluster.chat.call_format import ToolCallFormat
from cluster.chat.conversation import Function, ReasoningEffort
from cluster.chat.gemma_calls.call_format import GEMMA
from cluster.chat.harmony import HARMONY, HARMONY_EFFORTS, HARMONY_REASONING
from cluster.chat.json_calls import HERMES, LLAMA_JSON, MISTRAL_ARGS, MISTRAL_LIST
from cluster.chat.message_adapter import (
    REASONING_KEYS,
    TemplateCapabilities,
    to_template_tool,
    with_thinking_block,
)
from cluster.chat.reasoning import ReasoningFormat
from cluster.chat.xml_calls.call_format import QWEN_XML
from cluster.validation import Json

_CALL_FORMATS = (HERMES, QWEN_XML, MISTRAL_LIST, MISTRAL_ARGS, LLAMA_JSON, HARMONY, GEMMA)
_REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
)

_TOOL_DESCRIPTION = "A trial."
_TOOLS = [to_template_tool(Function(name="trial", description=_TOOL_DESCRIPTION))]
_ENUM_PARAMETERS = {"type": "object", "properties": {"key": {"type": "integer", "enum": [1], "default": 1}}}
_ENUM_TOOLS = [to_template_tool(Function(name="trial", parameters=_ENUM_PARAMETERS))]
_ARGUMENT_VALUE = "trialvalue"
_USER_NAME = "Trialname"
_THOUGHT = "Trialthought"
_CALL = {
    "id": "trialcall",
    "type": "function",
    "function": {"name": "trial", "arguments": {"key": _ARGUMENT_VALUE}},
}
_THINKING_CALL = {"role": "assistant", "content": "", "tool_calls": [_CALL]} | dict.fromkeys(
    REASONING_KEYS, _THOUGHT
)

# A trial chat is written as a string of these keys. A message that has no content here
# gets a unique text.
_MESSAGES: dict[str, Json] = {
    "system": {"role": "system"},
    "user": {"role": "user"},
    "named_user": {"role": "user", "name": _USER_NAME},
    "assistant": {"role": "assistant"},
    "empty_assistant": {"role": "assistant", "content": ""},
    "call": {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    "two_calls": {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]},
    "text_and_call": {"role": "assistant", "tool_calls": [_CALL]},
    "thinking_call": _THINKING_CALL,
    "thinking_block_call": with_thinking_block(_THINKING_CALL),
    "result": {"role": "tool", "tool_call_id": _CALL["id"]},
}


class TemplateProbe:
    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self.call_format = self._find_call_format()
        """The template's own call format, or None if it has none that Headrace knows."""
        self.reasoning = self._find_reasoning_format()
        """How the template marks reasoning, or None if it has none."""

    def find_capabilities(self) -> TemplateCapabilities:
        late_system_chats = ["system user system user", "system user assistant system user"]
        if self.call_format is not None:
            late_system_chats.append("system user call result system user")
        two_calls_text = self._render("user two_calls result result", _TOOLS)

        return TemplateCapabilities(
            system_role=self._renders("system user"),
            late_system_message=self._renders(*late_system_chats),
            any_role_order=self._renders("user user", "user assistant assistant user", "assistant user"),
            no_user_message=self._renders("system") and bool(self._render("system", _TOOLS)),
            empty_assistant_message=self._renders("user empty_assistant user"),
            reasoning=self.reasoning is not None,
            reasoning_only_as_block=self._reads_reasoning_only_as_block(),
            tools=self.call_format is not None,
            text_with_calls=self._renders(
                "user text_and_call result", "user text_and_call result assistant user"
            ),
            text_before_calls=self._renders_text_before_calls(),
            parallel_calls=two_calls_text.count(_ARGUMENT_VALUE) == 2,
            user_after_tool=self._renders("user call result user"),
            any_call_id=self.call_format not in (MISTRAL_LIST, MISTRAL_ARGS),
            user_names=_USER_NAME in self._render("named_user"),
            any_enum_default=self.call_format is None or bool(self._render("user", _ENUM_TOOLS)),
        )

    def find_reasoning_efforts(self) -> list[ReasoningEffort]:
        """Returns the values of `reasoning_effort` that the template does not refuse."""
        efforts = HARMONY_EFFORTS if self.call_format is HARMONY else get_args(ReasoningEffort)
        return [effort for effort in efforts if self._render("user", reasoning_effort=effort)]

    def _find_reasoning_format(self) -> ReasoningFormat | None:
        if self.call_format is HARMONY:
            return HARMONY_REASONING
        source = str(self._hf_tokenizer.chat_template)
        for reasoning in _REASONING_FORMATS:
            if reasoning.end_marker in source:
                return reasoning
        return None

    def _find_call_format(self) -> ToolCallFormat | None:
        text = self._render("user call result", _TOOLS)
        if _TOOL_DESCRIPTION not in text:
            return None
        for call_format in _CALL_FORMATS:
            if re.search(call_format.detection_pattern, text):
                return call_format
        return None

    def _renders_text_before_calls(self) -> bool:
        """Returns False too if the text would end the turn, which teaches a model to stop before its call."""
        if self.call_format is HARMONY:
            # The text would be an answer in the channel `final`.
            return False
        if self.call_format is not None:
            after_text = self._render("user assistant call result", _TOOLS).partition("Trial1")[2]
            if after_text.startswith(self.call_format.end_of_turn_markers):
                return False
        return self._renders(
            "user assistant call result assistant call result",
            "user assistant call result assistant user",
        )

    def _reads_reasoning_only_as_block(self) -> bool:
        if self.reasoning is None or _THOUGHT in self._render("user thinking_call result", _TOOLS):
            return False
        text = self._render("user thinking_block_call result", _TOOLS)
        return self.reasoning.start_marker + _THOUGHT in text

    def _renders(self, *chats: str) -> bool:
        for chat in chats:
            tools = _TOOLS if "result" in chat else None
            if not self._render(chat, tools):
                return False
        return True

    def _render(self, chat: str, tools: list[Json] | None = None, **variables: Any) -> str:
        """Returns the prompt, or "" if the template refuses, drops or reorders a message."""
        messages = []
        for index, key in enumerate(chat.split()):
            messages.append({"content": f"Trial{index}"} | _MESSAGES[key])
        try:
            text: str = self._hf_tokenizer.apply_chat_template(
                conversation=messages, tools=tools, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception:
            # A template may raise any kind of error.
            return ""

        contents = [message["content"] for message in messages if isinstance(message["content"], str)]
        positions = [text.find(content) for content in contents if content]
        if min(positions) < 0:
            return ""
        if messages[0]["role"] == "system":
            # A template may put the leading system message anywhere.
            positions = positions[1:]
        return text if positions == sorted(positions) else ""
