"""Times the cell format's kernels on the matrices of one layer of Qwen3.5-27B, with synthetic weights.

Usage: python -m benchmarks.cell_kernels. It needs a GPU, and prints a table.

A draft product's time includes preparing its inputs and adding up its splits. Its rate is the bytes of
planes and scales that it reads, as a share of the rate at which a large copy reads and writes VRAM.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from benchmarks.markdown import table_row
from engine.core.formats.cells import CellFormat
from engine.core.sizes import GiB
from engine.device import probe
from engine.device.base import Device, seconds_between
from engine.device.cell_encoding import StoredValues
from engine.device.cells import Cells
from engine.device.discovery import describe, find_device, open_device
from engine.device.encoded import EncodedWeight
from engine.weights.formats.cells import encode

_SHAPES = ((34816, 5120), (5120, 17408), (16384, 5120), (5120, 6144))
_FORMAT = CellFormat("bfloat16", code_bits=8, index_bits=3.5)
_TOKEN_COUNTS = (1, 8, 16, 32, 64)
_DRAFT_BITS = (3, 4, 6)
_REPEATS = 20


def synthetic_cells(device: Device, rows: int, columns: int) -> Cells:
    values = torch.randn(rows, columns, dtype=torch.bfloat16, device=device.where) * 0.02
    planes = [
        values.new_empty((rows, nbytes // 4), dtype=torch.int32)
        for nbytes in _FORMAT.plane_row_bytes(columns)
    ]
    buffers = _FORMAT.metadata_buffers(rows, columns)
    metadata = [values.new_empty(buffer.shape, dtype=getattr(torch, buffer.dtype)) for buffer in buffers]
    weight = Cells(_FORMAT, tuple(planes), *metadata)
    column_scales = torch.ones(columns, device=device.where)
    index_words = encode(device.ops, StoredValues.from_floats(values, "bfloat16"), column_scales, out=weight)
    assert index_words is not None
    return weight


def time_s(device: Device, work: Callable[[], None]) -> float:
    """Returns the time of the work, replayed as a CUDA graph."""
    work()
    replay = device.capture(work)
    replay()
    start_event = device.record_event()
    for _ in range(_REPEATS):
        replay()
    end_event = device.record_event()
    end_event.synchronize()
    device.forget_captures()
    return seconds_between(start_event, end_event) / _REPEATS


def products_time_s(device: Device, weights: Sequence[EncodedWeight], num_tokens: int) -> float:
    """Returns the time to multiply so many tokens by each of the weights in turn."""
    inputs = []
    outputs = []
    for weight in weights:
        rows, columns = weight.shape
        x = torch.randn(num_tokens, columns, dtype=torch.bfloat16, device=device.where)
        inputs.append(x)
        outputs.append(x.new_empty(num_tokens, rows))

    def multiply() -> None:
        for x, weight, out in zip(inputs, weights, outputs, strict=True):
            device.ops.linear_encoded(x, weight, None, out, scratch=x, matmul_rows=0)

    return time_s(device, multiply)


def draft_bytes_per_s(device: Device, weights: list[Cells], bits: int, num_tokens: int) -> float:
    draft_format = CellFormat("bfloat16", bits)
    drafts = [replace(weight, cell_format=draft_format, planes=weight.planes[:bits]) for weight in weights]
    nbytes = sum(
        rows * columns * bits / 8 + draft_format.scale_bytes(rows, columns) for rows, columns in _SHAPES
    )
    return nbytes / products_time_s(device, drafts, num_tokens)


def main() -> None:
    where = find_device("cuda")
    hardware = describe(where)
    device = open_device(where, hardware)
    copy_bytes_per_s = probe.vram_bytes_per_s(device, 16 * GiB)
    print(f"{hardware.name}: a copy moves {copy_bytes_per_s / 1e9:.0f} GB/s.")

    with device.active():
        weights = [synthetic_cells(device, rows, columns) for rows, columns in _SHAPES]
        print(table_row(["Bits", *(f"{count} tokens" for count in _TOKEN_COUNTS)]))
        for bits in _DRAFT_BITS:
            rates = [draft_bytes_per_s(device, weights, bits, count) for count in _TOKEN_COUNTS]
            print(table_row([str(bits), *(f"{rate / copy_bytes_per_s:.0%}" for rate in rates)]))

        weight = weights[-1]
        out = torch.empty(weight.shape, dtype=torch.bfloat16, device=where)
        rebuild_s = time_s(device, lambda: device.ops.unpack(weight, out))
    print(f"The rebuild writes {out.numel() / rebuild_s / 1e9:.0f} G weights/s.")


if __name__ == "__main__":
    main()
