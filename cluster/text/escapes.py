"""Keeps a special token's name in a message from becoming that token.

Otherwise a file that an agent reads could end its turn and open another as the system. A mark goes inside
each such name before the template is rendered, and the prompt is tokenized in pieces that part at the marks.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

# Most names have this shape. One pattern and a lookup find them in linear time, however many there are.
_USUAL = r"[<\[][^\s<>\[\]]{1,64}[>\]]"


class Escaper:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name for name in names if len(name) > 1}
        unusual = [re.escape(name) for name in sorted(self._names) if not re.fullmatch(_USUAL, name)]
        self._pattern = re.compile("|".join([*unusual, _USUAL]))
        self.mark = f"x{secrets.token_hex(8)}"

    def escape(self, value: Any) -> Any:
        """A copy of JSON data."""
        if isinstance(value, str):
            return self._pattern.sub(self._marked, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def unescape(self, text: str) -> str:
        return text.replace(self.mark, "")

    def _marked(self, match: re.Match[str]) -> str:
        name = match[0]
        return f"{name[0]}{self.mark}{name[1:]}" if name in self._names else name
