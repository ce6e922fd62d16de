"""Builds one request's reply from the engine's updates. Streamed and whole replies both come from here."""

from dataclasses import dataclass, field, replace

from cluster.chat.constraints import OutputConstraints
from cluster.chat.parser import Layout, Parser
from cluster.errors import SchemaViolation
from cluster.text.detokenizer import Detokenizer
from cluster.text.parts import Part, Parts, merged
from cluster.text.tokenizer import ModelTokenizer
from engine.core.errors import InvalidRequest
from engine.core.events import FinishReason, RequestOutput, Scores, Token
from engine.core.request import Request


@dataclass(frozen=True, slots=True)
class Delta:
    parts: list[Part]
    tokens: list[Token]
    finish: FinishReason | None
    redirects: bool = False
    """Its last tokens are not the engine's. Abort the request, and resume it from the reply's `output`."""

    @property
    def text(self) -> str:
        return self.joined("text")

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    max_tokens: int
    closing_ids: list[int]
    """What is written for the model once it has thought for that long."""


@dataclass(frozen=True, slots=True)
class ResponseSpec:
    layout: Layout = field(default_factory=Layout)
    contract: OutputConstraints = field(default_factory=OutputConstraints)
    continues_prompt: bool = False
    """A completion continues its prompt's text, where a chat's reply starts a new one."""
    thinking_budget: ThinkingBudget | None = None


class ResponseBuilder:
    def __init__(self, tokenizer: ModelTokenizer, request: Request, spec: ResponseSpec) -> None:
        self.request = request
        self.spec = spec
        self.leader: ResponseBuilder | None = None
        """The first choice for the same prompt, if this is a later one."""
        self.tokens: list[Token] = []
        self.scores: Scores = {}
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish: FinishReason | None = None
        self.parts = Parts(request.sampling.stop_strings, spec.layout.max_calls)
        self._tokenizer = tokenizer
        self._sent: list[Part] = []
        self._parser = Parser(spec.layout, self.parts)
        context = request.prompt if spec.continues_prompt else ()
        self._detokenizer = Detokenizer(
            tokenizer.vocabulary, context, tokenizer.special_among(spec.layout.markers)
        )
        self._was_redirected = False

    @property
    def whole(self) -> Delta:
        return Delta(merged(self._sent), self.tokens, self.finish)

    @property
    def output(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def needs_check(self) -> bool:
        return self.finish == "stop" and self.spec.contract.demands_anything

    def another(self, number: int) -> "ResponseBuilder":
        """A later choice. It shares this one's scores, so it can take the prompt from the cache."""
        request = replace(
            self.request,
            id=f"{self.request.id}-{number}",
            sampling=replace(self.request.sampling, prompt_logprobs=None),
            seed=self.request.seed + number,
        )
        reply = ResponseBuilder(self._tokenizer, request, self.spec)
        reply.leader = self
        reply.scores = self.scores
        return reply

    def advance(self, update: RequestOutput) -> Delta:
        """Once a delta has a finish reason, abort the request, since its text may have ended it.

        Then call `check` if the reply `needs_check`.
        """
        if update.error is not None:
            raise update.error
        if not self._was_redirected:  # Later, the reply's own tokens are among those cached.
            self.cached_tokens = update.cached_tokens
        self.scores.update(update.scores or {})
        first = len(self.tokens)
        for token in update.tokens:
            self._append(token)
            if self.parts.has_ended:
                break
            if self._close_long_thought(token):
                return self._delta(first, redirects=True)
        if update.finish is not None and not self.parts.has_ended:
            self._parser.push(self._detokenizer.flush())
            self._parser.end(is_cut=update.finish != "stop")
            self.parts.flush()
        self.finish = "stop" if self.parts.has_ended else update.finish
        return self._delta(first)

    def check(self) -> None:
        """Raises if the finished reply is not what its request demanded. This waits for another process."""
        breach = self.spec.contract.breach(self.whole.parts)
        if not breach:
            return
        if self.parts.stop is not None:
            raise InvalidRequest("stop", f"ended the response early, so {breach}")
        requested_stop_ids = set(self.request.sampling.stop_token_ids) - self._tokenizer.eos_ids
        if self.tokens and self.tokens[-1].id in requested_stop_ids:
            raise InvalidRequest("stop_token_ids", f"ended the response early, so {breach}")
        raise SchemaViolation(breach)

    def _append(self, token: Token) -> None:
        self.tokens.append(token)
        if token.id in self.request.stop_ids:
            return
        self.parts.may_stop = len(self.tokens) > self.request.sampling.min_tokens
        was_thinking = self._parser.is_thinking
        self._parser.push(self._detokenizer.push(token.id))
        if was_thinking or self._parser.is_thinking:
            self.reasoning_tokens += 1

    def _close_long_thought(self, last: Token) -> bool:
        budget = self.spec.thinking_budget
        if budget is None or self._was_redirected or self.reasoning_tokens < budget.max_tokens:
            return False
        if not self._parser.is_thinking or last.id in self.request.stop_ids:
            return False
        if self._detokenizer.is_mid_character and self.request.grammar:  # A grammar allows no broken one.
            return False
        max_tokens = self.request.sampling.max_tokens
        assert max_tokens is not None
        if len(self.tokens) + len(budget.closing_ids) >= max_tokens:
            return False
        for token in budget.closing_ids:
            self._append(Token(token))
        self._was_redirected = True
        return True

    def _delta(self, first_token: int, redirects: bool = False) -> Delta:
        news = self.parts.take()
        self._sent += news
        return Delta(news, self.tokens[first_token:], self.finish, redirects)
