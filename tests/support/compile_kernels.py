"""Compiles the kernels for a GPU that is not here, with the arguments that the ops really pass.

Usage: python -m tests.support.compile_kernels CAPABILITY. Prints each kernel's shared memory as JSON.
"""

import json
import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.core.planes import widths_of
from engine.device import kernels
from engine.device.batch import Batch, Draws
from engine.device.fused import FusedOps
from engine.device.packed import Packed


class AbsentGpu:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launched_kernels():
    """The names of the functions that some op launches as `name[grid](...)`."""
    modules = [
        import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    ]
    sources = "".join(Path(module.__file__).read_text() for module in modules)
    return sorted(set(re.findall(r"^\s+(_\w+)\[", sources, re.MULTILINE)))


def launch_everything(ops):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    indices, wide = empty(4, dtype=torch.int32), empty(4, 5120, dtype=torch.float32)
    ops.move(indices, indices)
    ops.gather_rows(empty(4, 5120), indices, wide)
    ops.add_norm(wide, wide, empty(5120), 1e-6, empty(4, 5120))
    ops.gate(empty(4, 2 * 13824))
    for tokens in (1, 16):
        for rows in (5120, 27648):
            ops.linear(empty(tokens, 5120), empty(rows, 5120), empty(rows), empty(tokens, rows))
    for tokens, bits, dtype in [
        (1, 12, torch.bfloat16),
        (16, 8, torch.bfloat16),
        (16, 15, torch.float16),
        (64, 15, torch.float16),
    ]:
        planes = tuple(empty(64, 5120 * width // 16, dtype=torch.int16) for width in widths_of(bits))
        weight = Packed(planes, indices, indices if bits > 8 else None, dtype)
        ops.linear_packed(empty(tokens, 5120, dtype=dtype), weight, None, wide, None, 64)
    ops.unpack(weight, empty(64, 5120, dtype=dtype))
    batch = Batch(*[indices] * 8, decodes=2, longest=2)
    for dtype, kv_dtype, size in [
        (torch.bfloat16, torch.bfloat16, 128),
        (torch.bfloat16, torch.uint8, 128),
        (torch.float16, torch.float16, 64),
        (torch.bfloat16, torch.bfloat16, 256),
        (torch.float32, torch.float32, 128),
    ]:
        qkv, kv = empty(4, 56 * size, dtype=dtype), empty(1, 2, 8, 16, size, dtype=kv_dtype)
        ops.rotate_and_store(qkv, wide, empty(2 * size, dtype=dtype), 1e-6, indices, kv)
        ops.attend(qkv, kv, batch, None, empty(4, 40 * size, dtype=dtype))
    ops.forbid(empty(4, 152064, dtype=torch.float32), indices, empty(4, 4753, dtype=torch.int32))
    ops.sample(empty(4, 152064, dtype=torch.float32), Draws(wide, indices, filtered=True))


def main(capability):
    shared_bytes = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        shared_bytes[kernel.name] = max(kernel.metadata.shared, shared_bytes.get(kernel.name, 0))

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = compile_only
    launch_everything(FusedOps(multiprocessors=36))
    print(json.dumps({"kernels": launched_kernels(), "shared_bytes": shared_bytes}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
