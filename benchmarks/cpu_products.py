"""Times the CPU on one missed expert at a time, in each format, from far more RAM than any cache holds.

A time covers the whole job: ordering the inputs, both matrices, the activation, and the threads' handovers.
The weights are synthetic. NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= limits the code to AVX2.

Usage: python -m benchmarks.cpu_products [--threads N]... [--format NAME]...
"""

from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Annotated

import torch
import typer
from torch import Tensor

from benchmarks.markdown import table_row
from engine.core.formats.quantised import QuantScheme
from engine.core.sizes import GiB
from engine.device.base import host_bytes
from engine.device.cpu_experts.matrices import CpuMatrix, describe_matrix
from engine.device.cpu_experts.pool import CpuPool
from engine.device.mailbox import ANSWERED, NUM_PAIRS, POSTED, Mailbox
from engine.device.packed import pack
from engine.device.quantised import Quantised, quantise
from engine.planning.cores import expert_threads, usable_cores

# These are Qwen3-30B-A3B's.
_HIDDEN_SIZE = 2048
_MLP_SIZE = 768
_NUM_EXPERTS = GiB // (_HIDDEN_SIZE * _MLP_SIZE * 3)
_NUM_ROUNDS = 8
_TOKEN_COUNTS = (1, 4)
_SCHEMES = {
    "fp8": QuantScheme("fp8", 128),
    "int8": QuantScheme("int8", 128),
    "int4": QuantScheme("int4", 64),
    "mxfp4": QuantScheme("mxfp4", 32),
    "nvfp4": QuantScheme("nvfp4", 16),
}
_FORMATS = ["bf16", "packed", *_SCHEMES]


def _for_every_expert(plane: Tensor) -> Tensor:
    copies = host_bytes(_NUM_EXPERTS * plane.nbytes).view(plane.dtype).view(-1, *plane.shape)
    return copies.copy_(plane)


def _random_matrix(name: str, rows: int, columns: int) -> tuple[CpuMatrix, int]:
    """Also returns the size of one expert's matrix."""
    values = (0.02 * torch.randn(rows, columns)).bfloat16()
    if name == "bf16":
        return describe_matrix(_for_every_expert(values), None), values.nbytes
    if name in _SCHEMES:
        scheme = _SCHEMES[name]
        data = quantise(values, scheme).to_bytes(scheme)
        return describe_matrix(Quantised(_for_every_expert(data), scheme, columns), None), data.nbytes

    one = pack(values, 12, torch.bfloat16)
    assert one.escapes is not None
    first_escapes = torch.arange(_NUM_EXPERTS + 1, dtype=torch.int32)[:, None] * len(one.escapes)
    packed = replace(
        one,
        planes=tuple(map(_for_every_expert, one.planes)),
        row_index=(one.row_index[:-1] + (first_escapes << 8)).flatten(),
        escapes=one.escapes.repeat(_NUM_EXPERTS),
    )
    return describe_matrix(packed, None), sum(plane.nbytes for plane in one.planes)


def _median_job_s(layer: tuple[CpuMatrix, CpuMatrix], num_threads: int, num_tokens: int) -> float:
    mailbox = Mailbox(
        header=torch.zeros(32, dtype=torch.int32),
        expert_of_pair=torch.zeros(num_tokens, dtype=torch.int32),
        inputs=torch.randn(num_tokens, _HIDDEN_SIZE),
        outputs=torch.zeros(num_tokens, _HIDDEN_SIZE),
        device_state=torch.empty(0),
        timeout_s=0,
    )
    header = mailbox.header.numpy()
    expert_of_pair = mailbox.expert_of_pair.numpy()
    header[NUM_PAIRS] = num_tokens
    pool = CpuPool(mailbox, {0: layer}, "silu", num_threads)

    times_s = []
    for job_number, expert in enumerate(torch.randperm(_NUM_EXPERTS).tolist() * _NUM_ROUNDS, start=1):
        expert_of_pair[:] = expert
        start_s = perf_counter()
        header[POSTED] = job_number
        while header[ANSWERED] != job_number:
            pass
        times_s.append(perf_counter() - start_s)
    pool.close()
    return median(times_s)


def main(
    threads: list[int] | None = None,
    formats: Annotated[list[str] | None, typer.Option("--format")] = None,
) -> None:
    thread_counts = threads or [max(expert_threads(usable_cores(), replicas=1), 1)]
    columns = ["Format", "Threads", "One token, µs", "GB/s", "Four tokens, µs"]
    print(table_row(columns))
    print(table_row(["---"] * len(columns)))
    for name in formats or _FORMATS:
        gate_up, gate_up_bytes = _random_matrix(name, 2 * _MLP_SIZE, _HIDDEN_SIZE)
        down, down_bytes = _random_matrix(name, _HIDDEN_SIZE, _MLP_SIZE)
        for num_threads in thread_counts:
            one_s, four_s = (_median_job_s((gate_up, down), num_threads, count) for count in _TOKEN_COUNTS)
            gb_per_s = (gate_up_bytes + down_bytes) / one_s / 1e9
            cells = [name, str(num_threads), f"{1e6 * one_s:.0f}", f"{gb_per_s:.0f}", f"{1e6 * four_s:.0f}"]
            print(table_row(cells), flush=True)


if __name__ == "__main__":
    typer.run(main)
