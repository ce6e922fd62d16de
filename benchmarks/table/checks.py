"""Checks that the planner's predictions and the manual agree with the stored results.

Each check returns one sentence for each problem that it finds. None needs a GPU.
"""

import re
from collections.abc import Iterable
from math import isclose

from benchmarks.table.page import PAGE_PATH, TABLE_BUILDERS, fill_tables
from benchmarks.table.rows import Row, build_decode_rows, build_first_token_rows
from benchmarks.table.storage import REPOSITORY_DIR, list_measured_cases, load_result

_MAX_PREDICTION_ERROR = 0.15
# The README rounds its figures to as few as two digits.
_README_TOLERANCE = 0.03
# Matches a row of the README's speed table, and captures the cells after the model's name.
_README_ROW = re.compile(r"^\| (?:Qwen|Llama)[^|]*\|(.*)\|$", re.MULTILINE)


def find_problems() -> list[str]:
    """Runs every check on the repository's own files."""
    problems = []
    for case_name in list_measured_cases():
        problems += check_predictions(build_decode_rows(case_name), unit="tok/s")
        problems += check_predictions(build_first_token_rows(case_name), unit="s to the first token")
    problems += check_page(PAGE_PATH.read_text())
    problems += check_readme((REPOSITORY_DIR / "README.md").read_text())
    return problems


def check_predictions(rows: Iterable[Row], unit: str) -> list[str]:
    """Requires predictions within 15%, except where the draft acceptance rate matters."""
    problems = []
    for row in rows:
        if row.depends_on_acceptance or abs(row.prediction_error) <= _MAX_PREDICTION_ERROR:
            continue
        problems.append(
            f"{row.case_name}, {row.num_streams} streams of {row.prompt_tokens} tokens: "
            f"the planner predicts {row.predicted:.4g} {unit}, "
            f"but {row.measured:.4g} was measured ({row.prediction_error:+.0%})."
        )
    return problems


def check_page(page: str) -> list[str]:
    """Requires the performance page to have every table, with the current figures."""
    problems = []
    for name in TABLE_BUILDERS:
        marker = f"<!-- table: {name} -->"
        if page.count(marker) != 1:
            problems.append(f"docs/performance.md must contain {marker} exactly once.")
    if fill_tables(page) != page:
        problems.append("docs/performance.md is out of date. Run: python -m benchmarks.table --no-run")
    return problems


def check_readme(readme: str) -> list[str]:
    """Requires the README's speed table to have a matching row for each case, in order."""
    case_names = list_measured_cases()
    table_rows = _README_ROW.findall(readme)
    if len(table_rows) != len(case_names):
        return [f"README.md has {len(table_rows)} speed rows, but {len(case_names)} cases are measured."]

    problems = []
    for case_name, cells in zip(case_names, table_rows, strict=True):
        numbers = cells.replace(",", "").replace("|", " ").split()
        shown = [float(number) for number in numbers]
        expected = _get_readme_figures(case_name)
        if not _are_close(shown, expected):
            problems.append(f"README.md shows {shown} for {case_name}, but the results are {expected}.")
    return problems


def _get_readme_figures(case_name: str) -> list[float]:
    """Returns tok/s for 1 and 32 streams, and the long prompt's first token in ms."""
    result = load_result(case_name)
    figures = []
    for num_streams in ("1", "32"):
        if num_streams in result["streams"]:
            figures.append(result["streams"][num_streams]["tokens_per_s"])
    figures.append(round(1000 * result["long"]["last_first_s"], 2))
    return figures


def _are_close(shown: list[float], expected: list[float]) -> bool:
    if len(shown) != len(expected):
        return False
    pairs = zip(shown, expected, strict=True)
    return all(isclose(a, b, abs_tol=_README_TOLERANCE * b) for a, b in pairs)
