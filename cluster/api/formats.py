"""How each route writes a reply. A whole reply is written as one large delta."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from cluster.text.codec import Codec
from cluster.text.reply import Delta, Reply
from engine.core.events import Token

Json = dict[str, Any]


class Format(Protocol):
    operation: str
    """As OpenTelemetry names it."""
    id_prefix: str
    whole_object: str
    chunk_object: str

    def opening(self) -> list[Json]:
        """Choices to stream before any token."""

    def whole(self, index: int, delta: Delta) -> Json: ...

    def chunks(self, index: int, delta: Delta) -> list[Json]: ...


class ChatFormat:
    operation = "chat"
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def opening(self) -> list[Json]:
        return [_choice(0, None, None, delta={"role": "assistant", "content": ""})]

    def whole(self, index: int, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text}
        return _choice(index, self._logprobs(delta.tokens), delta.finish, message=message)

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        logprobs = self._logprobs(delta.tokens)
        content = (
            [_choice(index, logprobs, None, delta={"content": delta.text})] if delta.text or logprobs else []
        )
        return content + ([_choice(index, None, delta.finish, delta={})] if delta.finish else [])

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*each) for each in token.top]}
            for token in tokens
            if token.logprob is not None
        ]
        return {"content": content} if content else None

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._codec.token_bytes(token)
        return {"token": _token_text(raw), "logprob": logprob, "bytes": list(raw)}


class CompletionFormat:
    operation = "text_completion"
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._offsets: Counter[int] = Counter()

    def opening(self) -> list[Json]:
        return []

    def whole(self, index: int, delta: Delta) -> Json:
        return _choice(index, self._logprobs(index, delta.tokens), delta.finish, text=delta.text)

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        choice = self.whole(index, delta)
        return [choice] if delta.text or delta.finish or choice["logprobs"] else []

    def _logprobs(self, index: int, tokens: list[Token]) -> Json | None:
        if not tokens or tokens[0].logprob is None:
            return None
        pieces = [self._codec.token_bytes(token.id) for token in tokens]
        offsets = []
        for piece in pieces:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in piece)  # characters begun
        return {
            "tokens": [_token_text(piece) for piece in pieces],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {_token_text(self._codec.token_bytes(each)): logprob for each, logprob in token.top}
                for token in tokens
            ],
            "text_offset": offsets,
        }


def usage(replies: Sequence[Reply]) -> Json:
    prompt_tokens = sum(len(reply.request.prompt) for reply in replies)
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in replies)},
    }


def _choice(index: int, logprobs: Json | None, finish: str | None, **content: Any) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}


def _token_text(raw: bytes) -> str:
    """Part of a character is written as escapes, so that different tokens stay different keys."""
    return raw.decode(errors="backslashreplace")
