"""The command `python -m benchmarks.table`."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Annotated, Any

import typer

from benchmarks.table.accelerate_baseline import measure_accelerate
from benchmarks.table.cases import CASES
from benchmarks.table.checks import find_problems
from benchmarks.table.ladder import measure_ladder
from benchmarks.table.page import rewrite_page
from benchmarks.table.server_benchmark import measure_server
from benchmarks.table.storage import save_result

Job = Callable[[], dict[str, Any]]


def _build_jobs() -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    for name, case in CASES.items():
        jobs[name] = partial(measure_server, case)
    for name, case in CASES.items():
        if case.has_accelerate_baseline:
            jobs[f"{name}-accelerate"] = partial(measure_accelerate, case)
    jobs["ladder"] = partial(measure_ladder, CASES["14b-plain"])
    return jobs


_JOBS = _build_jobs()
_CHECK_HELP = (
    "Only compare the stored results with the planner's predictions and with the manual. "
    "This needs no GPU and writes nothing."
)


def main(
    jobs: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(_JOBS)}.")] = None,
    run: Annotated[bool, typer.Option(help="--no-run uses the stored results.")] = True,
    draw: Annotated[bool, typer.Option(help="--no-draw leaves the manual as it is.")] = True,
    check: Annotated[bool, typer.Option("--check", help=_CHECK_HELP)] = False,
) -> None:
    """Measures on this GPU, then rewrites the tables and plots of docs/performance.md."""
    if check:
        if jobs:
            raise typer.BadParameter("--check covers every stored result, so it takes no job names")
        _report_problems()
        return

    job_names = jobs or list(_JOBS)
    unknown_names = [name for name in job_names if name not in _JOBS]
    if unknown_names:
        raise typer.BadParameter(f"there is no job named {', '.join(unknown_names)}")

    if run:
        for name in job_names:
            save_result(name, _run_in_subprocess(_JOBS[name]))

    if draw:
        # Imported here so that a GPU machine without matplotlib can still measure.
        from benchmarks.table.plots import draw_plots

        rewrite_page()
        draw_plots()


def _run_in_subprocess(job: Job) -> dict[str, Any]:
    """Runs a job in its own process, so that all its memory is freed when it ends."""
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as executor:
        return executor.submit(job).result()


def _report_problems() -> None:
    problems = find_problems()
    for problem in problems:
        print(problem)
    if problems:
        raise typer.Exit(code=1)
    print("The planner and the manual agree with the stored results.")


if __name__ == "__main__":
    typer.run(main)
