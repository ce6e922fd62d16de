"""Generation inside the caller's own process, with no Ray and no server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from cluster.text.codec import Codec
from cluster.text.reply import Reply
from engine.core.errors import HeadraceError, InvalidRequest
from engine.core.events import FinishReason, Token
from engine.core.request import SamplingParams
from engine.core.settings import EngineSettings
from engine.engine import Engine
from engine.startup import load_engine, plan_here

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    tokens: list[Token]
    """Each has an `id` and, if asked for, a `logprob` and the `top` alternatives."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    cached_tokens: int

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class LLM:
    """A loaded model, for use from one thread. Settings are the flags of `headrace serve`."""

    def __init__(self, model: str, *, tokenizer: str | None = None, **settings: Any) -> None:
        checked = EngineSettings(model=str(model), **settings)
        self.plan = plan_here(checked)
        self._codec = Codec(tokenizer or checked.model)
        self._engine: Engine | None = load_engine(checked, self.plan)

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling: Sampling = None) -> list[Completion]:
        """Continue one prompt or a batch. `sampling` is for all, or a list with one for each."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
        batch = cast(Sequence[Prompt], [prompts] if single else prompts)
        ids = [self._codec.encode(each) if isinstance(each, str) else list(each) for each in batch]
        return self._run(ids, sampling, continues_prompt=True)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling: Sampling = None,
        **variables: Any,
    ) -> list[Completion]:
        """Answer one list of messages or several. Other keywords go to the chat template."""
        single = len(conversations) > 0 and isinstance(conversations[0], Mapping)
        batch = cast(Sequence[Conversation], [conversations] if single else conversations)
        ids = [self._codec.encode_chat(each, variables) for each in batch]
        return self._run(ids, sampling, continues_prompt=False)

    def close(self) -> None:
        """Free the model's memory."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self, prompts: list[list[int]], sampling: Sampling, continues_prompt: bool) -> list[Completion]:
        engine = self._engine
        if engine is None:
            raise HeadraceError("This LLM is closed.")
        if not isinstance(sampling, Sequence):
            sampling = [sampling or SamplingParams()] * len(prompts)
        if len(sampling) != len(prompts):
            raise InvalidRequest("sampling", f"has {len(sampling)} entries for {len(prompts)} prompts")

        replies: dict[str, Reply] = {}
        try:
            for request in map(self._codec.request, prompts, sampling):
                engine.limits.check(request)
                replies[request.id] = Reply(self._codec, request, continues_prompt)
                engine.add(request)
            while engine.has_work:
                for update in engine.step().updates:
                    if replies[update.request_id].advance(update).finish:
                        engine.abort(update.request_id)
        finally:
            for request_id in replies:
                engine.abort(request_id)
        return [
            Completion(
                r.whole.text, r.tokens, cast(FinishReason, r.finish), r.request.prompt, r.cached_tokens
            )
            for r in replies.values()
        ]
