"""A model's tokens as llguidance needs them."""

from collections.abc import Iterable

from llguidance import LLTokenizer, TokenizerWrapper

from cluster.text.tokenizer import ModelTokenizer

_NEVER_TEXT = b"\xff"


def build_grammar_tokenizer(
    tokenizer: ModelTokenizer, vocabulary: int, markers: Iterable[str]
) -> LLTokenizer:
    """Markers count as their text, so one grammar serves whether or not a model has tokens for them."""
    eos_ids = sorted(token for token in tokenizer.eos_ids if token < vocabulary) or [0]
    hidden = tokenizer.special.keys() - tokenizer.special_among(markers).keys() | set(eos_ids)
    return LLTokenizer(
        TokenizerWrapper(_Spelling(tokenizer, vocabulary, hidden, eos_ids[0])), eos_token=eos_ids
    )


class _Spelling:
    def __init__(self, tokenizer: ModelTokenizer, vocabulary: int, hidden: set[int], eos_id: int) -> None:
        pieces = (b"" if token in hidden else tokenizer.token_bytes(token) for token in range(vocabulary))
        self.tokens = [piece or _NEVER_TEXT + b"<[%d]>" % token for token, piece in enumerate(pieces)]
        self.eos_token_id, self.bos_token_id = eos_id, None
        self._tokenizer = tokenizer
        self._id_of_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """For text that a grammar forces: the model's own tokens, unless they would not spell it exactly."""
        ids = self._tokenizer.encode_continuation(text.decode())
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[each] for each in ids) == text:
            return ids
        return [self._id_of_byte[byte] for byte in text if byte in self._id_of_byte]
