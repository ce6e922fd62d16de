"""A model's tokenizer and end-of-sequence ids."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from cluster.text.special_token_escaper import SpecialTokenEscaper
from cluster.text.tokenizer_files import load_hf_tokenizer, read_eos_ids
from cluster.text.vocabulary import Vocabulary
from engine.core.errors import ModelError

# SentencePiece puts a space before every text. To avoid that, this character is encoded
# in front of the text and its tokens are dropped. It never merges with what follows it.
_DUMMY_PREFIX = "\x02"
_ROUND_TRIP_TEXT = "The mill's wheel , at 12 o'clock.\n  It turns"


class ModelTokenizer:
    def __init__(self, model: str) -> None:
        """`model` is a folder or a name on the hub. Raises ModelError if it is unusable."""
        try:
            self.hf_tokenizer: Any = load_hf_tokenizer(model)
            self.backend: Tokenizer = self.hf_tokenizer.backend_tokenizer
        except Exception as error:
            # transformers raises many kinds of error for missing or malformed files.
            raise ModelError(f"Cannot load the tokenizer of {model}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()

        self.vocabulary = Vocabulary(self.backend)
        self.token_bytes = self.vocabulary.token_bytes
        self.special_tokens = self.vocabulary.special_tokens
        self._special_ids = {name: token_id for token_id, name in self.special_tokens.items()}
        self.escaper = SpecialTokenEscaper(self.special_tokens.values())

        letter_ids = self._encode_raw("a")
        if not letter_ids:
            # Given no files, transformers builds a tokenizer that has only special tokens.
            raise ModelError(f"{model} has no tokenizer files.")
        if not self._token_bytes_match_decoder():
            raise ModelError(f"The tokenizer of {model} decodes neither as byte-level BPE nor SentencePiece.")

        adds_leading_space = self.token_bytes(letter_ids[0]).startswith(b" ")
        self._dummy_prefix = _DUMMY_PREFIX if adds_leading_space else ""
        self._num_dummy_tokens = len(self._encode_raw(self._dummy_prefix))

        eos_ids = {*read_eos_ids(model), self.hf_tokenizer.eos_token_id}
        self.eos_ids = frozenset(eos_ids - {None})

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a prompt. Names that the escaper has split become ordinary text.

        `add_special_tokens` adds the tokens that surround a text, such as BOS.
        """
        first_piece, *later_pieces = text.split(self.escaper.separator)
        token_ids = self._encode_raw(first_piece, add_special_tokens)
        if later_pieces:
            token_ids += self.encode_continuation(*later_pieces)
        return token_ids

    def encode_continuation(self, *texts: str) -> list[int]:
        """Encodes each text by itself, without SentencePiece's leading space."""
        prefixed_texts = [self._dummy_prefix + text for text in texts]
        encodings = self.backend.encode_batch_fast(prefixed_texts, add_special_tokens=False)
        token_ids = []
        for encoding in encodings:
            token_ids += encoding.ids[self._num_dummy_tokens :]
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        texts: list[str] = self.backend.decode_batch([token_ids], skip_special_tokens=False)
        return texts[0]

    def find_special_ids(self, markers: Iterable[str]) -> set[int]:
        """Returns the ids of the special tokens that the markers hold."""
        names = self.escaper.find_names(" ".join(markers))
        return {self._special_ids[name] for name in names}

    def _token_bytes_match_decoder(self) -> bool:
        """Returns whether `token_bytes` gives the text that the tokenizer's decoder does."""
        token_ids = self._encode_raw(_ROUND_TRIP_TEXT)
        joined_bytes = b"".join(map(self.token_bytes, token_ids))
        return joined_bytes.lstrip() == self.decode(token_ids).encode().lstrip()

    def _encode_raw(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the tokenizer's batch methods release the GIL.
        encodings = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encodings[0].ids
        return token_ids
