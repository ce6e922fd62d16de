"""The bodies of /tokenize and /detokenize."""

from typing import Any, Self

from pydantic import Field, model_validator

from cluster import limits
from cluster.api.body import Body
from cluster.chat.conversation import Conversation
from cluster.generation.prompts import Prompter
from cluster.validation import Json


class TokenizeBody(Body):
    """A prompt, or the fields of a chat."""

    model_config = Body.model_config | {"extra": "allow"}

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Any] | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("needs either prompt or messages")
        return self

    def answer(self, prompter: Prompter) -> Json:
        chat = {**(self.model_extra or {}), "messages": self.messages}
        ids = prompter.tokenize(
            Conversation.check(chat) if self.prompt is None else self.prompt, self.add_special_tokens
        )
        return {"count": len(ids), "max_model_len": prompter.limits.max_model_len, "tokens": ids}


class DetokenizeBody(Body):
    tokens: list[int] = Field(max_length=limits.COUNTED_TOKENS, fail_fast=True)

    def answer(self, prompter: Prompter) -> Json:
        prompter.limits.check_ids("tokens", self.tokens)
        return {"prompt": prompter.tokenizer.decode(self.tokens)}
