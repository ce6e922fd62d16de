"""A model's tokenizer and end-of-sequence ids."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from cluster.text.escapes import Escaper
from cluster.text.vocabulary import Vocabulary
from engine.core.errors import ModelError
from engine.weights.files import fetch, read_json

# A checkpoint's code never runs. Mistral's own tokenizer, if installed, would come without a template.
_OPTIONS = {"trust_remote_code": False, "mistral_format": False}
_TEXT_FILES = (".json", ".jinja", ".txt")
# What transformers may read beside tokenizer_config.json.
_TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# No token joins it to what follows.
_ANCHOR = "\x02"
_TRIAL_TEXT = "The mill's wheel , at 12 o'clock.\n  It turns"


class ModelTokenizer:
    def __init__(self, model: str) -> None:
        try:
            self.hf_tokenizer: Any = _load_tokenizer(model)
            self.backend: Tokenizer = self.hf_tokenizer.backend_tokenizer
        except Exception as error:  # transformers raises many kinds for missing or unfit files
            raise ModelError(f"Cannot load the tokenizer of {model}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocabulary = Vocabulary(self.backend)
        self.token_bytes = self.vocabulary.token_bytes
        self.special = self.vocabulary.special
        self._special_ids = {name: token for token, name in self.special.items()}
        self.escaper = Escaper(self.special.values())
        # With no files to read, transformers returns a tokenizer that knows only its special tokens.
        if not (ids := self._ids("a")):
            raise ModelError(f"{model} has no tokenizer files.")
        if not self._bytes_spell_text():
            raise ModelError(f"The tokenizer of {model} decodes neither as byte-level BPE nor SentencePiece.")
        self._anchor_tokens = len(self._ids(_ANCHOR)) if self.token_bytes(ids[0]).startswith(b" ") else 0
        self.eos_ids = frozenset({*_configured_eos_ids(model), self.hf_tokenizer.eos_token_id} - {None})

    def encode(self, text: str, special: bool = True) -> list[int]:
        """`special` adds what the tokenizer puts around a text, such as BOS. Escapes are undone."""
        first, *rest = text.split(self.escaper.mark)
        return self._ids(first, special) + (self.encode_continuation(*rest) if rest else [])

    def encode_continuation(self, *texts: str) -> list[int]:
        """Each by itself, without the space that SentencePiece puts before a text."""
        anchored = [_ANCHOR * bool(self._anchor_tokens) + text for text in texts]
        encodings = self.backend.encode_batch_fast(anchored, add_special_tokens=False)
        return [token for each in encodings for token in each.ids[self._anchor_tokens :]]

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def special_among(self, names: Iterable[str]) -> dict[int, str]:
        return {self._special_ids[name]: name for name in names if name in self._special_ids}

    def _bytes_spell_text(self) -> bool:
        ids = self._ids(_TRIAL_TEXT)
        spelt = b"".join(map(self.token_bytes, ids))
        return spelt.lstrip() == self.decode(ids).encode().lstrip()

    def _ids(self, text: str, special: bool = False) -> list[int]:
        # Only the calls for batches let other threads run.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids


def _load_tokenizer(model: str) -> Any:
    """transformers fails on a byte order mark, or keeps it in the template, so it gets copies without."""
    name = Path(model).expanduser()
    config = None if name.is_dir() else fetch(model, "tokenizer_config.json")
    folder = config.parent if config else name
    # Marks are sought afterwards, since loading is what downloads the files.
    try:
        # transformers would look the branch up again, and could find another commit than the weights'.
        revision = folder.name if config else None
        tokenizer = AutoTokenizer.from_pretrained(str(name), revision=revision, **_OPTIONS)
        if not any(map(_has_mark, folder.glob("*"))):
            return tokenizer
    except Exception:
        if not any(map(_has_mark, folder.glob("*"))):
            raise
    for each in _TOKENIZER_FILES:
        fetch(model, each)
    with TemporaryDirectory() as copies:
        for path in filter(Path.is_file, folder.iterdir()):
            if _has_mark(path):
                Path(copies, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(copies, path.name).symlink_to(path.resolve())
        return AutoTokenizer.from_pretrained(copies, **_OPTIONS)


def _has_mark(path: Path) -> bool:
    if path.suffix not in _TEXT_FILES or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(BOM_UTF8)) == BOM_UTF8


def _configured_eos_ids(model: str) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        path = fetch(model, name)
        config = read_json(path) if path else {}
        for part in (config, config.get("text_config")):
            if isinstance(part, dict) and (ids := part.get("eos_token_id")) is not None:
                return ids if isinstance(ids, list) else [ids]
    return []
