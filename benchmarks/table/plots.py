"""Draws the plots of docs/performance.md from the stored results."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.table.cases import CASES, PROMPT_TOKENS
from benchmarks.table.rows import Row, build_decode_rows, build_first_token_rows, build_ladder_rows
from benchmarks.table.storage import DOCS_DIR, list_measured_cases

_MEASURED_COLOR = "#4c86b5"
_LIMIT_COLOR = "#222222"
_PREDICTED_COLOR = "#e08a2e"
_BASELINE_COLOR = "#b5484c"
_BAR_HEIGHT = 0.6
_INCHES_PER_BAR = 0.36
_DPI = 100


def draw_plots() -> None:
    """Writes decode.png, first-token.png and ladder.png."""
    decode_panels = defaultdict(list)
    first_token_panels = defaultdict(list)
    for case_name in list_measured_cases():
        for row in build_decode_rows(case_name):
            if row.prompt_tokens == PROMPT_TOKENS:
                decode_panels[f"{row.num_streams} at once"].append(row)
        for row in build_first_token_rows(case_name):
            first_token_panels[f"{row.num_streams} of {row.prompt_tokens:,} tokens"].append(row)

    _draw_comparison("decode.png", decode_panels, unit="tok/s")
    _draw_comparison("first-token.png", first_token_panels, unit="seconds")
    _draw_ladder()


def _draw_comparison(file_name: str, rows_by_title: dict[str, list[Row]], unit: str) -> None:
    """Draws one panel for each load, with one bar for each server."""
    case_names = list_measured_cases()
    height_inches = 1.2 + _INCHES_PER_BAR * len(case_names)
    figure = Figure(figsize=(11, height_inches), layout="constrained")
    (panels,) = figure.subplots(ncols=len(rows_by_title), sharex=True, sharey=True, squeeze=False)

    for axes, (title, rows) in zip(panels, rows_by_title.items(), strict=True):
        _draw_panel(axes, rows, case_names)
        _style_axes(axes, title, unit)

    left_panel = panels[0]
    left_panel.set_yticks(range(len(case_names)), [CASES[name].title for name in case_names])
    left_panel.invert_yaxis()

    handles, labels = left_panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS_DIR / file_name, dpi=_DPI)


def _draw_panel(axes: Axes, rows: list[Row], case_names: list[str]) -> None:
    positions = [case_names.index(row.case_name) for row in rows]
    measured = [row.measured for row in rows]
    limits = [row.limit for row in rows]
    predicted = [row.predicted for row in rows]

    axes.barh(positions, measured, height=_BAR_HEIGHT, color=_MEASURED_COLOR, label="measured")
    axes.plot(
        limits,
        positions,
        "|",
        color=_LIMIT_COLOR,
        markersize=16,
        markeredgewidth=2,
        label="physical limit",
    )
    axes.plot(predicted, positions, "o", color=_PREDICTED_COLOR, markersize=4, label="predicted")

    baselines = []
    baseline_positions = []
    for row, position in zip(rows, positions, strict=True):
        if row.baseline is not None:
            baselines.append(row.baseline)
            baseline_positions.append(position)
    if baselines:
        axes.plot(baselines, baseline_positions, "x", color=_BASELINE_COLOR, label="accelerate")


def _draw_ladder() -> None:
    rows = build_ladder_rows()
    height_inches = 1 + _INCHES_PER_BAR * len(rows)
    figure = Figure(figsize=(8, height_inches), layout="constrained")
    axes = figure.subplots()

    titles = [row.title for row in rows]
    speeds = [row.tokens_per_s for row in rows]
    bars = axes.barh(titles, speeds, height=_BAR_HEIGHT, color=_MEASURED_COLOR)
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.invert_yaxis()

    _style_axes(axes, title="One stream of Qwen2.5-14B", unit="tok/s")
    figure.savefig(DOCS_DIR / "ladder.png", dpi=_DPI)


def _style_axes(axes: Axes, title: str, unit: str) -> None:
    axes.set(title=title, xlabel=unit, xscale="log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.spines[["top", "right"]].set_visible(False)
