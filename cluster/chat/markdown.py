"""Tracks the Markdown context in a model's output, to tell example tool calls from real ones."""

import re
from dataclasses import dataclass
from enum import Enum, auto

_BACKTICK_RUN = re.compile(r"`+")
# This matches text in which all inline code is closed.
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
_LINE_TAIL_CHARACTERS = 32


class MarkdownContext(Enum):
    PROSE = auto()
    MID_SENTENCE = auto()
    """The position is where the next word of an unfinished sentence would be."""
    INDENTED_CODE = auto()
    """The line so far is the indentation of a code block."""
    CODE_FENCE = auto()
    BLOCK_QUOTE = auto()
    INLINE_CODE_START = auto()
    """The position is directly after an unmatched backtick."""
    INLINE_CODE = auto()
    """An unmatched backtick came earlier on the line. It may be a stray one."""


@dataclass(slots=True)
class _Fence:
    marks: str
    holds_markdown: bool
    num_inner_fences: int = 0

    def is_closed_by(self, line: str) -> bool:
        """Also accepts marks that directly follow code, or that a sentence follows."""
        text = line.strip(" \t\r")
        after = text.lstrip(self.marks[0])
        if text.startswith(self.marks) and (not after or _PROSE_AFTER_MARKS.match(after)):
            return True
        before = text.rstrip(self.marks[0])
        return text.endswith(self.marks) and not before.endswith((" ", "\t"))


class MarkdownTracker:
    """Follows a growing text, and reports the context at its end."""

    def __init__(self, text: str = "") -> None:
        self._fence: _Fence | None = None
        self._start_line()
        self.feed(text)

    @property
    def context(self) -> MarkdownContext:
        if self._fence is not None:
            # Some models write a call straight after a fence's closing marks.
            is_closing = self._fence.num_inner_fences == 0 and self._fence.is_closed_by(self._line_tail)
            return MarkdownContext.PROSE if is_closing else MarkdownContext.CODE_FENCE
        # Mistral writes a call straight after its last word, even if that ends a block quote.
        if self._first_character == ">" and self._line_tail.endswith((" ", ">", "`")):
            return MarkdownContext.BLOCK_QUOTE
        if self._num_backtick_runs % 2:
            if self._line_tail.rstrip(" \t").endswith("`"):
                return MarkdownContext.INLINE_CODE_START
            return MarkdownContext.INLINE_CODE
        if not self._first_character:
            if self._line_tail.startswith(_CODE_INDENTS):
                return MarkdownContext.INDENTED_CODE
            return MarkdownContext.PROSE
        has_ended_sentence = self._line_tail.rstrip().endswith(_SENTENCE_ENDS)
        if self._line_tail.endswith(_WORD_STARTS) and not has_ended_sentence:
            return MarkdownContext.MID_SENTENCE
        return MarkdownContext.PROSE

    @property
    def last_character(self) -> str:
        return self._line_tail[-1:]

    @property
    def ends_quotation(self) -> bool:
        """Whether the last character, if it is a quotation mark, stands where a closing one would."""
        previous = self._line_tail[-2:-1]
        return previous.isalnum() or previous.endswith((*_SENTENCE_ENDS, ")"))

    def feed(self, text: str) -> None:
        *ended_lines, rest = text.split("\n")
        for piece in ended_lines:
            self._extend_line(piece)
            self._end_line()
        self._extend_line(rest)

    def _start_line(self) -> None:
        # These are updated as the line grows, so that `context` never rescans the line.
        self._line_pieces: list[str] = []
        self._first_character = ""
        self._line_tail = ""
        self._num_backtick_runs = 0

    def _extend_line(self, piece: str) -> None:
        if not piece:
            return
        self._num_backtick_runs += len(_BACKTICK_RUN.findall(piece))
        if piece.startswith("`") and self._line_tail.endswith("`"):
            self._num_backtick_runs -= 1
        self._line_pieces.append(piece)
        self._first_character = self._first_character or piece.lstrip(" \t")[:1]
        self._line_tail = (self._line_tail + piece)[-_LINE_TAIL_CHARACTERS:]

    def _end_line(self) -> None:
        line = "".join(self._line_pieces)
        self._start_line()
        marks, language = _fence_opened_by(line)
        fence = self._fence
        if fence is None:
            if marks:
                self._fence = _Fence(marks, holds_markdown=language in _MARKDOWN_NAMES)
        elif fence.holds_markdown and language and marks == fence.marks:
            fence.num_inner_fences += 1
        elif fence.is_closed_by(line):
            if fence.num_inner_fences:
                fence.num_inner_fences -= 1
            else:
                self._fence = None


def _fence_opened_by(line: str) -> tuple[str, str]:
    """Returns the fence's marks and language, or two empty strings if the line opens no fence."""
    for pattern in _FENCE_OPENINGS:
        if match := pattern.fullmatch(line):
            return match[1], match[2].strip()
    return "", ""
