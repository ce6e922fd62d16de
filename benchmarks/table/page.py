"""Writes the stored results between the markers in docs/performance.md."""

import re
from collections.abc import Iterable, Sequence

from benchmarks.table.cases import CASES, DOCS
from benchmarks.table.rows import Row, decode_rows, first_token_rows, ladder_rungs, measured_cases, stored
from engine.core.sizes import GiB

PAGE = DOCS / "performance.md"


def rewrite_page() -> None:
    PAGE.write_text(with_tables(PAGE.read_text()))


def with_tables(page: str) -> str:
    tables = {"runs": _runs, "decode": _decode, "first-token": _first_token, "ladder": _ladder}
    marked = r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(
        marked, lambda found: f"{found[1]}\n{tables[found[2]]()}\n{found[3]}", page, flags=re.DOTALL
    )


def _runs() -> str:
    jobs = {name: (case.title, " ".join(case.own_flags)) for name, case in CASES.items()}
    for name, case in CASES.items():
        if case.against_accelerate:
            jobs[f"{name}-accelerate"] = (f"accelerate with {case.shape}", "")
    lines, missing = [], []
    for job, (title, flags) in jobs.items():
        if not (result := stored(job)):
            missing.append(title)
            continue
        peaks = map(_gib, (result["peak_vram_bytes"], result["peak_host_bytes"]))
        figures = f"{result['link_bytes_per_s'] / 1e9:.1f}", f"{result['ready_s']:.0f}", *peaks
        lines.append([title, f"`{flags}`" if flags else "none", result["card"], *figures])
    titles = ["Server", "Further flags", "Card", "Link, GB/s", "Start, s", "Peak VRAM, GiB", "Peak RAM, GiB"]
    return _table(titles, lines) + f"\nNot measured yet: {'; '.join(missing)}.\n" * bool(missing)


def _decode() -> str:
    rows = [row for case in measured_cases() for row in decode_rows(case)]
    cells = [
        [
            str(r.streams),
            _figure(r.measured),
            f"{_figure(r.limit)} ({r.bound_by})",
            f"{r.measured / r.limit:.0%}",
        ]
        for r in rows
    ]
    return _compared(["Streams", "tok/s", "Limit", "Share of it"], rows, cells, 1)


def _first_token() -> str:
    rows = [row for case in measured_cases() for row in first_token_rows(case)]
    cells = [
        [
            f"{row.streams} of {row.prompt_tokens:,}",
            _figure(1000 * row.measured),
            _figure(row.streams * row.prompt_tokens / row.measured),
            f"{_figure(1000 * row.limit)} ({row.bound_by})",
            f"{row.measured / row.limit:.2f}",
        ]
        for row in rows
    ]
    return _compared(
        ["Prompts", "First token, ms", "Prefill, tok/s", "Limit, ms", "Times that"], rows, cells, 1000
    )


def _compared(titles: list[str], rows: list[Row], cells: list[list[str]], scale: int) -> str:
    """The cells between their server's name and the figures to compare them with."""
    rivalled, lines = any(row.accelerate for row in rows), []
    for index, (row, own) in enumerate(zip(rows, cells, strict=True)):
        title = "" if index and rows[index - 1].case == row.case else CASES[row.case].title
        error = f"{round(100 * row.error):+}%{' *' * row.depends_on_acceptance}"
        rival = _figure(scale * row.accelerate) if row.accelerate else ""
        lines.append([title, *own, f"{_figure(scale * row.predicted)} ({error})", *[rival] * rivalled])
    return _table(["Server", *titles, "Predicted", *["accelerate"] * rivalled], lines)


def _ladder() -> str:
    lines = [
        [r.title, f"{r.streamed_bytes / 1e9:.1f}", f"{r.link_bytes_per_s / 1e9:.1f}", _figure(r.tokens_per_s)]
        for r in ladder_rungs()
    ]
    return _table(["Rung", "Streamed a pass, GB", "Link, GB/s", "tok/s"], lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _gib(nbytes: int | None) -> str:
    return "not measured" if nbytes is None else f"{nbytes / GiB:.2f}"


def _table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (titles, ["---"] * len(titles), *lines))
