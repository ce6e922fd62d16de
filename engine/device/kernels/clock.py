"""The GPU's clock, for what a kernel times inside a CUDA graph."""

from time import perf_counter_ns

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


def _host_ns():
    return tl.full([], perf_counter_ns(), tl.int64)


@triton.jit
def _device_ns():
    return globaltimer()


now_ns = _host_ns if triton.knobs.runtime.interpret else _device_ns
"""It ticks once a microsecond on most cards, so only sums of many durations are exact."""
