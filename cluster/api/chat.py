"""OpenAI's Chat Completions."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from cluster.api.body import with_choices
from cluster.api.choices import ChoicesBody, ChoicesWriter, choice, token_text
from cluster.api.translated import Reasoning, Thinking, agreed
from cluster.api.writer import Writer
from cluster.chat.conversation import Conversation
from cluster.generation.prompts import Prompter
from cluster.generation.response import Delta
from cluster.text.parts import Part
from cluster.validation import Json
from engine.core.errors import InvalidRequest
from engine.core.events import Token
from engine.core.request import MAX_TOP_LOGPROBS


class ChatBody(ChoicesBody, Conversation):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "add_generation_prompt": (True,),
    }

    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    # Clients send other servers' ways of asking for thinking.
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning = Reasoning()

    @model_validator(mode="after")
    def _as_reasoning_effort(self) -> Self:
        effort = agreed("reasoning_effort", self.reasoning_effort, "reasoning.effort", self.reasoning.effort)
        switches = {self.enable_thinking, self.reasoning.enabled}
        budget = self.reasoning.max_tokens
        if effort is not None:
            switches.add(effort != "none")
        if self.thinking is not None:
            switches.add(self.thinking.type != "disabled")
            budget = self.thinking.budget_tokens or budget
        if {True, False} <= switches:
            raise InvalidRequest("reasoning_effort", "one field turns thinking on, and another turns it off")
        if False in switches:
            effort = "none"
        elif True in switches and effort is None:
            effort = "high"
        self.reasoning_effort = effort
        self.thinking_token_budget = agreed(
            "thinking_token_budget", self.thinking_token_budget, "thinking", budget
        )
        return self

    def begin(self, prompter: Prompter, model: str) -> Writer:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        logprobs = self.top_logprobs if self.logprobs else None
        first = prompter.chat(self, self._sampling(logprobs=logprobs), self.cache_salt)
        return ChatWriter(model, with_choices([first], self.n), self, prompter.tokenizer)


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        return [self._chunk(n, delta={"role": "assistant", "content": ""}) for n in range(len(self.replies))]

    def events(self, index: int, delta: Delta) -> Iterator[Json]:
        logprobs = self._logprobs(delta.tokens)
        for news in [_news(part) for part in delta.parts] or [{"content": ""}] * bool(logprobs):
            yield self._chunk(index, logprobs, delta=news)
            logprobs = None
        if delta.finish:
            yield self._chunk(index, finish=self._finish(index), delta={})

    def _choice(self, index: int, delta: Delta) -> Json:
        calls = [part.as_tool_call() for part in delta.parts if part.call]
        message: Json = {"role": "assistant", "content": delta.text or (None if calls else "")}
        if reasoning := delta.joined("reasoning"):
            message |= _reasoning(reasoning)
        if calls:
            message["tool_calls"] = calls
        return choice(index, self._logprobs(delta.tokens), self._finish(index), message=message)

    def _finish(self, index: int) -> str | None:
        reply = self.replies[index]
        return "tool_calls" if reply.finish == "stop" and reply.parts.calls else reply.finish

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*each) for each in token.top]}
            for token in tokens
            if token.logprob is not None
        ]
        return {"content": content} if content else None

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": token_text(raw), "logprob": logprob, "bytes": list(raw)}


def _news(part: Part) -> Json:
    if part.call is None:
        return {"content": part.text} if part.kind == "text" else _reasoning(part.text)
    call = part.as_tool_call() if part.begins else {"function": {"arguments": part.text}}
    return {"tool_calls": [{"index": part.call.index, **call}]}


def _reasoning(text: str) -> Json:
    """Clients read one name or the other."""
    return {"reasoning": text, "reasoning_content": text}
