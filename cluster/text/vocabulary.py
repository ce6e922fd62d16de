"""Maps token ids to bytes. A response's text, logprobs and grammar all use this map."""

import re

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

# Byte-level BPE stores each byte of a token as a printable character.
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# SentencePiece stores a lone byte as, for example, <0x0A>.
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"


class Vocabulary:
    """The vocabulary of a byte-level BPE or SentencePiece tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)

        self.special_tokens: dict[int, str] = {}
        """The name of each special token, by its id."""
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            if token.special:
                self.special_tokens[token_id] = token.content

        self.strips_first_space = _strips_first_space(tokenizer)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns one token's bytes, which need not be valid UTF-8.

        Ids that only pad the model's vocabulary have no bytes.
        """
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if self._is_byte_level:
            try:
                return bytes(map(_BYTE_OF_CHARACTER.__getitem__, token))
            except KeyError:
                # An added token may hold any character, and then decodes to itself.
                return token.encode()
        if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace(_SENTENCEPIECE_SPACE, " ").encode()


def _strips_first_space(tokenizer: Tokenizer) -> bool:
    """Returns whether decoding drops the space that encoding puts before a text."""
    if not tokenizer.decoder:
        return False
    decoded: str = tokenizer.decoder.decode([f"{_SENTENCEPIECE_SPACE}a"])
    return decoded == "a"
