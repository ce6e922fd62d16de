"""Builds one request's reply from the engine's updates. Streamed and whole replies both come from here."""

from dataclasses import dataclass

from cluster.text.codec import Codec
from cluster.text.detokenizer import Detokenizer
from cluster.text.stops import StopScanner
from engine.core.errors import GenerationError
from engine.core.events import FinishReason, Token, Update
from engine.core.request import Request


@dataclass(frozen=True, slots=True)
class Delta:
    text: str
    tokens: list[Token]
    finish: FinishReason | None


class Reply:
    def __init__(self, codec: Codec, request: Request, continues_prompt: bool) -> None:
        """A completion continues its prompt's text, where a chat's reply starts a new one."""
        self.request = request
        self.tokens: list[Token] = []
        self.cached_tokens = 0
        self.finish: FinishReason | None = None
        self._pieces: list[str] = []
        self._detokenizer = Detokenizer(codec.backend, request.prompt if continues_prompt else ())
        self._stops = StopScanner(request.sampling.stop_strings)

    @property
    def whole(self) -> Delta:
        return Delta("".join(self._pieces), self.tokens, self.finish)

    def advance(self, update: Update) -> Delta:
        """Once a delta has a finish reason, abort the request: a stop string may have ended it."""
        if update.error is not None:
            raise GenerationError(update.error)
        self.cached_tokens = update.cached_tokens
        text, first = "", len(self.tokens)
        for token in update.tokens:
            self.tokens.append(token)
            if token.id not in self.request.stop_ids:
                text += self._stops.push(self._detokenizer.push(token.id))
            if self._stops.stopped:
                break
        if update.finish is not None and not self._stops.stopped:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        self.finish = "stop" if self._stops.stopped else update.finish
        self._pieces.append(text)
        return Delta(text, self.tokens[first:], self.finish)
