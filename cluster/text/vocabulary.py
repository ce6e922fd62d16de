"""The bytes that each token decodes to. A response's text, its logprobs and its grammar all use these."""

import re

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"


class Vocabulary:
    """Of a byte-level or SentencePiece tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token: each.content for token, each in added.items() if each.special}
        self._tokenizer = tokenizer
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self.strips_first_space = bool(
            tokenizer.decoder and tokenizer.decoder.decode([f"{_SENTENCEPIECE_SPACE}a"]) == "a"
        )
        """Whether decoding drops the space that encoding put before a text."""

    def token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which need not be valid UTF-8. Ids that pad the vocabulary have none."""
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            try:
                return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
            except KeyError:  # An added token may hold any character, and then stands for itself.
                return piece.encode()
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace(_SENTENCEPIECE_SPACE, " ").encode()
