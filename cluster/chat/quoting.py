"""Where a model's Markdown quotes something. A tool call in such a place is an example, and is not made."""

import re
from dataclasses import dataclass
from enum import Enum, auto

_TICKS = re.compile(r"`+")
# Text in which each run of backticks has its partner, up to the next run.
_CLOSED_SPANS = r"[^`\n]*(?:`+[^`\n]+`+[^`\n]+)*"
# Models also open a fence at the end of a sentence. Then only a language's name may follow it.
_FENCE_OPENINGS = [
    re.compile(r"[ \t]*(`{3,})([^`]*)"),
    # Longer rows of tildes underline titles, and tracebacks mix them with carets.
    re.compile(r"[ \t]*(~~~|~{4,}(?= ?\w)) ?([\w+-]*)[ \t\r]*"),
    re.compile(_CLOSED_SPANS + r"(`{3,})([\w+-]*)[ \t\r]*"),
]
_MARKDOWN_NAMES = ("markdown", "md")
_PROSE_AFTER_MARKS = re.compile(r"[ \t]+[\w+-]*[^\w+\-\r]")
_CODE_INDENTS = ("    ", "\t")
_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f")
_WORD_STARTS = tuple(" \"'(\u201c")
_EDGE_CHARACTERS = 32


class Place(Enum):
    PROSE = auto()
    SENTENCE = auto()
    """Where the next word of an unfinished sentence would stand."""
    INDENTED = auto()
    """On a line that is indented as code is."""
    FENCED = auto()
    BLOCK_QUOTE = auto()
    SPAN_START = auto()
    """Straight after a backtick that has no partner."""
    SPAN = auto()
    """Later on the line of a backtick that has no partner yet. It may be a stray one."""


@dataclass(slots=True)
class _Fence:
    marks: str
    holds_markdown: bool
    inner_fences: int = 0

    def is_closed_by(self, line: str) -> bool:
        """Models also put the marks straight after the code, or go on with a sentence after them."""
        text = line.strip(" \t\r")
        after = text.lstrip(self.marks[0])
        if text.startswith(self.marks) and (not after or _PROSE_AFTER_MARKS.match(after)):
            return True
        before = text.rstrip(self.marks[0])
        return text.endswith(self.marks) and not before.endswith((" ", "\t"))


class Quoting:
    """Follows a text, and says what kind of place its end is. A fence that is never closed goes on."""

    def __init__(self, text: str = "") -> None:
        self._fence: _Fence | None = None
        self._start_line()
        self.feed(text)

    @property
    def place(self) -> Place:
        if self._fence is not None:
            # Some models write a call straight after a fence's closing marks.
            is_closing = self._fence.inner_fences == 0 and self._fence.is_closed_by(self._ending)
            return Place.PROSE if is_closing else Place.FENCED
        # Mistral writes a call straight after its last word, even if that ends a block quote.
        if self._first_character == ">" and self._ending.endswith((" ", ">", "`")):
            return Place.BLOCK_QUOTE
        if self._tick_runs % 2:
            return Place.SPAN_START if self._ending.rstrip(" \t").endswith("`") else Place.SPAN
        if not self._first_character:
            return Place.INDENTED if self._ending.startswith(_CODE_INDENTS) else Place.PROSE
        if self._ending.endswith(_WORD_STARTS) and not self._ending.rstrip().endswith(_SENTENCE_ENDS):
            return Place.SENTENCE
        return Place.PROSE

    @property
    def last_character(self) -> str:
        return self._ending[-1:]

    def feed(self, text: str) -> None:
        *ended_lines, rest = text.split("\n")
        for piece in ended_lines:
            self._extend_line(piece)
            self._end_line()
        self._extend_line(rest)

    def _start_line(self) -> None:
        # These are kept up as the line grows, so that asking for the place never reads it again.
        self._pieces: list[str] = []
        self._first_character = ""
        self._ending = ""
        self._tick_runs = 0

    def _extend_line(self, piece: str) -> None:
        if not piece:
            return
        self._tick_runs += len(_TICKS.findall(piece))
        if piece.startswith("`") and self._ending.endswith("`"):
            self._tick_runs -= 1
        self._pieces.append(piece)
        self._first_character = self._first_character or piece.lstrip(" \t")[:1]
        self._ending = (self._ending + piece)[-_EDGE_CHARACTERS:]

    def _end_line(self) -> None:
        line = "".join(self._pieces)
        self._start_line()
        marks, language = _fence_opened_by(line)
        fence = self._fence
        if fence is None:
            if marks:
                self._fence = _Fence(marks, holds_markdown=language in _MARKDOWN_NAMES)
        elif fence.holds_markdown and language and marks == fence.marks:
            fence.inner_fences += 1
        elif fence.is_closed_by(line):
            if fence.inner_fences:
                fence.inner_fences -= 1
            else:
                self._fence = None


def _fence_opened_by(line: str) -> tuple[str, str]:
    """Its marks and its language. Both are empty if the line opens none."""
    for pattern in _FENCE_OPENINGS:
        if match := pattern.fullmatch(line):
            return match[1], match[2].strip()
    return "", ""
