"""OpenAI's Completions."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt

from cluster import limits
from cluster.api.body import with_choices
from cluster.api.choices import ChoicesBody, ChoicesWriter, choice, token_text
from cluster.api.writer import Writer
from cluster.chat.conversation import ResponseFormat
from cluster.generation.prompts import Prompter
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.tokenizer import ModelTokenizer
from cluster.validation import Json
from engine.core.errors import InvalidRequest
from engine.core.events import Token

# For the OpenAPI document.
_Filled = Field(min_length=1)
_Prompt = Annotated[str, _Filled] | Annotated[list[NonNegativeInt], _Filled]


def _prompts(value: Any) -> list[Any]:
    prompts = [value] if isinstance(value, str) or _is_ids(value) else value
    if not (isinstance(prompts, list) and all(isinstance(each, str) or _is_ids(each) for each in prompts)):
        raise ValueError("must be a string, an array of token ids, or an array of either")
    return prompts


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        list[str | list[int]],
        Field(max_length=limits.REPLIES, fail_fast=True),
        BeforeValidator(_prompts, _Prompt | Annotated[list[_Prompt], _Filled]),
    ]
    logprobs: int | None = None
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat()

    def begin(self, prompter: Prompter, model: str) -> Writer:
        if len(self.prompt) * self.n > limits.REPLIES:
            raise InvalidRequest("n", f"times the number of prompts must not exceed {limits.REPLIES}")
        sampling = self._sampling(
            max_tokens=max(16, self.min_tokens or 0) if self.token_limit is None else self.token_limit,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        firsts = prompter.complete(self.prompt, sampling, self.cache_salt, self.response_format.wanted)
        if self.echo:
            entries = sum(len(first.request.prompt) for first in firsts) * self.n * (1 + (self.logprobs or 0))
            if entries > limits.ECHOED_ENTRIES:
                raise InvalidRequest(
                    "echo", f"would return over {limits.ECHOED_ENTRIES:,} tokens and alternatives"
                )
        return CompletionWriter(model, with_choices(firsts, self.n), self, prompter.tokenizer)


class CompletionWriter(ChoicesWriter):
    operation = "text_completion"
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, model: str, replies: list[ResponseBuilder], body: CompletionBody, tokenizer: ModelTokenizer
    ) -> None:
        super().__init__(model, replies, body, tokenizer)
        self._has_logprobs = body.logprobs is not None
        self._offsets: Counter[int] = Counter()
        self._unechoed = {n: body.prompt[n // body.n] for n in range(len(replies))} if body.echo else {}

    def opening(self) -> Iterable[Json]:
        return ()

    def events(self, index: int, delta: Delta) -> Iterable[Json]:
        if not (delta.tokens or delta.finish):
            return ()
        news = self._choice(index, delta)
        return [self._envelope(self.chunk_object, [news])] * bool(
            news["text"] or news["logprobs"] or delta.finish
        )

    def is_laborious(self, index: int, delta: Delta) -> bool:
        return index in self._unechoed or super().is_laborious(index, delta)

    def _choice(self, index: int, delta: Delta) -> Json:
        echo, echoed = "", []
        if (prompt := self._unechoed.pop(index, None)) is not None:
            reply = self.replies[index]
            echo = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
            echoed = [reply.scores.get(at) or Token(token) for at, token in enumerate(reply.request.prompt)]
        logprobs = None
        if self._has_logprobs and (echoed or delta.tokens):
            logprobs = self._logprobs(index, echoed + delta.tokens, len(echoed), len(echo))
        return choice(index, logprobs, delta.finish, text=echo + delta.text)

    def _logprobs(self, index: int, tokens: list[Token], echoed: int, echo_length: int) -> Json:
        pieces = [self._tokenizer.token_bytes(token.id) for token in tokens]
        lengths = [sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces]  # characters begun
        # A prompt's tokens may spell more than its text, by a BOS or a space at the start.
        start = self._offsets[index] + echo_length - sum(lengths[:echoed])
        *offsets, self._offsets[index] = accumulate(lengths, initial=start)
        return {
            "tokens": [token_text(piece) for piece in pieces],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                None if token.logprob is None else self._alternatives(token) for token in tokens
            ],
            "text_offset": [max(offset, 0) for offset in offsets],
        }

    def _alternatives(self, token: Token) -> dict[str, float]:
        """Of two tokens with one text, the likelier stays."""
        alternatives: dict[str, float] = {}
        for each, logprob in token.top:
            alternatives.setdefault(token_text(self._tokenizer.token_bytes(each)), logprob)
        return alternatives
