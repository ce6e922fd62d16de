"""The product of raw weights."""

from typing import Any

import torch
from numba import types

from engine.core.formats.packed import BAND_ROWS
from engine.device.cpu_experts import simd
from engine.device.cpu_experts.products.base import FLOAT_BYTES, PREFETCH_BYTES, compile_product
from engine.device.cpu_experts.simd import CACHE_LINE_BYTES, Vector
from engine.device.cpu_experts.system import inlined

_LANES = 16
_Words = Vector(types.int32, _LANES)
_Halves = Vector(types.uint16, _LANES)


@inlined
def _load_float32(address):
    return simd.as_floats(simd.load(_Words, address))


@inlined
def _load_float16(address):
    return simd.as_floats(simd.load(_Halves, address))


@inlined
def _load_bfloat16(address):
    return simd.as_floats(simd.convert(types.int32, simd.load(_Halves, address)) << 16)


_LOADERS = {torch.float32: _load_float32, torch.float16: _load_float16, torch.bfloat16: _load_bfloat16}


def raw_product(dtype: torch.dtype, num_inputs: int) -> Any:
    load_weights = _LOADERS[dtype]
    item_bytes = dtype.itemsize
    line_columns = CACHE_LINE_BYTES // item_bytes
    Sums = Vector(types.float32, _LANES, num_inputs)

    def product(matrix, expert, first_row, x, x_stride, out):
        band = matrix.planes[0] + expert * matrix.plane_strides[0] + first_row * matrix.row_bytes[0]
        for row in range(BAND_ROWS):
            weights = band + row * matrix.row_bytes[0]
            sums = simd.zeros(Sums)
            for start in range(0, matrix.num_columns, line_columns):
                simd.prefetch(weights + start * item_bytes + PREFETCH_BYTES)
                # Summing each line on its own keeps the chain of additions short.
                line_sums = simd.zeros(Sums)
                for offset in range(0, line_columns, _LANES):
                    column = start + offset
                    inputs = simd.load_rows(Sums, x + column * FLOAT_BYTES, x_stride)
                    line_sums += inputs * load_weights(weights + column * item_bytes)
                sums += line_sums
            simd.store(out + row * num_inputs * FLOAT_BYTES, simd.row_sums(sums))

    return compile_product(product)
