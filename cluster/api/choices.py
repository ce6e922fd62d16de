"""What Chat Completions and Completions share: a response with a list of choices."""

from abc import abstractmethod
from collections.abc import Iterable

from pydantic import Field

from cluster import limits
from cluster.api.body import GenerationBody
from cluster.api.errors import openai_error
from cluster.api.writer import ResponseWriter
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.tokenizer import ModelTokenizer
from cluster.validation import Json, StrictModel


class StreamOptions(StrictModel):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: int = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class ChoicesWriter(ResponseWriter):
    has_event_names = False
    stream_terminator = b"data: [DONE]\n\n"
    # These are the values of the `object` field in a full response and in a streamed chunk.
    response_object: str
    chunk_object: str

    def __init__(
        self, model: str, responses: list[ResponseBuilder], body: ChoicesBody, tokenizer: ModelTokenizer
    ) -> None:
        super().__init__(model, responses)
        self._include_usage = body.stream_options.include_usage
        self._tokenizer = tokenizer

    @abstractmethod
    def _choice(self, index: int, delta: Delta) -> Json:
        """Returns one entry of a full response's `choices`."""

    def full_response(self) -> Json:
        choices = [self._choice(index, response.whole) for index, response in enumerate(self.responses)]
        return self._envelope(self.response_object, choices) | {"usage": self._usage()}

    def end_events(self) -> Iterable[Json]:
        if not self._include_usage:
            return []
        return [self._envelope(self.chunk_object, choices=[]) | {"usage": self._usage()}]

    def error_events(self, error: Exception) -> Iterable[Json]:
        return [openai_error(error)]

    def _envelope(self, object_type: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": object_type,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def expand_choices(first_choices: list[ResponseBuilder], num_choices: int) -> list[ResponseBuilder]:
    """Returns `num_choices` responses for each prompt, given each prompt's first one."""
    responses = []
    for first_choice in first_choices:
        responses.append(first_choice)
        for choice_index in range(1, num_choices):
            responses.append(first_choice.another(choice_index))
    return responses


def build_choice(index: int, logprobs: Json | None, finish_reason: str | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def token_text(token_bytes: bytes) -> str:
    """Escapes the bytes of a partial character, so that different tokens stay different keys."""
    return token_bytes.decode(errors="backslashreplace")
