"""What all products have in common."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from engine.core.formats.packed import PLANE_BITS

MATRIX = np.dtype(
    [
        ("num_rows", np.int64),
        ("num_columns", np.int64),
        # The products for one input, and for `BATCH_INPUTS`.
        ("single_product", np.int64),
        ("batch_product", np.int64),
        # Where the first expert's planes are, and how many bytes later each next expert's are.
        ("planes", np.int64, len(PLANE_BITS)),
        ("plane_strides", np.int64, len(PLANE_BITS)),
        ("row_bytes", np.int64, len(PLANE_BITS)),
        # int32 [position]: the column of an input that a product expects at each position, or -1 for zero.
        ("input_order", np.int64),
        ("num_positions", np.int64),
        # How many bytes later the next expert's order is. Most matrices have one for all experts.
        ("input_order_stride", np.int64),
        # float32 [expert, row], or 0.
        ("bias", np.int64),
        # The metadata of packed weights.
        ("row_index", np.int64),
        ("escapes", np.int64),
    ]
)
"""Describes one matrix of all of a layer's experts. Its arrays and functions are given by their addresses."""

BATCH_INPUTS = 4
"""An expert with several tokens is decoded once for this many."""
FLOAT_BYTES = 4
PREFETCH_BYTES = 2048
"""How far ahead of its reads a product prefetches."""


def compile_product(function: Callable[..., None]) -> Any:
    """The function takes `(matrix, expert, first_row, x, x_stride, out)`.

    `x` is the address of float32 inputs in the matrix's `input_order`, which are `x_stride` bytes apart.
    It writes float32 [row in the band, input] to the address `out`.
    """
    signature = types.void(numba.from_dtype(MATRIX), *[types.int64] * 5)
    return numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
