"""Times the quantised formats' matmuls on the matrices of Qwen2.5-14B, with synthetic weights.

Usage: python -m benchmarks.quantised_kernels. It needs a GPU, and prints a table.

A rate is the bytes of codes and scales that are read, as a share of the rate at which a large copy reads
and writes VRAM.
"""

import torch

from benchmarks.cell_kernels import products_time_s
from benchmarks.markdown import table_row
from engine.core.formats.quantised import QuantScheme
from engine.core.sizes import GiB
from engine.device import probe
from engine.device.base import Device
from engine.device.discovery import describe, find_device, open_device
from engine.device.quantised import Quantised, quantise

# Four layers are several times larger than the L2 cache.
_SHAPES = ((7168, 5120), (5120, 5120), (27648, 5120), (5120, 13824)) * 4
_SCHEMES = (
    QuantScheme("int4", 128),
    QuantScheme("int4", 64),
    QuantScheme("int4", 32),
    QuantScheme("mxfp4", 32),
    QuantScheme("nvfp4", 16),
    QuantScheme("int8", 128),
    QuantScheme("fp8", 128),
    QuantScheme("mxfp8", 32),
)
_TOKEN_COUNTS = (1, 8, 32)
_DISTINCT_ROWS = 1024


def synthetic_matrix(device: Device, scheme: QuantScheme, rows: int, columns: int) -> Quantised:
    values = torch.randn(_DISTINCT_ROWS, columns, device=device.where) * 0.02
    data = quantise(values, scheme).to_bytes(scheme).repeat(rows // _DISTINCT_ROWS, 1)
    return Quantised(data, scheme, columns, matrix_rows=rows)


def main() -> None:
    where = find_device("cuda")
    hardware = describe(where)
    device = open_device(where, hardware)
    copy_bytes_per_s = probe.vram_bytes_per_s(device, 16 * GiB)
    print(f"{hardware.name}: a copy moves {copy_bytes_per_s / 1e9:.0f} GB/s.")

    print(table_row(["Format", "Group", *(f"{count} tokens" for count in _TOKEN_COUNTS)]))
    with device.active():
        for scheme in _SCHEMES:
            weights = [synthetic_matrix(device, scheme, rows, columns) for rows, columns in _SHAPES]
            nbytes = sum(weight.data.nbytes for weight in weights)
            cells = [scheme.kind, str(scheme.group)]
            for num_tokens in _TOKEN_COUNTS:
                bytes_per_s = nbytes / products_time_s(device, weights, num_tokens)
                cells.append(f"{bytes_per_s / copy_bytes_per_s:.0%}")
            print(table_row(cells))


if __name__ == "__main__":
    main()
