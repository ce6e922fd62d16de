"""Kernels that read or write pinned host memory directly.

A copy engine serves its queue in order, so a step's small inputs would wait behind whole tiles of weights.
A kernel's own loads share the link with those copies instead.

Layout: every tensor is contiguous, and tables are [row, width].
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _move(source, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(source + index, mask=index < count), mask=index < count)


def move(source: Tensor, out: Tensor) -> None:
    _move[(triton.cdiv(source.numel(), _BLOCK),)](source, out, source.numel(), _BLOCK)


@triton.jit
def _gather_rows(table, rows, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + index).to(tl.int64)
    values = tl.load(table + row * WIDTH + column, mask=column < WIDTH)
    tl.store(out + index * WIDTH + column, values, mask=column < WIDTH)


def gather_rows(table: Tensor, rows: Tensor, out: Tensor) -> None:
    count, width = out.shape
    _gather_rows[(count, triton.cdiv(width, _BLOCK))](table, rows, out, width, _BLOCK)
