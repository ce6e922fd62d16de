"""Decodes token ids to text incrementally, at a constant cost for each token."""

from codecs import getincrementaldecoder
from collections.abc import Container, Sequence

from cluster.text.vocabulary import Vocabulary


class Detokenizer:
    """Decodes the output of one request."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        preceding_ids: Sequence[int] = (),
        visible_special_ids: Container[int] = (),
    ) -> None:
        """`preceding_ids` is the text that the output continues, if any.

        SentencePiece drops the leading space of an output that continues no text.
        Special tokens decode to nothing unless they are in `visible_special_ids`.
        """
        self._vocabulary = vocabulary
        self._visible_special_ids = visible_special_ids
        self._decoder = getincrementaldecoder("utf-8")(errors="replace")

        special_tokens = vocabulary.special_tokens
        starts_new_text = all(token_id in special_tokens for token_id in preceding_ids)
        self._should_strip_space = starts_new_text and vocabulary.strips_first_space

    @property
    def is_mid_character(self) -> bool:
        """Whether the last token ended inside a multi-byte character."""
        buffered_bytes, _ = self._decoder.getstate()
        return bool(buffered_bytes)

    def push(self, token_id: int) -> str:
        """Returns the text that this token completes. A partial character is buffered."""
        special_tokens = self._vocabulary.special_tokens
        if token_id in special_tokens:
            if token_id not in self._visible_special_ids:
                return ""
            return self.flush() + special_tokens[token_id]

        token_bytes = self._vocabulary.token_bytes(token_id)
        if token_bytes and self._should_strip_space:
            token_bytes = token_bytes.removeprefix(b" ")
            self._should_strip_space = False
        return self._decoder.decode(token_bytes)

    def flush(self) -> str:
        """Returns U+FFFD if a partial character is buffered, or else an empty string."""
        return self._decoder.decode(b"", final=True)
