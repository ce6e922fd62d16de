"""Token ids to text, a token at a time, at a constant cost for each."""

from codecs import getincrementaldecoder
from collections.abc import Container, Sequence

from cluster.text.vocabulary import Vocabulary


class Detokenizer:
    def __init__(
        self, vocabulary: Vocabulary, context: Sequence[int] = (), shown: Container[int] = ()
    ) -> None:
        """`context` is the text that the output continues. SentencePiece drops a leading space without it.

        Special tokens have no text, except those that are `shown`.
        """
        self._vocabulary = vocabulary
        self._shown = shown
        self._decoder = getincrementaldecoder("utf-8")(errors="replace")
        begins_text = all(token in vocabulary.special for token in context)
        self._strips_space = begins_text and vocabulary.strips_first_space

    @property
    def is_mid_character(self) -> bool:
        held, _ = self._decoder.getstate()
        return bool(held)

    def push(self, token: int) -> str:
        """The text that this token completes. Part of a character is held back."""
        if token in self._vocabulary.special:
            if token not in self._shown:
                return ""
            return self.flush() + self._vocabulary.special[token]
        piece = self._vocabulary.token_bytes(token)
        if piece and self._strips_space:
            piece = piece.removeprefix(b" ")
            self._strips_space = False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """U+FFFD if a character is unfinished."""
        return self._decoder.decode(b"", final=True)
