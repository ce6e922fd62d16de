"""Formats the stored results as Markdown tables, and writes them into docs/performance.md."""

import re
from typing import Any

from benchmarks.table.cases import CASES, PROMPT_TOKENS
from benchmarks.table.rows import Row, build_decode_rows, build_first_token_rows, build_ladder_rows
from benchmarks.table.storage import DOCS_DIR, list_measured_cases, load_result
from engine.core.sizes import GiB

PAGE_PATH = DOCS_DIR / "performance.md"

_MARKED_TABLE = re.compile(r"<!-- table: (?P<name>\S+) -->\n.*?<!-- end -->", re.DOTALL)
_GB = 1e9
_MS_PER_S = 1000

Cells = dict[str, str]
"""One line of a table: the text of each cell, by the title of its column."""


def rewrite_page() -> None:
    PAGE_PATH.write_text(fill_tables(PAGE_PATH.read_text()))


def fill_tables(page: str) -> str:
    """Returns the page with a fresh table between each pair of markers."""

    def replace_table(match: re.Match[str]) -> str:
        name = match["name"]
        table = TABLE_BUILDERS[name]()
        return f"<!-- table: {name} -->\n\n{table}\n<!-- end -->"

    return _MARKED_TABLE.sub(replace_table, page)


def _build_runs_table() -> str:
    lines = []
    unmeasured_titles = []

    def add_run(job_name: str, title: str, flags: tuple[str, ...]) -> None:
        result = load_result(job_name)
        if result:
            lines.append(_format_run(title, flags, result))
        else:
            unmeasured_titles.append(title)

    for name, case in CASES.items():
        add_run(name, case.title, case.extra_flags)
    for name, case in CASES.items():
        if case.has_accelerate_baseline:
            add_run(f"{name}-accelerate", f"accelerate with {case.shape}", flags=())

    table = _format_table(lines)
    if unmeasured_titles:
        table += f"\nNot measured yet: {'; '.join(unmeasured_titles)}.\n"
    return table


def _format_run(title: str, flags: tuple[str, ...], result: dict[str, Any]) -> Cells:
    return {
        "Server": title,
        "Extra flags": f"`{' '.join(flags)}`" if flags else "none",
        "GPU": result["card"],
        "Link, GB/s": f"{result['link_bytes_per_s'] / _GB:.1f}",
        "Start, s": f"{result['ready_s']:.0f}",
        "Peak VRAM, GiB": _format_gib(result["peak_vram_bytes"]),
        "Peak RAM, GiB": _format_gib(result["peak_host_bytes"]),
    }


def _build_decode_table() -> str:
    lines = []
    for case_name in list_measured_cases():
        for index, row in enumerate(build_decode_rows(case_name)):
            cells = {
                "Server": CASES[case_name].title if index == 0 else "",
                "Streams": str(row.num_streams)
                if row.prompt_tokens == PROMPT_TOKENS
                else f"1, after {row.prompt_tokens:,}",
                "tok/s": _format_number(row.measured),
                "Limit": f"{_format_number(row.limit)} ({row.bottleneck})",
                "Share of limit": f"{row.measured / row.limit:.0%}",
            }
            lines.append(cells | _format_comparisons(row, scale=1))
    return _format_table(lines)


def _build_first_token_table() -> str:
    lines = []
    for case_name in list_measured_cases():
        for index, row in enumerate(build_first_token_rows(case_name)):
            total_tokens = row.num_streams * row.prompt_tokens
            cells = {
                "Server": CASES[case_name].title if index == 0 else "",
                "Prompts": f"{row.num_streams} of {row.prompt_tokens:,}",
                "First token, ms": _format_number(_MS_PER_S * row.measured),
                "Prefill, tok/s": _format_number(total_tokens / row.measured),
                "Limit, ms": f"{_format_number(_MS_PER_S * row.limit)} ({row.bottleneck})",
                "Multiple of limit": f"{row.measured / row.limit:.2f}",
            }
            lines.append(cells | _format_comparisons(row, scale=_MS_PER_S))
    return _format_table(lines)


def _format_comparisons(row: Row, scale: int) -> Cells:
    """Returns the cells for the prediction and the baseline, multiplied by `scale`."""
    error = f"{round(100 * row.prediction_error):+}%"
    if row.depends_on_acceptance:
        error += " *"

    cells = {"Predicted": f"{_format_number(scale * row.predicted)} ({error})"}
    if row.baseline is not None:
        cells["accelerate"] = _format_number(scale * row.baseline)
    return cells


def _build_ladder_table() -> str:
    lines = []
    for row in build_ladder_rows():
        cells = {
            "Method": row.title,
            "Streamed per pass, GB": f"{row.streamed_bytes / _GB:.1f}",
            "Link, GB/s": f"{row.link_bytes_per_s / _GB:.1f}",
            "tok/s": _format_number(row.tokens_per_s),
        }
        lines.append(cells)
    return _format_table(lines)


TABLE_BUILDERS = {
    "runs": _build_runs_table,
    "decode": _build_decode_table,
    "first-token": _build_first_token_table,
    "ladder": _build_ladder_table,
}


def _format_number(value: float) -> str:
    """Shows three significant digits, or the whole number if it has more."""
    if round(value, 1) >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def _format_gib(num_bytes: int | None) -> str:
    if num_bytes is None:
        return "not measured"
    return f"{num_bytes / GiB:.2f}"


def _format_table(lines: list[Cells]) -> str:
    """Returns a Markdown table. A line that lacks a column gets an empty cell there."""
    longest_line: Cells = max(lines, key=len, default={})
    titles = list(longest_line)
    table = _format_line(titles)
    table += _format_line(["---"] * len(titles))
    for cells in lines:
        table += _format_line([cells.get(title, "") for title in titles])
    return table


def _format_line(texts: list[str]) -> str:
    return f"| {' | '.join(texts)} |\n"
