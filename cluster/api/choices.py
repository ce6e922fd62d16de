"""What Chat Completions and Completions share: a list of choices in one envelope."""

from abc import abstractmethod
from collections.abc import Iterable

from cluster.api.body import Choices, GenerationBody
from cluster.api.errors import openai_error
from cluster.api.writer import Writer
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.tokenizer import ModelTokenizer
from cluster.validation import Checked, Json


class StreamOptions(Checked):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: Choices = 1
    stream_options: StreamOptions = StreamOptions()


class ChoicesWriter(Writer):
    names_events, ending = False, b"data: [DONE]\n\n"
    whole_object: str
    chunk_object: str

    def __init__(
        self, model: str, replies: list[ResponseBuilder], body: ChoicesBody, tokenizer: ModelTokenizer
    ) -> None:
        super().__init__(model, replies)
        self._include_usage, self._tokenizer = body.stream_options.include_usage, tokenizer

    @abstractmethod
    def _choice(self, index: int, delta: Delta) -> Json:
        """For a whole reply."""

    def whole(self) -> Json:
        choices = [self._choice(index, reply.whole) for index, reply in enumerate(self.replies)]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def closing(self) -> Iterable[Json]:
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}] * self._include_usage

    def failure(self, error: Exception) -> Iterable[Json]:
        return [openai_error(error)]

    def _chunk(
        self, index: int, logprobs: Json | None = None, finish: str | None = None, **content: object
    ) -> Json:
        return self._envelope(self.chunk_object, [choice(index, logprobs, finish, **content)])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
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


def choice(index: int, logprobs: Json | None, finish: str | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}


def token_text(raw: bytes) -> str:
    """Part of a character is written as escapes, so that different tokens stay different keys."""
    return raw.decode(errors="backslashreplace")
