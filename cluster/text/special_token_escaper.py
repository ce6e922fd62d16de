"""Keeps text such as "<|im_end|>" in a message from being tokenized as a special token.

Without this, a file that an agent reads could end its turn and open a system turn.
Before the chat template is rendered, a random separator is inserted into each special
token's name. The tokenizer then splits the prompt at the separators and encodes each
piece by itself, so the name is encoded as ordinary text.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

# Most special tokens look like <name> or [name]. One pattern and a set lookup find them
# in linear time, however many the tokenizer has.
_BRACKETED_NAME = r"[<\[][^\s<>\[\]]{1,64}[>\]]"


class SpecialTokenEscaper:
    def __init__(self, token_names: Iterable[str]) -> None:
        self.separator = f"x{secrets.token_hex(8)}"
        # A name of one character cannot be split.
        self._token_names = {name for name in token_names if len(name) > 1}

        patterns = []
        for name in sorted(self._token_names):
            if not re.fullmatch(_BRACKETED_NAME, name):
                patterns.append(re.escape(name))
        patterns.append(_BRACKETED_NAME)
        self._pattern = re.compile("|".join(patterns))

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value in which every string and key is escaped."""
        if isinstance(value, str):
            return self._pattern.sub(self._insert_separator, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self.separator, "")

    def find_names(self, text: str) -> set[str]:
        """Returns the names of the special tokens in the text."""
        return self._token_names.intersection(self._pattern.findall(text))

    def _insert_separator(self, match: re.Match[str]) -> str:
        name = match[0]
        if name not in self._token_names:
            return name
        return name[0] + self.separator + name[1:]
