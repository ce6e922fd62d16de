"""Checks what a GPU needs of the machine, so that a lack shows before any download and names its remedy."""

import os
import shutil
import subprocess
import sysconfig

import pynvml
import torch

from engine.core.errors import PlanError

_COMPILER_REMEDY = "Install gcc (on Debian or Ubuntu, apt install gcc libc6-dev), or name a compiler in CC."


def why_gpus_are_unusable() -> str | None:
    """Call it when torch sees no GPU. Returns None if the driver sees none either, or if all are hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return (
                "The NVIDIA driver's library does not match its kernel module. Reboot to finish the update."
            )
        return None
    try:
        if pynvml.nvmlDeviceGetCount() == 0:
            return None
        driver_version = pynvml.nvmlSystemGetCudaDriverVersion()  # 12040 means 12.4
    except pynvml.NVMLError as error:
        return f"The NVIDIA driver does not answer: {error}. Check it with nvidia-smi."
    finally:
        pynvml.nvmlShutdown()

    driver_major = driver_version // 1000
    driver_cuda = f"{driver_major}.{driver_version % 1000 // 10}"
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} was built without CUDA. "
            f"Install a build of torch for CUDA {driver_cuda} or older."
        )
    if driver_major < int(torch.version.cuda.partition(".")[0]):
        return (
            f"The NVIDIA driver supports CUDA {driver_cuda}, but torch {torch.__version__} needs CUDA "
            f"{torch.version.cuda}. Update the driver, or install a build of torch for CUDA {driver_major}."
        )
    return (
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot open it. "
        "Check CUDA_VISIBLE_DEVICES, and the driver with nvidia-smi."
    )


def check_triton_can_build() -> None:
    """Triton compiles a C extension before it launches a kernel. This looks for the tools where it does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None or shutil.which(compiler) is None:
        missing = f"CC is {compiler!r}, which is not a program" if compiler else "there is none on the PATH"
        raise PlanError(f"Triton needs a C compiler for the GPU's kernels, and {missing}. {_COMPILER_REMEDY}")
    include_folder = sysconfig.get_path("include", "posix_prefix")
    trial = subprocess.run(
        [compiler, "-fsyntax-only", f"-I{include_folder}", "-x", "c", "-"],
        input="#include <Python.h>\n",
        capture_output=True,
        text=True,
        check=False,
    )
    if trial.returncode != 0:
        cause = next((line for line in trial.stderr.splitlines() if "error" in line), trial.stderr.strip())
        raise PlanError(
            f"Triton needs Python.h and the C library's headers, but {compiler} says: {cause}. On Debian or "
            f"Ubuntu, apt install python{sysconfig.get_python_version()}-dev libc6-dev."
        )
