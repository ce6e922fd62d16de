"""From a caller's prompt to a checked request for the engine, and the reply that will collect its text."""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from uuid import uuid4

from cluster import limits as request_limits
from cluster.chat.constraints import OutputConstraints
from cluster.chat.conversation import Conversation, JsonSchema
from cluster.chat.grammar import chat_grammar, json_grammar
from cluster.chat.parser import Layout
from cluster.chat.template import Thinking
from cluster.generation.response import ResponseBuilder, ResponseSpec, ThinkingBudget
from cluster.generation.text_processor import TextProcessor
from engine.core.errors import InvalidRequest
from engine.core.request import Limits, Request, SamplingParams

_PIECE_CHARACTERS = 2**16


class Prompter:
    def __init__(self, text_processor: TextProcessor, limits: Limits) -> None:
        self.tokenizer, self.limits = text_processor.tokenizer, limits
        self._template, self._defaults = text_processor.template, text_processor.defaults

    def complete(
        self,
        prompts: Iterable[str | list[int]],
        sampling: SamplingParams,
        salt: str | None = None,
        wanted: JsonSchema | None = None,
    ) -> list[ResponseBuilder]:
        grammar = json_grammar(wanted) if wanted else None
        spec = ResponseSpec(
            contract=OutputConstraints(schema=wanted.definition if wanted else None), continues_prompt=True
        )
        replies = []
        for prompt in prompts:
            ids = self._encode(prompt, "prompt", special=True) if isinstance(prompt, str) else prompt
            request = _held(self._request(ids, "prompt", sampling, salt), grammar)
            replies.append(ResponseBuilder(self.tokenizer, request, spec))
        return replies

    def chat(
        self,
        conversation: Conversation,
        sampling: SamplingParams,
        salt: str | None = None,
        field: str = "messages",
    ) -> ResponseBuilder:
        ids, thinking = self._encode_chat(conversation, field)
        request = self._request(ids, field, sampling, salt)
        syntax = self._template.syntax
        continues = conversation.continue_final_message
        grammar = chat_grammar(conversation, syntax, thinking)
        if grammar and continues:
            raise InvalidRequest(field, "the assistant's last message cannot be continued under a grammar")
        functions = conversation.callable
        custom = conversation.forced_custom_tool
        layout = Layout(
            thinking=thinking,
            syntax=syntax if functions else None,
            functions=functions,
            is_json=conversation.response_format.wanted is not None,
            max_calls=conversation.max_calls,
            prefill=conversation.messages[-1].content if continues else "",
            input_of=custom.name if custom else None,
        )
        budget = None
        if thinking and conversation.thinking_token_budget:
            closing_ids = self.tokenizer.encode_continuation(f"\n{thinking.closer}")
            budget = ThinkingBudget(conversation.thinking_token_budget, closing_ids)
            request = self._within_context(request)
        spec = ResponseSpec(layout, OutputConstraints.of(conversation), continues, budget)
        return ResponseBuilder(self.tokenizer, _held(request, grammar), spec)

    def tokenize(self, prompt: str | Conversation, special: bool = True) -> list[int]:
        """The ids that a request would have, even if they overflow the context."""
        most = request_limits.COUNTED_TOKENS
        if isinstance(prompt, str):
            return self._encode(prompt, "prompt", special, most)
        return self._encode_chat(prompt, "messages", most)[0]

    def _encode_chat(
        self, conversation: Conversation, field: str, max_tokens: int = 0
    ) -> tuple[list[int], Thinking | None]:
        # Rendering may make a hundred times more of them, as by indenting.
        self._refuse_huge(conversation.essential_text(), field, max_tokens)
        text, thinking = self._template.render(conversation)
        return self._encode(text, field, False, max_tokens), thinking

    def _encode(self, text: str, field: str, special: bool, max_tokens: int = 0) -> list[int]:
        self._refuse_huge(text, field, max_tokens)
        return self.tokenizer.encode(text, special)

    def _refuse_huge(self, text: str, field: str, max_tokens: int) -> None:
        """Tokenizing takes some 300 bytes a token, so a long text is first counted in pieces.

        Each cut may add a few tokens, which is why only a count far past the context refuses it.
        """
        count, max_tokens = 0, max(2 * self.limits.max_model_len, max_tokens)
        if len(text) <= max_tokens:
            return
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            count += len(self.tokenizer.encode(text[end - _PIECE_CHARACTERS : end], special=False))
            if count > max_tokens:
                raise self.limits.overflow(field, f"about {count * len(text) // end}")

    def _within_context(self, request: Request) -> Request:
        """With a `max_tokens` that the context has room for."""
        sampling = request.sampling
        room = self.limits.max_model_len - len(request.prompt)
        if sampling.max_tokens is not None and sampling.max_tokens <= room:
            return request
        sampling = replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))
        return replace(request, sampling=sampling)

    def _request(self, ids: list[int], field: str, sampling: SamplingParams, salt: str | None) -> Request:
        """Settles what the engine leaves to its caller: defaults, the seed, and the ids that end a reply."""
        defaults = {name: value for name, value in self._defaults.items() if getattr(sampling, name) is None}
        if "max_tokens" in defaults:
            defaults["max_tokens"] = max(defaults["max_tokens"], sampling.min_tokens)
        sampling = replace(sampling, **defaults)
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        eos_ids = () if sampling.ignore_eos else self.tokenizer.eos_ids
        request = Request(
            uuid4().hex, ids, sampling, seed, frozenset([*sampling.stop_token_ids, *eos_ids]), salt
        )
        self.limits.check(request, field)
        return request


def _held(request: Request, grammar: str | None) -> Request:
    if grammar is None:
        return request
    for name in ("ignore_eos", "min_tokens"):
        if getattr(request.sampling, name):
            raise InvalidRequest(name, "cannot hold, since a response format or enforced tools end the reply")
    if not request.stop_ids:
        raise InvalidRequest("model", "has no EOS token, so it cannot end a reply under a grammar")
    return replace(request, grammar=grammar)
