"""A model's chat template. What it accepts and how it writes calls are learnt by rendering trial chats."""

import re
from dataclasses import dataclass
from inspect import signature
from typing import Any, get_args

from cluster.chat.conversation import Conversation, Effort, Function, Message
from cluster.chat.history import Accepts, described, fit, keeping_quoted_closer, system_in_last_user
from cluster.chat.json_calls import BARE, LISTED, NAMED, TAGGED
from cluster.chat.syntax import CallSyntax
from cluster.chat.xml_calls.syntax import XML
from cluster.text.escapes import Escaper
from cluster.validation import Json
from engine.core.errors import InvalidRequest

_SYNTAXES = (TAGGED, XML, LISTED, NAMED, BARE)
_THOUGHT_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_TRIAL_DESCRIPTION = "A trial."
_TRIAL_TOOLS = [described(Function(name="trial", description=_TRIAL_DESCRIPTION))]
_TRIAL_VALUE = "trialvalue"
_TRIAL_NAME = "Trialname"
_LABEL = re.compile(r"Label\d+x")


@dataclass(frozen=True, slots=True)
class Thinking:
    opener: str
    closer: str
    begun: bool = False
    """The prompt has written the opener. Otherwise the model may."""
    is_allowed: bool = True
    """False if the prompt has closed the thought. A model that no grammar holds may think even so."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, escaper: Escaper) -> None:
        self._tokenizer, self._escaper = tokenizer, escaper
        # transformers would take these as its own arguments, one of which replaces the template.
        self._reserved = {"self", "messages", *signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
        source = str(tokenizer.chat_template)
        self.thought_markers = next((pair for pair in _THOUGHT_MARKERS if pair[1] in source), None)
        written = self._trial("uct", _TRIAL_TOOLS) or ""
        native = next((each for each in _SYNTAXES if re.search(each.signature, written)), None)
        if _TRIAL_DESCRIPTION not in written:
            native = None
        self.syntax: CallSyntax = native or TAGGED

        def renders(*orders: str) -> bool:
            return all(self._trial(order, _TRIAL_TOOLS if "t" in order else None) for order in orders)

        self._accepts = Accepts(
            system=renders("su"),
            late_system=renders("susu", "suasu", *["suctsu"] * bool(native)),
            any_order=renders("uu", "uaau", "au"),
            no_user=renders("s") and bool(self._trial("s", _TRIAL_TOOLS)),
            silence=renders("ueu"),
            reasoning=self.thought_markers is not None,
            tools=native is not None,
            text_with_calls=renders("ubt"),
            text_before_calls=renders("uactact", "uactau"),
            many_calls=(self._trial("uCtt", _TRIAL_TOOLS) or "").count(_TRIAL_VALUE) == 2,
            user_after_tool=renders("uctu"),
            any_call_id=native not in (LISTED, NAMED),
            names=_TRIAL_NAME in (self._trial("n") or ""),
        )
        self._efforts = [each for each in _EFFORTS if self._trial("u", reasoning_effort=each)]

    @property
    def markers(self) -> tuple[str, ...]:
        """Texts that structure a reply. Some tokenizers make special tokens of them."""
        return *self.syntax.markers, *(self.thought_markers or ())

    def render(self, conversation: Conversation) -> tuple[str, Thinking | None]:
        """The prompt's text, with any BOS and with escapes, and how the reply can think."""
        if self._tokenizer.chat_template is None:
            raise InvalidRequest(
                "messages", "this model has no chat template; send it a plain prompt instead"
            )
        if reserved := sorted(conversation.chat_template_kwargs.keys() & self._reserved):
            raise InvalidRequest("chat_template_kwargs", f"{reserved[0]} is not a variable of the template")
        tools = list(map(described, conversation.listed))
        variables = self._effort_variables(conversation.reasoning_effort) | conversation.chat_template_kwargs
        messages = fit(_messages_of(conversation), tools, self._accepts)
        arguments = self._escaper.escape(variables)
        if tools and self._accepts.tools:
            arguments["tools"] = self._escaper.escape(tools)
        continues = conversation.continue_final_message
        if self.thought_markers:
            ended = messages[:-1] if continues else messages
            messages[: len(ended)] = [keeping_quoted_closer(turn, *self.thought_markers) for turn in ended]
        try:
            left_out = self._left_out(messages, continues, arguments)
            if left_out and messages[0]["role"] == "system":
                messages = system_in_last_user(messages)
                left_out = self._left_out(messages, continues, arguments)
            text = self._apply(continues, conversation=self._escaper.escape(messages), **arguments)
        except Exception as error:  # a template may raise anything
            problem = self._escaper.unescape(str(error))
            raise InvalidRequest(
                "messages", f"the model's chat template refused them: {problem:.300}"
            ) from error
        if left_out:
            raise InvalidRequest("messages", f"the model's chat template would leave out {left_out}")

        if self.thought_markers is None:
            return text, None
        opener, closer = self.thought_markers
        if continues:
            prefill = self._escaper.escape(messages[-1]["content"]).strip()
            before = text[: text.rfind(prefill)].rstrip()
            is_open = closer not in prefill and (prefill.startswith(opener) or before.endswith(opener))
            return text, Thinking(opener, closer, begun=True) if is_open else None
        if not text.rstrip().endswith(opener):
            return text, Thinking(opener, closer, is_allowed=not text.rstrip().endswith(closer))
        if variables.get("enable_thinking") is False:  # The template has no switch.
            return f"{text}\n{closer}\n\n", Thinking(opener, closer, is_allowed=False)
        return text, Thinking(opener, closer, begun=True)

    def _left_out(self, messages: list[Json], continues: bool, arguments: Json) -> str:
        """What the template drops from a chat of this shape, if anything.

        A template may escape or trim a text, so the chat is rendered with a label in place of each.
        """
        subjects: dict[str, str] = {}

        def label(subject: str) -> str:
            name = f"Label{len(subjects)}x"
            subjects[name] = subject
            return name

        labelled = []
        for message in messages:
            copy = dict(message)
            if message["content"]:
                copy["content"] = label(f"a {message['role']} message")
            if calls := message.get("tool_calls"):
                functions = [{"name": label("a tool call"), "arguments": {}} for _ in calls]
                copy["tool_calls"] = [
                    call | {"function": function} for call, function in zip(calls, functions, strict=True)
                ]
            labelled.append(copy)
        if "tools" in arguments:
            arguments = arguments | {"tools": [described(Function(name=label("the tools")))]}
        shown = set(_LABEL.findall(self._apply(continues, conversation=labelled, **arguments)))
        return next((subject for name, subject in subjects.items() if name not in shown), "")

    def _effort_variables(self, effort: Effort | None) -> Json:
        """With the nearest effort that the template knows. Asking for some never gives none."""
        if effort is None:
            return {}
        variables: Json = {"enable_thinking": effort != "none"}
        if known := [each for each in self._efforts if (each == "none") == (effort == "none")]:
            wanted = _EFFORTS.index(effort)
            variables["reasoning_effort"] = min(known, key=lambda each: abs(_EFFORTS.index(each) - wanted))
        return variables

    def _apply(self, continues: bool, /, **arguments: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            add_generation_prompt=not continues, continue_final_message=continues, tokenize=False, **arguments
        )
        return text

    def _trial(self, order: str, tools: list[Json] | None = None, **variables: Any) -> str | None:
        """The text of a chat with a message for each letter, if it shows them all in that order."""
        messages = [_trial_message(letter, f"Trial{index}") for index, letter in enumerate(order)]
        try:
            text = self._apply(False, conversation=messages, tools=tools, **variables)
        except Exception:  # as above
            return None
        # Where the opening system message goes is the template's affair.
        first, *rest = [text.find(message["content"]) for message in messages if message["content"]]
        places = rest if order[0] == "s" else [first, *rest]
        return text if min([first, *places]) >= 0 and places == sorted(places) else None


def _messages_of(conversation: Conversation) -> list[Message]:
    function = conversation.forced_custom_tool
    if function is None:
        return conversation.messages
    request = f"Use the tool {function.name} now. Write its input as plain text, and nothing else."
    return [*conversation.messages, Message(role="user", content=request)]


def _trial_message(letter: str, content: str) -> Json:
    """System, user, named user, assistant, empty, one call, two Calls, both text and a call, or tool."""
    call = {
        "id": "trialcall",
        "type": "function",
        "function": {"name": "trial", "arguments": {"key": _TRIAL_VALUE}},
    }
    if letter in "ecCb":
        calls = {"tool_calls": [call] * (1 + (letter == "C"))} if letter != "e" else {}
        return {"role": "assistant", "content": content if letter == "b" else "", **calls}
    if letter == "n":
        return {"role": "user", "name": _TRIAL_NAME, "content": content}
    role = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}[letter]
    return {"role": role, "content": content} | ({"tool_call_id": call["id"]} if letter == "t" else {})
