"""Builds one request's response from the engine's output, streamed or whole.

Each token goes through the detokenizer, then the parser for reasoning and tool calls,
and then the collector that applies stop strings.
"""

from dataclasses import dataclass, field, replace

from cluster.chat.constraints import OutputConstraints
from cluster.chat.parser import ParserConfig, ResponseParser
from cluster.errors import SchemaViolation
from cluster.text.detokenizer import Detokenizer
from cluster.text.parts import Part, PartCollector, PartKind, merged
from cluster.text.tokenizer import ModelTokenizer
from engine.core.errors import InvalidRequest
from engine.core.events import FinishReason, PromptLogprobs, RequestOutput, Token
from engine.core.request import Request


@dataclass(frozen=True, slots=True)
class Delta:
    """What one output of the engine added to a response."""

    parts: list[Part]
    tokens: list[Token]
    finish: FinishReason | None
    needs_resubmit: bool = False
    """True if the last tokens were inserted to end the reasoning, and not sampled.

    The caller must then abort the request and resubmit it with the response's `output`.
    """

    @property
    def text(self) -> str:
        return self.joined("text")

    def joined(self, kind: PartKind) -> str:
        """Returns the text of all parts of one kind."""
        return "".join(part.text for part in self.parts if part.kind == kind)


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    max_tokens: int
    closings: list[list[int]]
    """The tokens that are inserted to end the reasoning once it has `max_tokens`.

    Each list but the first is for reasoning that the model has started again.
    """


@dataclass(frozen=True, slots=True)
class ResponseSpec:
    """Says how to decode, parse and validate a response."""

    parser_config: ParserConfig = field(default_factory=ParserConfig)
    constraints: OutputConstraints = field(default_factory=OutputConstraints)
    continues_prompt: bool = False
    """True if the output continues the prompt's text, and False for a new chat message."""
    thinking_budget: ThinkingBudget | None = None


class ResponseBuilder:
    """Holds one engine request and everything that has been generated for it."""

    def __init__(self, tokenizer: ModelTokenizer, request: Request, spec: ResponseSpec) -> None:
        self.request = request
        self.spec = spec
        self.leader: ResponseBuilder | None = None
        """When `n` is above 1, each later choice points here to the prompt's first choice."""

        self.tokens: list[Token] = []
        self.prompt_logprobs: PromptLogprobs = {}
        """The logprobs of the prompt's tokens, by position."""
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish: FinishReason | None = None

        self.parts = PartCollector(request.sampling.stop_strings, spec.parser_config.max_calls)
        self._parser = ResponseParser(spec.parser_config, self.parts)
        self._tokenizer = tokenizer
        self._marker_ids = tokenizer.find_special_ids(spec.parser_config.markers)
        self._detokenizer = Detokenizer(
            tokenizer.vocabulary,
            preceding_ids=request.prompt if spec.continues_prompt else (),
            visible_special_ids=self._marker_ids,
        )
        self._emitted_parts: list[Part] = []
        self._num_forced_closings = 0

    @property
    def whole(self) -> Delta:
        """The response so far, as a single delta."""
        return Delta(parts=merged(self._emitted_parts), tokens=self.tokens, finish=self.finish)

    @property
    def output(self) -> list[int]:
        """The ids of the tokens so far."""
        return [token.id for token in self.tokens]

    @property
    def needs_check(self) -> bool:
        """Whether the response is complete and has constraints for `check` to validate."""
        return self.finish == "stop" and not self.spec.constraints.is_empty

    def another(self, choice_index: int) -> "ResponseBuilder":
        """Returns the builder of a further choice for the same prompt.

        It shares this choice's prompt logprobs, because a request that computes its own
        cannot use the prefix cache.
        """
        request = replace(
            self.request,
            id=f"{self.request.id}-{choice_index}",
            sampling=replace(self.request.sampling, prompt_logprobs=None),
            seed=self.request.seed + choice_index,
        )
        choice = ResponseBuilder(self._tokenizer, request, self.spec)
        choice.leader = self
        choice.prompt_logprobs = self.prompt_logprobs
        return choice

    def advance(self, output: RequestOutput) -> Delta:
        """Adds one output of the engine, and returns what is new.

        Once a delta has a finish reason, the caller must abort the request, because the
        engine does not know about stop strings. It must then call `check` if `needs_check`.
        """
        if output.error is not None:
            raise output.error
        if not self._num_forced_closings:
            # A resubmitted request reports no cached tokens, so the earlier count is kept.
            self.cached_tokens = output.cached_tokens
        if output.prompt_logprobs:
            self.prompt_logprobs.update(output.prompt_logprobs)

        num_old_tokens = len(self.tokens)
        for token in output.tokens:
            self._append(token)
            if self.parts.has_ended:
                break
            budget = self.spec.thinking_budget
            if budget is not None and self._should_force_reasoning_end(budget):
                self._force_reasoning_end(budget)
                return self._take_delta(num_old_tokens, needs_resubmit=True)

        if output.finish_reason is not None and not self.parts.has_ended:
            self._parser.push(self._detokenizer.flush())
            self._parser.finish(is_truncated=output.finish_reason != "stop")
            self.parts.flush()
        self.finish = "stop" if self.parts.has_ended else output.finish_reason
        return self._take_delta(num_old_tokens)

    def check(self) -> None:
        """Raises if the finished response violates its schema or its `tool_choice`.

        This blocks while a checker process validates the response.
        """
        violation = self.spec.constraints.find_violation(self.whole.parts)
        if not violation:
            return

        # The client is at fault if one of its own stop conditions cut the response short.
        problem = f"ended the response early, so {violation}"
        if self.parts.stop is not None:
            raise InvalidRequest("stop", problem)
        client_stop_ids = set(self.request.sampling.stop_token_ids) - self._tokenizer.eos_ids
        if self.tokens and self.tokens[-1].id in client_stop_ids:
            raise InvalidRequest("stop_token_ids", problem)
        raise SchemaViolation(violation)

    def _append(self, token: Token) -> None:
        self.tokens.append(token)
        if token.id in self.request.stop_ids:
            return
        self.parts.checks_stop_strings = len(self.tokens) > self.request.sampling.min_tokens

        was_reasoning = self._parser.is_reasoning
        self._parser.push(self._detokenizer.push(token.id), token.id in self._marker_ids)
        if was_reasoning or self._parser.is_reasoning:
            self.reasoning_tokens += 1

    def _should_force_reasoning_end(self, budget: ThinkingBudget) -> bool:
        if self._num_forced_closings == len(budget.closings) or self.reasoning_tokens < budget.max_tokens:
            return False
        if not self._parser.is_reasoning or self.tokens[-1].id in self.request.stop_ids:
            return False
        if self.request.grammar and self._detokenizer.is_mid_character:
            # The grammar would reject the broken character, so wait for the rest of it.
            return False
        max_tokens = self.request.sampling.max_tokens
        assert max_tokens is not None
        return len(self.tokens) + len(budget.closings[self._num_forced_closings]) < max_tokens

    def _force_reasoning_end(self, budget: ThinkingBudget) -> None:
        for token_id in budget.closings[self._num_forced_closings]:
            self._append(Token(token_id))
        self._num_forced_closings += 1

    def _take_delta(self, num_old_tokens: int, needs_resubmit: bool = False) -> Delta:
        new_parts = self.parts.take_new_parts()
        self._emitted_parts += new_parts
        return Delta(
            parts=new_parts,
            tokens=self.tokens[num_old_tokens:],
            finish=self.finish,
            needs_resubmit=needs_resubmit,
        )
