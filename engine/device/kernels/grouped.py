"""Multiplies each expert's tokens by its matrix, for all experts in one launch.

Layout: `engine.device.experts` has the routing and the slots, whose planes are raw, packed or quantised. `x`
has a row for each token or for each pair, with its own stride, and `out` is contiguous [pair, rows].
A program owns a few rows of one expert. A pair's result does not depend on the slot, nor on the other pairs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.planes import BAND_ROWS, group_columns
from engine.device.experts import ExpertMatrices, Routing
from engine.device.kernels import planes as by_planes
from engine.device.kernels import quantised
from engine.device.packed import Packed
from engine.device.quantised import Quantised

_MAX_SPLITS, _RAW_BLOCK_BYTES = 4, 256


@triton.jit
def _raw_product(inputs, present, lines, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    result = tl.zeros([lines.shape[0], inputs.shape[1]], tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(lines + column[None, :], mask=column[None, :] < COLUMNS, other=0.0)
        x = tl.load(inputs + column[:, None], mask=present & (column[:, None] < COLUMNS), other=0.0)
        result = tl.dot(values, x, result, input_precision="ieee")
    return result


@triton.jit
def _multiply_experts(
    x,
    planes,
    index,
    escapes,
    places,
    chosen,
    counts,
    members,
    out,
    x_stride,
    slot_stride,
    row_stride,
    members_stride,
    PAIRS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Axis 2 is the expert or, given `chosen`, a pair. An expert's first pair then does the work of all."""
    expert = tl.program_id(2)
    if chosen is not None:
        expert = tl.load(chosen + expert)
        if expert < 0:
            return
        if tl.load(members + expert * members_stride) != tl.program_id(2):
            return
    count = tl.load(counts + expert)
    offset = tl.load(places + expert).to(tl.int64) * slot_stride
    wanted = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row = wanted % ROWS
    own = ()
    for plane in tl.static_range(len(planes)):
        own += (planes[plane] + offset,)  # type: ignore[assignment]

    for first in range(tl.program_id(0) * BLOCK_TOKENS, count, tl.num_programs(0) * BLOCK_TOKENS):
        nth = first + tl.arange(0, BLOCK_TOKENS)[None, :]
        present = nth < count
        pair = tl.load(members + expert * members_stride + nth, mask=present, other=0)
        inputs = x + pair // PAIRS_PER_INPUT * x_stride
        if index is not None:
            GROUPS: tl.constexpr = COLUMNS // BLOCK
            result = by_planes.product(
                inputs, present, own, index + expert * ROWS, escapes, row, (0, GROUPS), GROUPS, BLOCK
            )
        elif FORMAT is not None:
            result = quantised.product(inputs, present, planes[0] + offset + row * row_stride, FORMAT, BLOCK)
        else:
            result = _raw_product(inputs, present, planes[0] + offset + row * row_stride, COLUMNS, BLOCK)
        tl.store(out + pair * ROWS + wanted, result, mask=present & (wanted < ROWS))


def _blocks(pairs_per_expert: float, coded: bool) -> tuple[int, int, int, int]:
    """A program's tokens, rows, warps and pipeline stages."""
    if pairs_per_expert <= 4:
        return (8, BAND_ROWS, 1, 3) if coded else (16, 32, 4, 3)
    return 32, 64, 4, 2


def multiply(x: Tensor, matrices: ExpertMatrices, routing: Routing, out: Tensor) -> None:
    weight, (pairs, rows), columns, experts = matrices.slots, out.shape, x.shape[1], len(routing.counts)
    index = escapes = layout = None
    planes: tuple[Tensor, ...]
    block = _RAW_BLOCK_BYTES // x.element_size()
    if isinstance(weight, Packed):
        planes, index, escapes, block = weight.planes, weight.index, weight.escapes, group_columns(columns)
    elif isinstance(weight, Quantised):
        planes, layout = (weight.lines.view(torch.int32),), quantised.format_of(weight)
        block = quantised.block_columns(weight, x)
    else:
        planes = (weight,)
    block_tokens, block_rows, warps, stages = _blocks(pairs / experts, not isinstance(weight, Tensor))
    splits = min(triton.cdiv(pairs, experts * block_tokens), _MAX_SPLITS)
    _multiply_experts[(splits, triton.cdiv(rows, block_rows), min(pairs, experts))](
        *(x, planes, index, escapes, matrices.places, routing.chosen if pairs < experts else None),
        *(
            routing.counts,
            routing.members,
            out,
            x.stride(0),
            *planes[0].stride()[:2],
            routing.members.stride(0),
        ),
        *(pairs // len(x), rows, columns, layout, block_tokens, block_rows, block),
        num_warps=warps,
        num_stages=stages,
    )
