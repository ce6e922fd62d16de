"""Computes a task: one band of rows of one expert's matrix, for all its pairs.

A task of the first phase has a band of the gate's rows and the same band of `up`, and ends with the
activation. `index` is the expert's place in `Shared.experts`.
"""

import numpy as np
from numba import types

from engine.core.formats.packed import BAND_ROWS
from engine.device.cpu_experts import system
from engine.device.cpu_experts.products.base import BATCH_INPUTS, FLOAT_BYTES
from engine.device.cpu_experts.shared import GATE_UP, JOB_LAYER, PHASE
from engine.device.cpu_experts.simd import CACHE_LINE_BYTES, load, prefetch, store

_BAND_BYTES = BAND_ROWS * BATCH_INPUTS * FLOAT_BYTES


@system.inlined
def tasks_per_expert(shared, phase):
    results = shared.activations if phase == GATE_UP else shared.outputs
    return results.shape[1] // BAND_ROWS


@system.compiled
def order_inputs(shared, thread, index):
    """Call it before a thread's first task of an expert. A copy that all threads read is slower to write."""
    phase = shared.state[PHASE]
    matrix = shared.matrices[shared.state[JOB_LAYER], phase]
    order = matrix.input_order + shared.experts[index] * matrix.input_order_stride
    start = shared.pair_starts[index]
    for row in range(start, shared.pair_starts[index + 1]):
        token = shared.pairs[row] // shared.top_k
        inputs = shared.inputs[token] if phase == GATE_UP else shared.activations[row]
        source = types.int64(inputs.ctypes.data)
        target = types.int64(shared.ordered_inputs[thread, row - start].ctypes.data)
        for offset in range(0, inputs.nbytes, CACHE_LINE_BYTES):
            prefetch(source + offset)
        for position in range(matrix.num_positions):
            column = load(types.int32, order + position * 4)
            value = load(types.float32, source + column * FLOAT_BYTES) if column >= 0 else types.float32(0)
            store(target + position * FLOAT_BYTES, value)


@system.compiled
def run_task(shared, thread, index, band):
    phase = shared.state[PHASE]
    matrix = shared.matrices[shared.state[JOB_LAYER], phase]
    expert = types.int64(shared.experts[index])
    first_row = band * BAND_ROWS
    first_up_row = first_row + matrix.num_rows // 2
    results = system.stack_bytes(_BAND_BYTES)
    up_results = system.stack_bytes(_BAND_BYTES)

    first_pair = shared.pair_starts[index]
    end_pair = shared.pair_starts[index + 1]
    for start in range(first_pair, end_pair, BATCH_INPUTS):
        num_inputs = min(end_pair - start, BATCH_INPUTS)
        width = 1 if num_inputs == 1 else BATCH_INPUTS
        product = matrix.single_product if num_inputs == 1 else matrix.batch_product
        x = types.int64(shared.ordered_inputs[thread, start - first_pair].ctypes.data)
        x_stride = shared.ordered_inputs.strides[1]
        system.call(product, (matrix, expert, first_row, x, x_stride, results))
        if phase == GATE_UP:
            system.call(product, (matrix, expert, first_up_row, x, x_stride, up_results))

        for each in range(num_inputs):
            for row in range(BAND_ROWS):
                offset = (row * width + each) * FLOAT_BYTES
                value = load(types.float32, results + offset) + _bias(matrix, expert, first_row + row)
                if phase == GATE_UP:
                    up = load(types.float32, up_results + offset) + _bias(matrix, expert, first_up_row + row)
                    shared.activations[start + each, first_row + row] = _activate(value, up, shared.gating)
                else:
                    shared.outputs[shared.pairs[start + each], first_row + row] = value


@system.inlined
def _bias(matrix, expert, row):
    if not matrix.bias:
        return types.float32(0)
    return load(types.float32, matrix.bias + (expert * matrix.num_rows + row) * FLOAT_BYTES)


@system.inlined
def _activate(gate, up, gating):
    gate = np.minimum(gate, gating.limit)
    up = np.minimum(np.maximum(up, -gating.limit), gating.limit)
    exponent = gate * (gating.slope + gating.curve * gate * gate)
    return gate / (1 + np.exp(-exponent)) * (up + gating.up_offset)
