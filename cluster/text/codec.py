"""A model's tokenizer, chat template and end-of-sequence ids."""

import re
from inspect import signature
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from cluster.text.messages import Conversation
from engine.core.errors import InvalidRequest, ModelError
from engine.weights.files import fetch, read_json

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Codec:
    def __init__(self, model: str) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                str(Path(model).expanduser()), trust_remote_code=False
            )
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

    def render_chat(self, conversation: Conversation) -> str:
        """The prompt's text, in which the template has written any BOS itself."""
        variables = conversation.chat_template_kwargs
        if self._tokenizer.chat_template is None:
            raise InvalidRequest(
                "messages", "this model has no chat template; send it a plain prompt instead"
            )
        if reserved := sorted(variables.keys() & self._reserved_variables):
            raise InvalidRequest("chat_template_kwargs", f"{reserved[0]} is not a variable of the template")
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation.for_template(), add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # a template may raise anything
            raise InvalidRequest("messages", f"the model's chat template refused them: {error}") from error
        return text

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
