"""Generation inside the caller's own process, with no Ray and no server."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self, cast

from cluster.chat.conversation import Conversation, ResponseFormat
from cluster.generation.prompts import Prompter
from cluster.generation.response import ResponseBuilder
from deployments.text_processor import text_processor_for
from engine.core.errors import HeadraceError, InvalidRequest
from engine.core.events import FinishReason, Token
from engine.core.request import SamplingParams
from engine.core.settings import EngineSettings
from engine.core.spelling import not_a_setting
from engine.engine import Engine
from engine.startup import load_engine, plan_here

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    tokens: list[Token]
    """Each has an `id` and, if asked for, a `logprob` and the `top` alternatives."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    cached_tokens: int
    reasoning: str
    tool_calls: list[dict[str, Any]]
    """As in Chat Completions."""
    prompt_logprobs: list[Token]
    """If asked for: the prompt's tokens from its second on."""

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class BatchError(HeadraceError):
    """Some responses break their schemas. The error holds the whole batch, so that the rest is not lost."""

    def __init__(self, problems: dict[int, str], completions: list[Completion]) -> None:
        super().__init__(problems, completions)
        self.problems = problems
        """By the index of the prompt."""
        self.completions = completions

    def __str__(self) -> str:
        index, problem = min(self.problems.items())
        share = f"{len(self.problems)} of {len(self.completions)}"
        return f"{share} responses failed. For prompt {index}, {problem}."


class LLM:
    """A loaded model, for use from one thread. Settings are the flags of `headrace serve`."""

    def __init__(self, model: str, *, tokenizer: str | None = None, **settings: Any) -> None:
        checked = EngineSettings(model=str(model), **settings)
        plan = plan_here(checked)
        text_processor = text_processor_for(checked.model, str(tokenizer) if tokenizer else None)
        self._engine: Engine | None = load_engine(
            checked, plan, grammar_tokenizer=text_processor.grammar_tokenizer(plan.spec.vocabulary)
        )
        self.plan = self._engine.plan
        self._prompter = Prompter(text_processor, self._engine.limits)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling = None,
        *,
        response_format: dict[str, Any] | None = None,
    ) -> list[Completion]:
        """Continue one prompt or a batch. `sampling` is for all, or a list with one for each."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch = [_plain(each) for each in ([prompts] if single else prompts)]
        wanted = ResponseFormat.check(response_format or {}).wanted
        pairs = zip(batch, _one_each(sampling, len(batch)), strict=True)
        return self._run(self._prompter.complete([prompt], own, wanted=wanted)[0] for prompt, own in pairs)

    def chat(
        self, conversations: Messages | Sequence[Messages], sampling: Sampling = None, **fields: Any
    ) -> list[Completion]:
        """Answer one list of messages or a batch of them. `fields` are a chat's, such as `tools`."""
        for name in fields.keys() - (known := Conversation.model_fields.keys() - {"messages"}):
            raise TypeError(not_a_setting(name, list(known)))
        single = len(conversations) > 0 and isinstance(conversations[0], Mapping)
        batch = [
            Conversation.check({"messages": each, **fields})
            for each in ([conversations] if single else conversations)
        ]
        return self._run(map(self._prompter.chat, batch, _one_each(sampling, len(batch))))

    def close(self) -> None:
        """Free the model's memory."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self, batch: Iterable[ResponseBuilder]) -> list[Completion]:
        engine = self._engine
        if engine is None:
            raise HeadraceError("This LLM is closed.")
        replies = {reply.request.id: reply for reply in batch}
        try:
            for reply in replies.values():
                engine.add(reply.request)
            while engine.has_work:
                for update in engine.step().updates:
                    reply = replies[update.request_id]
                    delta = reply.advance(update)
                    if delta.finish or delta.redirects:
                        engine.abort(update.request_id)
                    if delta.redirects:
                        engine.add(replace(reply.request, output=reply.output))
        finally:
            for request_id in replies:
                engine.abort(request_id)
        return _checked_completions(list(replies.values()))


def _checked_completions(replies: list[ResponseBuilder]) -> list[Completion]:
    completions = list(map(_completion, replies))
    problems = {}
    for index, reply in enumerate(replies):
        try:
            if reply.needs_check:
                reply.check()
        except HeadraceError as error:
            problems[index] = str(error)
    if problems:
        raise BatchError(problems, completions)
    return completions


def _completion(reply: ResponseBuilder) -> Completion:
    whole = reply.whole
    return Completion(
        text=whole.text,
        tokens=reply.tokens,
        finish_reason=cast(FinishReason, reply.finish),
        prompt_token_ids=reply.request.prompt,
        cached_tokens=reply.cached_tokens,
        reasoning=whole.joined("reasoning"),
        tool_calls=[part.as_tool_call() for part in whole.parts if part.call],
        prompt_logprobs=[reply.scores[at] for at in sorted(reply.scores)],
    )


def _plain(prompt: Any) -> str | list[int]:
    """Ids may also come as a NumPy array."""
    try:
        return prompt if isinstance(prompt, str) else list(map(operator.index, prompt))
    except TypeError:
        raise InvalidRequest("prompt", f"must be text or token ids, not {prompt!r:.40}") from None


def _one_each(sampling: Sampling, count: int) -> Sequence[SamplingParams]:
    each = sampling if isinstance(sampling, Sequence) else [sampling or SamplingParams()] * count
    if len(each) != count or not all(isinstance(params, SamplingParams) for params in each):
        raise InvalidRequest(
            "sampling", f"must be one SamplingParams, or one for each of the {count} prompts"
        )
    return each
