"""The product of packed weights. `engine.device.packed` describes their layout."""

from typing import Any

import torch
from numba import types

from engine.core.formats.packed import BAND_ROWS, FLOAT16_CODE_BITS, PLANE_BITS
from engine.device.cpu_experts import simd
from engine.device.cpu_experts.products.base import FLOAT_BYTES, compile_product
from engine.device.cpu_experts.simd import REGISTER_BYTES, Vector
from engine.device.cpu_experts.system import inlined

_NUM_SLOTS = 16
_LOW_BYTE = 0xFF
_HIGH_BYTE = 0xFF00
_WITHOUT_TOP_EXPONENT_BIT = 0xBFFF
_OneWord = Vector(types.int32, 1)


def packed_product(code_bits: int, group_columns: int, escape_dtype: torch.dtype, num_inputs: int) -> Any:
    group_lanes = group_columns // _NUM_SLOTS
    lanes = min(group_lanes, REGISTER_BYTES // 2)
    strip_row_bytes = 2 * group_lanes
    strip_bytes = BAND_ROWS * strip_row_bytes
    has_long_codes = code_bits == FLOAT16_CODE_BITS
    has_bfloat_escapes = escape_dtype == torch.bfloat16
    Words = Vector(types.int16, lanes)
    Sums = Vector(types.float32, lanes, num_inputs)
    Totals = Vector(types.float32, num_inputs)
    OneColumn = Vector(types.float32, 1, num_inputs)
    OneHalf = Vector(types.int16, 1)

    @inlined(Words(*[types.int64] * 6))
    def field(plane, group, offset, slot_pair, bits, bits_above):
        """Returns a plane's bits of two slots, each at its place in a byte of their codes."""
        strip, bits_before = divmod(slot_pair * bits, 8)
        address = plane + (group * bits + strip) * strip_bytes + offset
        if bits_before == 0:
            # A plane's next group follows at once, and so does its next band.
            simd.prefetch(address + bits * strip_bytes)
        words = simd.load(Words, address)
        left_shift = bits_before - bits_above
        words = words << left_shift if left_shift >= 0 else words >> -left_shift
        mask = ((1 << bits) - 1) << (8 - bits_above - bits)
        return words & (mask << 8 | mask)

    @inlined
    def scaled_weights(codes):
        return simd.as_floats((codes >> 1) & _WITHOUT_TOP_EXPONENT_BIT)

    @inlined(Sums(Sums, types.UniTuple(types.int64, len(PLANE_BITS)), *[types.int64] * 5))
    def add_slots(sums, planes, group, offset, slot_pair, x, x_stride):
        """Adds the products of an even slot and the next."""
        top = field(planes[0], group, offset, slot_pair, 4, 0)
        top |= field(planes[1], group, offset, slot_pair, 2, 4)
        top |= field(planes[2], group, offset, slot_pair, 1, 6)
        top |= field(planes[3], group, offset, slot_pair, 1, 7)
        bottom = field(planes[4], group, offset, slot_pair, 4, 0)
        if has_long_codes:
            bottom |= field(planes[5], group, offset, slot_pair, 2, 4)
            bottom |= field(planes[6], group, offset, slot_pair, 1, 6)
        even = scaled_weights(top << 8 | bottom & _LOW_BYTE)
        odd = scaled_weights(top & _HIGH_BYTE | (bottom >> 8) & _LOW_BYTE)

        even_x = x + 2 * slot_pair * group_lanes * FLOAT_BYTES
        odd_x = even_x + group_lanes * FLOAT_BYTES
        sums += simd.load_rows(Sums, even_x, x_stride) * even
        return sums + simd.load_rows(Sums, odd_x, x_stride) * odd

    @inlined
    def scale_and_add_escapes(matrix, row, sums, x, x_stride):
        entry = matrix.row_index + row * 4
        totals = sums * simd.as_floats(simd.load(_OneWord, entry) << 23 & 0x7F800000)
        for index in range(simd.load(types.int32, entry) >> 8, simd.load(types.int32, entry + 4) >> 8):
            escape = matrix.escapes + index * 4
            if has_bfloat_escapes:
                weight = simd.as_floats(simd.load(_OneWord, escape) & 0xFFFF0000)
            else:
                weight = simd.as_floats(simd.load(OneHalf, escape + 2))
            column = simd.load(types.uint16, escape)
            totals += simd.row_sums(simd.load_rows(OneColumn, x + column * FLOAT_BYTES, x_stride) * weight)
        return totals

    def product(matrix, expert, first_row, x, x_stride, out):
        starts = matrix.planes
        strides = matrix.plane_strides
        planes = (
            starts[0] + expert * strides[0],
            starts[1] + expert * strides[1],
            starts[2] + expert * strides[2],
            starts[3] + expert * strides[3],
            starts[4] + expert * strides[4],
            starts[5] + expert * strides[5],
            starts[6] + expert * strides[6],
        )
        num_groups = matrix.num_columns // group_columns
        first_group = first_row // BAND_ROWS * num_groups
        first_entry = expert * matrix.num_rows + first_row
        simd.prefetch(matrix.row_index + (first_entry + BAND_ROWS) * 4)
        simd.prefetch(matrix.escapes + (simd.load(types.int32, matrix.row_index + first_entry * 4) >> 8) * 4)

        # The groups are the outer loop, so that each plane is read from front to back.
        for group in range(first_group, first_group + num_groups):
            group_x = x + (group - first_group) * group_columns * FLOAT_BYTES
            for row in range(BAND_ROWS):
                sums = simd.zeros(Sums)
                for lane in range(0, group_lanes, lanes):
                    offset = row * strip_row_bytes + 2 * lane
                    lane_x = group_x + lane * FLOAT_BYTES
                    # Written out, these have constant shifts. LLVM would not unroll so long a loop.
                    sums = add_slots(sums, planes, group, offset, 0, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 1, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 2, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 3, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 4, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 5, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 6, lane_x, x_stride)
                    sums = add_slots(sums, planes, group, offset, 7, lane_x, x_stride)
                row_out = out + row * num_inputs * FLOAT_BYTES
                totals = simd.row_sums(sums)
                if group > first_group:
                    totals += simd.load(Totals, row_out)
                simd.store(row_out, totals)

        for row in range(BAND_ROWS):
            row_out = out + row * num_inputs * FLOAT_BYTES
            unscaled = simd.load(Totals, row_out)
            simd.store(row_out, scale_and_add_escapes(matrix, first_entry + row, unscaled, x, x_stride))

    return compile_product(product)
