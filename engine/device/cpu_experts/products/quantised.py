"""The products of quantised weights. `engine.device.quantised` describes their layout."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from engine.core.formats.packed import BAND_ROWS
from engine.core.formats.quantised import QuantScheme
from engine.device.cpu_experts import simd
from engine.device.cpu_experts.products.base import FLOAT_BYTES, PREFETCH_BYTES, compile_product
from engine.device.cpu_experts.simd import REGISTER_BYTES, Vector
from engine.device.cpu_experts.system import inlined
from engine.device.quantised import ZERO_POINT_MASK

_LANES = REGISTER_BYTES // FLOAT_BYTES
_Words = Vector(types.int32, _LANES)
_SignedBytes = Vector(types.int8, _LANES)
_UnsignedBytes = Vector(types.uint8, _LANES)

# The columns whose codes a 32-bit word holds, from its low bits up.
_COLUMNS_IN_WORD = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
# A step reads a register of 4-bit codes, or the smallest group of 8-bit ones.
_STEP_COLUMNS = {4: 8 * _LANES, 8: 32}
# A float16 that holds the bits of an e4m3 is this many times too small.
_E4M3_IN_FLOAT16 = 256.0


def input_order(scheme: QuantScheme, num_columns: int) -> NDArray[np.int32]:
    """Returns the columns in the order in which the product decodes them.

    If the steps do not divide a row, the last one overlaps the one before, and has -1 for what it repeats.
    """
    step_columns = _STEP_COLUMNS[scheme.bits]
    columns = np.arange(num_columns, dtype=np.int32)
    last_step = num_columns // step_columns * step_columns
    columns = np.insert(columns, last_step, [-1] * (-num_columns % step_columns))
    by_word = columns.reshape(-1, 32 // scheme.bits)[:, _COLUMNS_IN_WORD[scheme.bits]]
    if scheme.bits == 8:
        return by_word.flatten()
    # Each shift of a register gives one column of every word.
    return by_word.reshape(-1, _LANES, 8).transpose(0, 2, 1).flatten()


@inlined
def _e4m3_values_over_256(codes):
    return simd.as_floats(simd.convert(types.int16, codes) << 7 & 0xBF80)


def _scale_loader(scheme: QuantScheme) -> Any:
    """Returns a function that gives each lane's scale and zero point, in the step that starts at a column."""
    kind = scheme.kind
    group = scheme.group
    num_scales = max(_STEP_COLUMNS[scheme.bits] // group, 1)
    lanes_per_scale = _LANES // num_scales
    ScaleWords = Vector(types.int32, num_scales)
    ScaleBytes = Vector(types.int8, num_scales)

    @inlined
    def load_words(scales, column):
        return simd.repeat(simd.load(ScaleWords, scales + column // group * 4), lanes_per_scale)

    @inlined
    def load_bytes(scales, column):
        return simd.repeat(simd.load(ScaleBytes, scales + column // group), lanes_per_scale)

    def integer_scales(scales, column):
        words = load_words(scales, column)
        return simd.as_floats(words & ~ZERO_POINT_MASK), words & ZERO_POINT_MASK

    def float_scales(scales, column):
        return simd.as_floats(load_words(scales, column)), None

    def e8m0_scales(scales, column):
        return simd.as_floats((simd.convert(types.int32, load_bytes(scales, column)) & 0xFF) << 23), None

    def e4m3_scales(scales, column):
        return _e4m3_values_over_256(load_bytes(scales, column)), None

    if kind in ("int4", "int8"):
        return inlined(integer_scales)
    if kind in ("mxfp4", "mxfp8"):
        return inlined(e8m0_scales)
    return inlined(float_scales if kind == "fp8" else e4m3_scales)


# Each of these returns a step's next `_LANES` weights, without their scales.


@inlined
def _decode_int4(codes, part, zero_points):
    return simd.convert(types.float32, (simd.load(_Words, codes) >> 4 * part & 0xF) - zero_points)


@inlined
def _decode_e2m1(codes, part, zero_points):
    return simd.e2m1_values(simd.load(_Words, codes) >> 4 * part)


@inlined
def _decode_int8(codes, part, zero_points):
    integers = simd.convert(types.int32, simd.load(_UnsignedBytes, codes + part * _LANES))
    return simd.convert(types.float32, integers - zero_points)


@inlined
def _decode_e4m3(codes, part, zero_points):
    return _e4m3_values_over_256(simd.load(_SignedBytes, codes + part * _LANES))


_DECODERS = {
    "int4": _decode_int4,
    "mxfp4": _decode_e2m1,
    "nvfp4": _decode_e2m1,
    "int8": _decode_int8,
    "fp8": _decode_e4m3,
    "mxfp8": _decode_e4m3,
}


def quantised_product(scheme: QuantScheme, num_inputs: int) -> Any:
    bits = scheme.bits
    step_columns = _STEP_COLUMNS[bits]
    decode = _DECODERS[scheme.kind]
    load_scales = _scale_loader(scheme)
    has_tensor_scale = scheme.kind == "nvfp4"
    correction = _E4M3_IN_FLOAT16 if scheme.kind in ("fp8", "mxfp8", "nvfp4") else 1.0
    Sums = Vector(types.float32, _LANES, num_inputs)

    def product(matrix, expert, first_row, x, x_stride, out):
        num_columns = matrix.num_columns
        band = matrix.planes[0] + expert * matrix.plane_strides[0] + first_row * matrix.row_bytes[0]
        for row in range(BAND_ROWS):
            row_codes = band + row * matrix.row_bytes[0]
            row_scales = row_codes + num_columns * bits // 8
            row_scale = types.float32(correction)
            if has_tensor_scale:
                row_scale *= simd.load(types.float32, row_scales)
                row_scales += FLOAT_BYTES
            for line in range(row_scales, row_codes + matrix.row_bytes[0], simd.CACHE_LINE_BYTES):
                simd.prefetch(line + PREFETCH_BYTES)

            sums = simd.zeros(Sums)
            for position in range(0, num_columns, step_columns):
                column = min(position, num_columns - step_columns)
                codes = row_codes + column * bits // 8
                simd.prefetch(codes + PREFETCH_BYTES)
                scales, zero_points = load_scales(row_scales, column)
                step_sums = simd.zeros(Sums)
                for part in range(step_columns // _LANES):
                    inputs = simd.load_rows(Sums, x + (position + part * _LANES) * FLOAT_BYTES, x_stride)
                    step_sums += inputs * decode(codes, part, zero_points)
                sums += step_sums * scales
            simd.store(out + row * num_inputs * FLOAT_BYTES, simd.row_sums(sums) * row_scale)

    return compile_product(product)
