"""OpenAI's Chat Completions."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

from pydantic import model_validator

from cluster.api.choices import ChoicesBody, ChoicesWriter, build_choice, expand_choices, token_text
from cluster.api.thinking import ReasoningOptions, ThinkingOptions, resolve_thinking
from cluster.api.writer import ResponseWriter
from cluster.chat.conversation import Conversation
from cluster.generation.prompts import Prompter
from cluster.generation.response import Delta
from cluster.text.parts import Part
from cluster.validation import Json
from engine.core.errors import InvalidRequest
from engine.core.events import Token
from engine.core.request import NumLogprobs


class ChatConversation(Conversation):
    """A conversation that also accepts other servers' fields for thinking."""

    enable_thinking: bool | None = None
    thinking: ThinkingOptions | None = None
    reasoning: ReasoningOptions | None = None

    @model_validator(mode="after")
    def _apply_thinking_fields(self) -> Self:
        settings = resolve_thinking(
            reasoning_effort=self.reasoning_effort,
            thinking_token_budget=self.thinking_token_budget,
            template_enable_thinking=self.chat_template_kwargs.get("enable_thinking"),
            reasoning=self.reasoning,
            thinking=self.thinking,
            enable_thinking=self.enable_thinking,
        )
        self.reasoning_effort = settings.effort
        self.thinking_token_budget = settings.budget_tokens
        return self


class ChatBody(ChoicesBody, ChatConversation):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "add_generation_prompt": (True,),
    }

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def prepare(self, prompter: Prompter, model: str) -> ResponseWriter:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        num_logprobs = self.top_logprobs if self.logprobs else None
        sampling = self._sampling_params(logprobs=num_logprobs)
        first_choice = prompter.chat(self, sampling, self.cache_salt)
        responses = expand_choices([first_choice], self.n)
        return ChatWriter(model, responses, body=self, tokenizer=prompter.tokenizer)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def start_events(self) -> Iterable[Json]:
        message_delta = {"role": "assistant", "content": ""}
        return [self._chunk(index, message_delta) for index in range(len(self.responses))]

    def delta_events(self, index: int, delta: Delta) -> Iterator[Json]:
        logprobs = self._logprobs(delta.tokens)
        message_deltas = [_to_message_delta(part) for part in delta.parts]
        if logprobs and not message_deltas:
            message_deltas.append({"content": ""})
        for message_delta in message_deltas:
            yield self._chunk(index, message_delta, logprobs=logprobs)
            # Only the first chunk carries the logprobs.
            logprobs = None
        if delta.finish:
            yield self._chunk(index, {}, finish_reason=self._finish_reason(index))

    def _chunk(
        self, index: int, message_delta: Json, logprobs: Json | None = None, finish_reason: str | None = None
    ) -> Json:
        choice = build_choice(index, delta=message_delta, logprobs=logprobs, finish_reason=finish_reason)
        return self._envelope(self.chunk_object, [choice])

    def _choice(self, index: int, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text}
        reasoning = delta.joined("reasoning")
        if reasoning:
            message |= _reasoning_fields(reasoning)
        tool_calls = [part.as_tool_call() for part in delta.parts if part.call]
        if tool_calls:
            message["content"] = delta.text or None
            message["tool_calls"] = tool_calls
        return build_choice(
            index,
            message=message,
            logprobs=self._logprobs(delta.tokens),
            finish_reason=self._finish_reason(index),
        )

    def _finish_reason(self, index: int) -> str | None:
        response = self.responses[index]
        if response.finish == "stop" and response.parts.calls:
            return "tool_calls"
        return response.finish

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        entries = []
        for token in tokens:
            if token.logprob is None:
                continue
            entry = self._logprob_entry(token.id, token.logprob)
            entry["top_logprobs"] = [
                self._logprob_entry(token_id, logprob) for token_id, logprob in token.top
            ]
            entries.append(entry)
        return {"content": entries} if entries else None

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = self._tokenizer.token_bytes(token_id)
        return {"token": token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}


def _to_message_delta(part: Part) -> Json:
    if part.call is not None:
        call = part.as_tool_call() if part.begins else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": part.call.index, **call}]}
    if part.kind == "reasoning":
        return _reasoning_fields(part.text)
    return {"content": part.text}


def _reasoning_fields(text: str) -> Json:
    """Returns the reasoning under both names, because clients read one or the other."""
    return {"reasoning": text, "reasoning_content": text}
