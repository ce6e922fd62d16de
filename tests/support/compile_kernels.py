"""Compiles the kernels for a GPU that is not here, with the arguments that the ops really pass.

Usage: python -m tests.support.compile_kernels CAPABILITY. Prints each kernel's shared memory as JSON.

Compiling takes minutes, so `compiled_kernels.json` records each variant that has compiled, under a hash
of all that its binary depends on. Only the others are compiled. After changing a kernel or Triton's
version, `python -m tests.support.compile_kernels record` brings that file up to date.
"""

import hashlib
import json
import pkgutil
import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import triton

from engine.core.formats.cells import CellFormat
from engine.core.formats.packed import PackedFormat
from engine.core.formats.quantised import BLOCK_SCALED_GROUPS, GROUP_COLUMNS, QuantScheme
from engine.core.input_sizes import TREE_FIELDS
from engine.core.plan import NUM_CANDIDATES
from engine.core.spec import ClampedSwiGLU, GatedDeltaConfig, QueryScaling
from engine.core.state import StateLayout
from engine.device import kernels
from engine.device.batch import Batch, Penalties, SamplingMetadata, Trees
from engine.device.cell_encoding import StoredValues
from engine.device.cells import Cells
from engine.device.delta import DeltaLayer, TreeStates
from engine.device.dry_run import recording_launches
from engine.device.experts import ExpertMatrices, Routing
from engine.device.fused import FusedOps
from engine.device.mailbox import Mailbox
from engine.device.packed import Packed
from engine.device.quantised import Quantised
from engine.device.slot_table import ExpertSlotTable, Paths
from engine.planning.presets import preset

CAPABILITIES = (86, 89, 120)
RECORD = Path(__file__).with_name("compiled_kernels.json")


def launched_kernels():
    """The names of the functions that some op launches as `name[grid](...)`."""
    modules = [
        import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    ]
    sources = "".join(Path(module.__file__).read_text() for module in modules)
    return sorted(set(re.findall(r"^\s+(_\w+)\[", sources, re.MULTILINE)))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def batch_of_trees():
    rows = empty(4, TREE_FIELDS + 80, dtype=torch.int32)
    trees = Trees(
        rows[:, : TREE_FIELDS - 1], rows[:, TREE_FIELDS - 1], rows[:, TREE_FIELDS:].view(torch.uint8)
    )
    return Batch(*[empty(4, dtype=torch.int32)] * 8, num_decodes=4, max_query_length=1, trees=trees)


def launch_for_cells(ops):
    def cells(cell_format, columns):
        planes = [
            empty(64, nbytes // 4, dtype=torch.int32) for nbytes in cell_format.plane_row_bytes(columns)
        ]
        buffers = cell_format.metadata_buffers(64, columns)
        metadata = [empty(*buffer.shape, dtype=getattr(torch, buffer.dtype)) for buffer in buffers]
        return Cells(cell_format, tuple(planes), *metadata)

    for tokens, bits, columns in [(1, 4, 5120), (16, 3, 2880), (64, 6, 5120)]:
        weight = cells(CellFormat("bfloat16", bits), columns)
        ops.linear_encoded(empty(tokens, columns), weight, None, empty(tokens, 64), None, 64)
    for cell_format in (CellFormat("bfloat16", 8, 3.4), CellFormat("fp8", 5, 2.8, 128)):
        weight = cells(cell_format, 5120)
        ops.unpack(weight, empty(64, 5120))
        values = StoredValues(empty(64, 5120, dtype=torch.int16), weight.value_scales)
        codes = ops.find_cells(values, cell_format, weight.column_scales)
        ops.write_indexes(
            values, cell_format, weight.column_scales, codes, weight.index_starts, weight.planes[-1]
        )


def launch_for_hybrids(ops):
    indices, floats = empty(4, 5, dtype=torch.int32), empty(128, dtype=torch.float32)
    ops.gated_rms_norm(empty(4, 6144), empty(4, 6144), floats, 1e-6)
    layout = StateLayout(GatedDeltaConfig(16, 48, 128, 128, 4), "bfloat16", 48, 2**20)
    tree_states = TreeStates(*[empty(4, 128)] * 3, floats)
    layer = DeltaLayer(empty(1, 2**20, dtype=torch.uint8), layout, 0, floats, floats, tree_states)
    ops.gated_delta_trees(empty(4, layout.replay_columns), layer, batch_of_trees(), empty(4, 6144))
    ops.gated_delta_rule(
        empty(4, layout.replay_columns), layer, Batch(*[indices] * 8, 2, 2, indices), empty(4, 6144)
    )


def quantised(kind, *shape):
    scheme = QuantScheme(kind, (GROUP_COLUMNS | BLOCK_SCALED_GROUPS)[kind])
    return Quantised(empty(*shape, scheme.row_bytes(2048), dtype=torch.uint8), scheme, 2048)


def launch_for_quantised(ops):
    for kind, tokens in [("int4", 1), ("nvfp4", 1), ("int4", 8), ("mxfp4", 16), ("fp8", 64)]:
        ops.linear_encoded(empty(tokens, 2048), quantised(kind, 64), None, empty(tokens, 64), None, 64)
    ops.unpack(quantised("int8", 64), empty(64, 2048))


def launch_for_experts(ops):
    def integers(*shape):
        return empty(*shape, dtype=torch.int32)

    planes = tuple(
        empty(2, 64, 2048 * width // 16, dtype=torch.int16) for width in PackedFormat(12).plane_bits
    )
    packed = Packed(planes, integers(4), integers(4), torch.bfloat16)
    for tokens, slots in [
        (1, packed),
        (256, packed),
        (256, quantised("int8", 2, 64)),
        (1, quantised("mxfp4", 2, 64)),
        (1, empty(2, 64, 2048)),
    ]:
        shares = empty(tokens, 8, dtype=torch.float32)
        routing = Routing(integers(tokens, 8), shares, integers(128), integers(128, 256))
        matrices = ExpertMatrices(slots, integers(128))
        ops.linear_experts(empty(tokens, 2048), matrices, routing, empty(tokens * 8, 64))
    ops.route(empty(1, 128, dtype=torch.float32), integers(1), True, routing)
    ops.simulate_routing(empty(1, 128, dtype=torch.float32), integers(1), integers(1), 0)
    floats = empty(48, 128, dtype=torch.float32)
    counters = empty(5, dtype=torch.int64)
    table = ExpertSlotTable(
        integers(48, 128), integers(1500), floats, counters, integers(129), integers(64, 2), floats
    )
    for pair_counts in (routing.pair_counts, None):
        ops.assign_slots(table, 0, pair_counts, 0.5, Paths.LINK)
    ops.fetch_experts(table, 0, *[empty(2, 2**20, dtype=torch.uint8)] * 2)
    mailbox = Mailbox(integers(32), integers(2040), floats, floats, counters, timeout_s=10)
    ops.post_cpu_job(mailbox, 0, empty(1, 2048), routing, integers(128))
    ops.receive_cpu_outputs(mailbox, routing, integers(128), empty(8, 2048))
    ops.combine_experts(empty(8, 2048), routing, None, empty(1, 2048, dtype=torch.float32))


def launch_for_dense(ops):
    indices, wide = empty(4, dtype=torch.int32), empty(4, 5120, dtype=torch.float32)
    ops.copy_mapped(indices, indices)
    ops.gather_rows(empty(4, 5120), indices, wide)
    ops.copy_rows(wide, wide)
    ops.add_rms_norm(wide, wide, empty(5120), 1e-6, empty(4, 5120))
    ops.act_and_mul(empty(4, 2 * 13824), "silu")
    ops.act_and_mul(empty(4, 2 * 13824), "gelu")
    for tokens in (1, 16, 32):
        for columns in (5120, 13824):
            ops.linear(empty(tokens, columns), empty(5120, columns), empty(5120), empty(tokens, 5120))
    for tokens, bits, dtype in [
        (1, 12, torch.bfloat16),
        (1, 7, torch.bfloat16),
        (8, 8, torch.bfloat16),
        (16, 8, torch.bfloat16),
        (32, 8, torch.bfloat16),
        (16, 15, torch.float16),
        (64, 15, torch.float16),
    ]:
        planes = tuple(
            empty(64, 5120 * width // 16, dtype=torch.int16) for width in PackedFormat(bits).plane_bits
        )
        weight = Packed(planes, indices, indices if bits > 8 else None, dtype)
        out = empty(tokens, 64, dtype=torch.float32)
        ops.linear_encoded(empty(tokens, 5120, dtype=dtype), weight, None, out, None, 64)
    ops.unpack(weight, empty(64, 5120, dtype=dtype))
    batch = Batch(*[indices] * 8, num_decodes=2, max_query_length=2)
    for dtype, kv_dtype, size in [
        (torch.bfloat16, torch.bfloat16, 128),
        (torch.bfloat16, torch.uint8, 128),
        (torch.float16, torch.float16, 64),
        (torch.bfloat16, torch.bfloat16, 256),
        (torch.float32, torch.float32, 128),
    ]:
        qkv, kv = empty(4, 56 * size, dtype=dtype), empty(1, 2, 8, 16, size, dtype=kv_dtype)
        ops.rope_and_cache(
            qkv, empty(4, 2, 32, dtype=torch.float32), empty(2 * size, dtype=dtype), 1e-6, indices, kv
        )
        ops.attend(qkv, kv, batch, None, 0.1, empty(4, 40 * size, dtype=dtype))
        ops.attend(qkv, kv, batch_of_trees(), None, 0.1, empty(4, 40 * size, dtype=dtype))
    ops.apply_grammar_mask(empty(4, 152064, dtype=torch.float32), indices, empty(4, 4753, dtype=torch.int32))
    logits = empty(4, 152064, dtype=torch.float32)
    penalties = Penalties(indices, indices, wide, empty(4, 2, dtype=torch.int32), max_entries=9)
    ops.undo_penalties(logits, penalties, ops.apply_penalties(logits, penalties))
    for count in (1, NUM_CANDIDATES):
        ops.best_tokens(logits, SamplingMetadata(wide, indices, has_filters=True), count)


def launch_for_gpt_oss(ops):
    ops.act_and_mul(empty(4, 2 * 2880), ClampedSwiGLU(alpha=1.702, limit=7.0))
    batch = Batch(*[empty(4, dtype=torch.int32)] * 8, num_decodes=2, max_query_length=2)
    ops.attend(empty(4, 80 * 64), empty(1, 2, 8, 16, 64), batch, 128, 0.1, empty(4, 64 * 64), empty(64))


def launch_for_gemma4(ops):
    indices = empty(4, dtype=torch.int32)
    wide = empty(4, 2816, dtype=torch.float32)
    ops.add_rms_norm(wide, wide, empty(3 * 2816), 1e-6, empty(3 * 4, 2816), empty(2816), 1.0, empty(1))
    ops.soft_cap(wide, 30.0)
    routing = Routing(
        empty(4, 8, dtype=torch.int32), wide, empty(128, dtype=torch.int32), empty(128, 4, dtype=torch.int32)
    )
    ops.route(wide, indices, True, routing, 0.02, empty(128))
    ops.combine_experts(empty(32, 2816), routing, None, wide, empty(2 * 2816), 1e-6)

    batch = Batch(*[indices] * 8, num_decodes=2, max_query_length=2)
    for dtype, kv_dtype in [
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.uint8),
        (torch.float32, torch.float32),
    ]:
        qkv = empty(4, 20 * 512, dtype=dtype)
        kv = empty(1, 2, 2, 16, 512, dtype=kv_dtype)
        rotations = empty(4, 2, 256, dtype=torch.float32)
        norms = empty(2 * 512, dtype=dtype)
        ops.rope_and_cache(qkv, rotations, norms, 1e-6, indices, kv, True, QueryScaling(0.1, 8192), indices)
        for each in (batch, batch_of_trees()):
            ops.attend(qkv, kv, each, None, 1.0, empty(4, 16 * 512, dtype=dtype))


def variant_hash(source, target, options):
    """Triton's hash of the source covers the kernel, all that it calls, its constants and its signature."""
    # The other options are paths and defaults that come with Triton.
    chosen = {name: options[name] for name in ("num_warps", "num_stages", "launch_pdl")}
    inputs = (triton.__version__, source.hash(), target.arch, chosen)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def shared_bytes_of(kernel):
    compiled = triton.compile(kernel.source, target=kernel.target, options=kernel.options)
    assert f"sm_{kernel.target.arch}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


def main(capability):
    with recording_launches(replace(preset("rtx-5060-ti"), compute_capability=capability)) as launches:
        for launch in (
            launch_for_dense,
            launch_for_cells,
            launch_for_hybrids,
            launch_for_quantised,
            launch_for_experts,
            launch_for_gpt_oss,
            launch_for_gemma4,
        ):
            launch(FusedOps(multiprocessors=36))

    recorded = json.loads(RECORD.read_text())
    variants = {}
    shared_bytes = {}
    for kernel in launches:
        key = variant_hash(*kernel)
        variants[key] = recorded[key] if key in recorded else shared_bytes_of(kernel)
        name = kernel.source.name
        shared_bytes[name] = max(variants[key], shared_bytes.get(name, 0))
    print(json.dumps({"kernels": launched_kernels(), "shared_bytes": shared_bytes, "variants": variants}))


def record():
    variants = {}
    for capability in CAPABILITIES:
        output = subprocess.check_output([sys.executable, "-m", __spec__.name, str(capability)])
        variants |= json.loads(output)["variants"]
    RECORD.write_text(json.dumps(variants, indent=0, sort_keys=True) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record()
    else:
        main(int(sys.argv[1]))
