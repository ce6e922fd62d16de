"""Builds one request's reply from the engine's updates. Streamed and whole replies both come from here."""

from dataclasses import dataclass, replace

from cluster.chat.parser import Layout, Parser
from cluster.text.codec import Codec
from cluster.text.detokenizer import Detokenizer
from cluster.text.parts import Part, Parts, merged
from engine.core.events import FinishReason, Scores, Token, Update
from engine.core.request import Request


@dataclass(frozen=True, slots=True)
class Delta:
    parts: list[Part]
    tokens: list[Token]
    finish: FinishReason | None

    @property
    def text(self) -> str:
        return self.joined("text")

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


class Reply:
    def __init__(self, codec: Codec, request: Request, layout: Layout, continues_prompt: bool) -> None:
        """A completion continues its prompt's text, where a chat's reply starts a new one."""
        self.request = request
        self.leader: Reply | None = None
        """The first choice for the same prompt, if this is a later one."""
        self.tokens: list[Token] = []
        self.scores: Scores = {}
        self.cached_tokens = self.reasoning_tokens = 0
        self.finish: FinishReason | None = None
        self.parts = Parts(request.sampling.stop_strings)
        self._made_of = codec, layout, continues_prompt
        self._sent: list[Part] = []
        self._parser = Parser(layout, self.parts)
        context = request.prompt if continues_prompt else ()
        self._detokenizer = Detokenizer(codec.vocabulary, context, codec.special_among(layout.markers))

    @property
    def whole(self) -> Delta:
        return Delta(merged(self._sent), self.tokens, self.finish)

    def another(self, number: int) -> "Reply":
        """A later choice. It shares this one's scores, so it can take the prompt from the cache."""
        codec, layout, continues_prompt = self._made_of
        request, sampling = self.request, replace(self.request.sampling, prompt_logprobs=None)
        request = replace(request, id=f"{request.id}-{number}", sampling=sampling, seed=request.seed + number)
        reply = Reply(codec, request, layout, continues_prompt)
        reply.leader, reply.scores = self, self.scores
        return reply

    def advance(self, update: Update) -> Delta:
        """Once a delta has a finish reason, abort the request: a stop string may have ended it."""
        if update.error is not None:
            raise update.error
        self.cached_tokens = update.cached_tokens
        self.scores.update(update.scores or {})
        parts, parser, first = self.parts, self._parser, len(self.tokens)
        for token in update.tokens:
            self.tokens.append(token)
            if token.id not in self.request.stop_ids:
                parts.may_stop = len(self.tokens) > self.request.sampling.min_tokens
                was_thinking = parser.is_thinking
                parser.push(self._detokenizer.push(token.id))
                self.reasoning_tokens += was_thinking or parser.is_thinking
            if parts.stop is not None:
                break
        if update.finish is not None and parts.stop is None:
            parser.push(self._detokenizer.flush(), is_last=True)
            parts.flush()
        self.finish = update.finish if parts.stop is None else "stop"
        self._sent += (news := parts.take())
        return Delta(news, self.tokens[first:], self.finish)
