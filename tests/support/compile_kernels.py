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
from engine.core.quantisation import GROUP_COLUMNS, QuantScheme
from engine.core.spec import GatedDeltaConfig
from engine.core.state import StateLayout
from engine.device import kernels
from engine.device.batch import Batch, SamplingMetadata
from engine.device.delta import DeltaLayer
from engine.device.experts import ExpertMatrices, ExpertSlotTable, Routing
from engine.device.fused import FusedOps
from engine.device.packed import Packed
from engine.device.quantised import Quantised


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


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launch_for_hybrids(ops):
    indices, floats = empty(4, 5, dtype=torch.int32), empty(128, dtype=torch.float32)
    ops.norm_and_gate(empty(4, 6144), empty(4, 6144), floats, 1e-6)
    layout = StateLayout(GatedDeltaConfig(16, 48, 128, 128, 4), "bfloat16", 48, 2**20)
    layer = DeltaLayer(empty(1, 2**20, dtype=torch.uint8), layout, 0, floats, floats)
    ops.gated_delta_rule(
        empty(4, layout.replay_columns), layer, Batch(*[indices] * 8, 2, 2, indices), empty(4, 6144)
    )


def quantised(kind, *shape):
    scheme = QuantScheme(kind, GROUP_COLUMNS[kind])
    return Quantised(empty(*shape, scheme.row_bytes(2048), dtype=torch.uint8), scheme, 2048)


def launch_for_quantised(ops):
    for kind, tokens in [("int4", 1), ("fp8", 64)]:
        ops.linear_packed(empty(tokens, 2048), quantised(kind, 64), None, empty(tokens, 64), None, 64)
    ops.unpack(quantised("int8", 64), empty(64, 2048))


def launch_for_experts(ops):
    def integers(*shape):
        return empty(*shape, dtype=torch.int32)

    planes = tuple(empty(2, 64, 2048 * width // 16, dtype=torch.int16) for width in widths_of(12))
    packed = Packed(planes, integers(4), integers(4), torch.bfloat16)
    for tokens, slots in [
        (1, packed),
        (256, packed),
        (256, quantised("int8", 2, 64)),
        (1, empty(2, 64, 2048)),
    ]:
        shares = empty(tokens, 8, dtype=torch.float32)
        routing = Routing(integers(tokens, 8), shares, integers(128), integers(128, 256))
        matrices = ExpertMatrices(slots, integers(128))
        ops.linear_experts(empty(tokens, 2048), matrices, routing, empty(tokens * 8, 64))
    ops.route(empty(1, 128, dtype=torch.float32), integers(1), True, routing)
    stamps = empty(1500, dtype=torch.int64)
    ops.admit(
        ExpertSlotTable(integers(48, 128), integers(1500), stamps, stamps, integers(129)),
        0,
        routing.counts,
        False,
    )
    ops.fetch(*[empty(2, 2**20, dtype=torch.uint8)] * 2, integers(128), integers(129))
    ops.combine(empty(8, 2048), routing, None, empty(1, 2048, dtype=torch.float32))


def launch_for_dense(ops):
    indices, wide = empty(4, dtype=torch.int32), empty(4, 5120, dtype=torch.float32)
    ops.move(indices, indices)
    ops.gather_rows(empty(4, 5120), indices, wide)
    ops.add_norm(wide, wide, empty(5120), 1e-6, empty(4, 5120))
    ops.gate(empty(4, 2 * 13824), "silu")
    ops.gate(empty(4, 2 * 13824), "gelu")
    for tokens in (1, 16):
        for rows in (5120, 27648):
            ops.linear(empty(tokens, 5120), empty(rows, 5120), empty(rows), empty(tokens, rows))
    for tokens, bits, dtype in [
        (1, 12, torch.bfloat16),
        (1, 7, torch.bfloat16),
        (8, 8, torch.bfloat16),
        (16, 8, torch.bfloat16),
        (32, 8, torch.bfloat16),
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
        ops.rotate_and_store(
            qkv, empty(4, 2, 32, dtype=torch.float32), empty(2 * size, dtype=dtype), 1e-6, indices, kv
        )
        ops.attend(qkv, kv, batch, None, 0.1, empty(4, 40 * size, dtype=dtype))
    ops.apply_grammar_mask(empty(4, 152064, dtype=torch.float32), indices, empty(4, 4753, dtype=torch.int32))
    ops.sample(empty(4, 152064, dtype=torch.float32), SamplingMetadata(wide, indices, filtered=True))


def main(capability):
    shared_bytes = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        shared_bytes[kernel.name] = max(kernel.metadata.shared, shared_bytes.get(kernel.name, 0))

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = compile_only
    for launch in (launch_for_dense, launch_for_hybrids, launch_for_quantised, launch_for_experts):
        launch(FusedOps(multiprocessors=36))
    print(json.dumps({"kernels": launched_kernels(), "shared_bytes": shared_bytes}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
