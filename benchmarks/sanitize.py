"""Runs the kernels' tests under a tool of NVIDIA's compute-sanitizer. Run it from the repository's root."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Annotated, Literal

import typer

_KERNEL_TESTS = (
    "tests/engine/test_kernels.py",
    "tests/engine/test_architecture_kernels.py",
    "tests/engine/test_expert_kernels.py",
    "tests/engine/test_tree_kernels.py",
    "tests/engine/test_cells.py",
)
# Every tensor gets an allocation of its own, so that a stray access cannot land in its neighbour.
_VARIABLES = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
# Graphs cannot be captured that way, which rules out whole passes.
_SELECTION = ("-k", "not whole_pass and not compiles")
# These are torch's and cuDNN's kernels, in the reference ops.
_EXCLUDED_KERNELS = ("--kernel-name-exclude", "kns=_Z", "--kernel-name-exclude", "kns=cudnn")


def main(
    tool: Annotated[Literal["memcheck", "racecheck", "synccheck"], typer.Argument()] = "memcheck",
    pytest_flags: Annotated[list[str] | None, typer.Argument(help="Flags of pytest, after --.")] = None,
) -> None:
    """memcheck first has to find a planted fault, which shows that it can fail."""
    python = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--target-processes", "all"]
    python += [*_EXCLUDED_KERNELS, sys.executable]

    if tool == "memcheck":
        planted = _run([*python, "-m", "benchmarks.planted_fault"])
        if not planted.returncode or "Invalid __global__ read" not in planted.stdout:
            sys.exit(f"memcheck did not report the planted fault:\n{planted.stdout}")
        print("memcheck reported the planted fault:", *planted.stdout.splitlines()[:4], sep="\n", flush=True)

    # Each file gets its own process. Under the sanitizer, pytest's own workers would start one at a time.
    pytest = [*python, "-m", "pytest", "-q", *_SELECTION, *(pytest_flags or [])]
    with ThreadPoolExecutor(len(_KERNEL_TESTS)) as threads:
        runs = [threads.submit(_run, [*pytest, path]) for path in _KERNEL_TESTS]
        for run in as_completed(runs):
            process = run.result()
            print(process.args[-1], process.stdout, sep="\n", flush=True)
    if any(run.result().returncode for run in runs):
        raise typer.Exit(code=1)


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    environment = os.environ | _VARIABLES
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )


if __name__ == "__main__":
    typer.run(main)
