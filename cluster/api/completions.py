"""OpenAI's Completions."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt

from cluster import limits
from cluster.api.choices import ChoicesBody, ChoicesWriter, build_choice, expand_choices, token_text
from cluster.api.writer import ResponseWriter
from cluster.chat.conversation import ResponseFormat
from cluster.generation.prompts import Prompter
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.tokenizer import ModelTokenizer
from cluster.validation import Json
from engine.core.errors import InvalidRequest
from engine.core.events import Token
from engine.core.request import NumLogprobs

_DEFAULT_MAX_TOKENS = 16

# These types only describe `prompt` in the OpenAPI document.
_NonEmpty = Field(min_length=1)
_Prompt = Annotated[str, _NonEmpty] | Annotated[list[NonNegativeInt], _NonEmpty]
_PromptOrBatch = _Prompt | Annotated[list[_Prompt], _NonEmpty]


def _to_batch(value: Any) -> list[Any]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(_is_prompt(item) for item in value):
        return value
    raise ValueError("must be a string, an array of token ids, or an array of either")


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(item) is int for item in value)
    return isinstance(value, str)


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        list[str | list[int]],
        Field(max_length=limits.MAX_RESPONSES, fail_fast=True),
        BeforeValidator(_to_batch, json_schema_input_type=_PromptOrBatch),
    ]
    logprobs: NumLogprobs | None = None
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat()

    def prepare(self, prompter: Prompter, model: str) -> ResponseWriter:
        if len(self.prompt) * self.n > limits.MAX_RESPONSES:
            raise InvalidRequest("n", f"times the number of prompts must not exceed {limits.MAX_RESPONSES}")

        max_tokens = self.requested_max_tokens
        if max_tokens is None:
            max_tokens = max(_DEFAULT_MAX_TOKENS, self.min_tokens or 0)
        sampling = self._sampling_params(
            max_tokens=max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        first_choices = prompter.complete(
            self.prompt,
            sampling,
            cache_salt=self.cache_salt,
            output_schema=self.response_format.output_schema,
        )
        if self.echo:
            self._check_echo_size(first_choices)
        responses = expand_choices(first_choices, self.n)
        return CompletionWriter(model, responses, body=self, tokenizer=prompter.tokenizer)

    def _check_echo_size(self, first_choices: list[ResponseBuilder]) -> None:
        num_prompt_tokens = sum(len(choice.request.prompt) for choice in first_choices)
        entries_per_token = 1 + (self.logprobs or 0)
        if num_prompt_tokens * self.n * entries_per_token > limits.MAX_ECHOED_LOGPROBS:
            problem = f"would return over {limits.MAX_ECHOED_LOGPROBS:,} tokens and alternatives"
            raise InvalidRequest("echo", problem)


class CompletionWriter(ChoicesWriter):
    operation = "text_completion"
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, model: str, responses: list[ResponseBuilder], body: CompletionBody, tokenizer: ModelTokenizer
    ) -> None:
        super().__init__(model, responses, body, tokenizer)
        self._has_logprobs = body.logprobs is not None

        # Both of these are keyed by the index of the choice.
        self._next_text_offsets: Counter[int] = Counter()
        self._prompts_to_echo: dict[int, str | list[int]] = {}
        if body.echo:
            for index in range(len(responses)):
                self._prompts_to_echo[index] = body.prompt[index // body.n]

    def start_events(self) -> Iterable[Json]:
        return []

    def delta_events(self, index: int, delta: Delta) -> Iterable[Json]:
        if not (delta.tokens or delta.finish):
            return []
        choice = self._choice(index, delta)
        if not (choice["text"] or choice["logprobs"] or delta.finish):
            return []
        return [self._envelope(self.chunk_object, [choice])]

    def is_slow_to_write(self, index: int, delta: Delta) -> bool:
        return index in self._prompts_to_echo or super().is_slow_to_write(index, delta)

    def _choice(self, index: int, delta: Delta) -> Json:
        echo_text, echo_tokens = self._take_echo(index)
        tokens = echo_tokens + delta.tokens
        logprobs = None
        if self._has_logprobs and tokens:
            if echo_tokens:
                # The tokens may spell more than the text does, such as a BOS or a leading space.
                num_spelled = sum(self._count_characters(token) for token in echo_tokens)
                self._next_text_offsets[index] = len(echo_text) - num_spelled
            logprobs = self._logprobs(index, tokens)
        return build_choice(index, text=echo_text + delta.text, logprobs=logprobs, finish_reason=delta.finish)

    def _take_echo(self, index: int) -> tuple[str, list[Token]]:
        """Returns the prompt's text and tokens, if the choice has yet to echo them."""
        prompt = self._prompts_to_echo.pop(index, None)
        if prompt is None:
            return "", []
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        response = self.responses[index]
        tokens = []
        for position, token_id in enumerate(response.request.prompt):
            tokens.append(response.prompt_logprobs.get(position) or Token(token_id))
        return text, tokens

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        text_offsets = []
        for token in tokens:
            text_offsets.append(max(self._next_text_offsets[index], 0))
            self._next_text_offsets[index] += self._count_characters(token)
        return {
            "tokens": [self._token_text(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top_logprobs(token) for token in tokens],
            "text_offset": text_offsets,
        }

    def _top_logprobs(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        logprob_by_text: dict[str, float] = {}
        for token_id, logprob in token.top:
            # If two tokens have the same text, the more likely one is kept.
            logprob_by_text.setdefault(self._token_text(token_id), logprob)
        return logprob_by_text

    def _token_text(self, token_id: int) -> str:
        return token_text(self._tokenizer.token_bytes(token_id))

    def _count_characters(self, token: Token) -> int:
        """Counts the characters that start in the token. UTF-8 continuation bytes start none."""
        return sum(not 0x80 <= byte < 0xC0 for byte in self._tokenizer.token_bytes(token.id))
