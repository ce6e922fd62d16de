"""`python -m benchmarks.table` measures on this GPU, then rewrites the page and its plots."""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Annotated

import typer

from benchmarks.table.baseline import measure_accelerate
from benchmarks.table.cases import CASES, RESULTS
from benchmarks.table.ladder import measure_ladder
from benchmarks.table.measure import measure

_JOBS = {
    **{name: partial(measure, case) for name, case in CASES.items()},
    **{f"{n}-accelerate": partial(measure_accelerate, c) for n, c in CASES.items() if c.against_accelerate},
    "ladder": partial(measure_ladder, CASES["14b-plain"]),
}


def main(
    only: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(_JOBS)}.")] = None,
    run: Annotated[bool, typer.Option(help="--no-run draws the stored results.")] = True,
    draw: bool = True,
) -> None:
    if unknown := set(only or ()) - _JOBS.keys():
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    for name in (only or _JOBS) if run else ():
        # A process of its own, so that all its memory is given back.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            result = process.submit(_JOBS[name]).result()
        rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
        (RESULTS / f"{name}.json").write_text(json.dumps(rounded, indent=1) + "\n")
    if draw:
        from benchmarks.table.page import rewrite_page
        from benchmarks.table.plots import draw_plots

        rewrite_page()
        draw_plots()


if __name__ == "__main__":
    typer.run(main)
