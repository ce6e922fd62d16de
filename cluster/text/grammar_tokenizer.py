"""Presents a model's tokenizer to llguidance, which computes the grammar masks."""

from collections.abc import Iterable

from llguidance import LLTokenizer, TokenizerWrapper

from cluster.text.tokenizer import ModelTokenizer

# llguidance treats a token that starts with this byte as special, so no text matches it.
_SPECIAL_TOKEN_PREFIX = b"\xff"


def build_grammar_tokenizer(
    tokenizer: ModelTokenizer, vocab_size: int, markers: Iterable[str]
) -> LLTokenizer:
    """Returns the llguidance tokenizer for logits of `vocab_size` ids.

    `markers` are strings such as "<tool_call>". A special token for one of them counts
    as ordinary text, so the same grammar works whether or not a model has such a token.
    """
    eos_ids = sorted(token_id for token_id in tokenizer.eos_ids if token_id < vocab_size)
    if not eos_ids:
        # llguidance needs one. Such a model's requests are refused if they have a grammar.
        eos_ids = [0]

    marker_ids = tokenizer.find_special_ids(markers)
    non_text_ids = (tokenizer.special_tokens.keys() - marker_ids) | set(eos_ids)
    adapter = _TokenizerAdapter(
        tokenizer,
        vocab_size=vocab_size,
        non_text_ids=non_text_ids,
        eos_id=eos_ids[0],
    )
    return LLTokenizer(TokenizerWrapper(adapter), eos_token=eos_ids)


class _TokenizerAdapter:
    """Has the attributes and the call that llguidance's `TokenizerWrapper` reads."""

    def __init__(
        self, tokenizer: ModelTokenizer, vocab_size: int, non_text_ids: set[int], eos_id: int
    ) -> None:
        self.eos_token_id = eos_id
        self.bos_token_id = None
        self.tokens: list[bytes] = []
        self._tokenizer = tokenizer
        self._id_of_byte: dict[int, int] = {}

        for token_id in range(vocab_size):
            token_bytes = tokenizer.token_bytes(token_id)
            if token_id in non_text_ids or not token_bytes:
                token_bytes = _SPECIAL_TOKEN_PREFIX + b"<[%d]>" % token_id
            elif len(token_bytes) == 1:
                self._id_of_byte[token_bytes[0]] = token_id
            self.tokens.append(token_bytes)

    def __call__(self, text: bytes) -> list[int]:
        """Encodes text that a grammar forces.

        Falls back to one token for each byte if the model's usual tokens for the text
        do not decode to exactly that text.
        """
        token_ids = self._tokenizer.encode_continuation(text.decode())
        if max(token_ids, default=0) < len(self.tokens):
            decoded = b"".join(self.tokens[token_id] for token_id in token_ids)
            if decoded == text:
                return token_ids
        return [self._id_of_byte[byte] for byte in text if byte in self._id_of_byte]
