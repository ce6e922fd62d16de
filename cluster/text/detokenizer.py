"""Token ids to text, a token at a time."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), shown: Mapping[int, str] = {}
    ) -> None:
        """`context` is the text that the output continues. SentencePiece drops a leading space without it.

        Special tokens have no text, except those that are `shown`.
        """
        self._shown = shown
        self._tokenizer = tokenizer
        self._held: list[int] = []
        tail = list(context[-_CONTEXT_TOKENS:])
        while tail and _REPLACEMENT in tokenizer.decode(tail):  # half a character would leak into the output
            del tail[0]
        self._stream = DecodeStream(ids=tail, skip_special_tokens=True)

    def push(self, token: int) -> str:
        """The text that this token completes. Part of a character is held back."""
        if token in self._shown:
            if self._held:
                self._stream = DecodeStream(skip_special_tokens=True)
            return self.flush() + self._shown[token]
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises the bare class
            # A stray byte makes byte-fallback decoders revise text that was already sent, so start afresh.
            self._stream = DecodeStream(ids=self._held, skip_special_tokens=True)
            return self.flush()
        if text is not None:
            self._held = []
        return text or ""

    def flush(self) -> str:
        """What is still held, with U+FFFD for an unfinished character."""
        held, self._held = self._held, []
        text: str = self._tokenizer.decode(held, skip_special_tokens=True)
        return text
