"""From a caller's prompt to a checked request for the engine, and the reply that will collect its text."""

import secrets
from dataclasses import dataclass
from uuid import uuid4

from cluster.text.codec import Codec
from cluster.text.messages import Conversation
from cluster.text.reply import Reply
from engine.core.request import Limits, Request, SamplingParams

_PIECE_CHARACTERS = 2**16


@dataclass(frozen=True, slots=True)
class Prompter:
    codec: Codec
    limits: Limits

    def complete(self, prompt: str | list[int], sampling: SamplingParams, salt: str | None = None) -> Reply:
        ids = self._encode(prompt, "prompt", special=True) if isinstance(prompt, str) else prompt
        return Reply(self.codec, self._request(ids, "prompt", sampling, salt), continues_prompt=True)

    def chat(self, conversation: Conversation, sampling: SamplingParams, salt: str | None = None) -> Reply:
        ids = self._encode(self.codec.render_chat(conversation), "messages", special=False)
        return Reply(self.codec, self._request(ids, "messages", sampling, salt), continues_prompt=False)

    def _encode(self, text: str, field: str, special: bool) -> list[int]:
        # Tokenizing takes some 300 bytes a token, so a long text is first counted in pieces. Each cut may
        # add a few tokens, which is why only a count far past the context refuses it.
        count = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            count += len(self.codec.encode(text[end - _PIECE_CHARACTERS : end], special=False))
            if count > 2 * self.limits.max_model_len:
                raise self.limits.overflow(field, f"about {count * len(text) // end}")
        return self.codec.encode(text, special)

    def _request(self, ids: list[int], field: str, sampling: SamplingParams, salt: str | None) -> Request:
        """Settles what the engine leaves to its caller: the seed, and the ids that end the reply."""
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        eos_ids = () if sampling.ignore_eos else self.codec.eos_ids
        request = Request(
            uuid4().hex, ids, sampling, seed, frozenset([*sampling.stop_token_ids, *eos_ids]), salt
        )
        self.limits.check(request, field)
        return request
