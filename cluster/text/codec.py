"""A model's tokenizer, chat template and end-of-sequence ids."""

import re
import secrets
from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any
from uuid import uuid4

from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engine.core.errors import InvalidRequest, ModelError
from engine.core.request import Request, SamplingParams
from engine.weights.files import anchored, fetch, read_json

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Codec:
    def __init__(self, model: str) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(anchored(model), trust_remote_code=False)
            self.backend: Tokenizer = self._tokenizer.backend_tokenizer
        except Exception as error:  # transformers raises many kinds for missing or unfit files
            raise ModelError(f"Cannot load the tokenizer of {model}: {error}") from error
        # With no files to read, transformers returns a tokenizer that knows only its special tokens.
        if not self.encode("a", special=False):
            raise ModelError(f"{model} has no tokenizer files.")
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)
        # transformers would take these as its own arguments, one of which replaces the template.
        self._reserved_variables = {
            "self",
            "messages",
            *signature(self._tokenizer.apply_chat_template).parameters,
        }
        self.eos_ids = frozenset({*_configured_eos_ids(model), self._tokenizer.eos_token_id} - {None})

    def encode(self, text: str, special: bool = True) -> list[int]:
        """`special` adds what the tokenizer puts around a text, such as BOS."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        if self._tokenizer.chat_template is None:
            raise InvalidRequest(
                "messages", "this model has no chat template; send it a plain prompt instead"
            )
        if reserved := sorted(variables.keys() & self._reserved_variables):
            raise InvalidRequest("chat_template_kwargs", f"{reserved[0]} is not a variable of the template")
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # a template may raise anything
            raise InvalidRequest("messages", f"the model's chat template refused them: {error}") from error
        return self.encode(text, special=False)  # the template writes its own BOS

    def request(self, prompt: list[int], sampling: SamplingParams, cache_salt: str | None = None) -> Request:
        """Settle what the engine leaves to its caller: the seed, and the ids that end the reply."""
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        stop_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else self.eos_ids)
        return Request(uuid4().hex, prompt, sampling, seed, stop_ids, cache_salt)

    def token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which need not be valid UTF-8. Ids that pad the vocabulary have none."""
        piece: str = self.backend.id_to_token(token) or ""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()


def _configured_eos_ids(model: str) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        path = fetch(model, name)
        ids = read_json(path).get("eos_token_id") if path else None
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return []
