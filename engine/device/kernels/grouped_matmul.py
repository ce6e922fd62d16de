"""Multiplies each expert's tokens by its matrix, for all of a layer's experts in one launch.

`engine.device.experts` describes the routing and the slots, which hold raw, packed or quantised weights.

Shapes:
    x    [num_tokens or num_pairs, num_columns], with its own row stride
    out  [num_pairs, num_rows], contiguous

A program owns a few rows of one expert. A pair's result depends neither on the expert's slot nor on
the other pairs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.formats.packed import BAND_ROWS, group_columns
from engine.device.encoded import EncodedWeight
from engine.device.experts import ExpertMatrices, Routing
from engine.device.kernels import packed, pdl, quant_dot
from engine.device.kernels.quant_gemv import gemv, gemv_config
from engine.device.kernels.quant_layout import format_arguments
from engine.device.packed import Packed
from engine.device.quantised import Quantised

_MAX_PAIR_BLOCKS = 4
_RAW_BLOCK_BYTES = 256


@triton.jit
def _raw_dot(x_ptrs, token_mask, row_ptrs, NUM_COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """Returns weight @ x as [row, token]. `row_ptrs` is [row, 1], and `x_ptrs` is [1, token]."""
    result = tl.zeros([row_ptrs.shape[0], x_ptrs.shape[1]], tl.float32)
    for start in range(0, NUM_COLUMNS, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        weight = tl.load(row_ptrs + columns[None, :], mask=columns[None, :] < NUM_COLUMNS, other=0.0)
        x = tl.load(x_ptrs + columns[:, None], mask=token_mask & (columns[:, None] < NUM_COLUMNS), other=0.0)
        result = tl.dot(weight, x, result, input_precision="ieee")
    return result


@triton.jit
def _grouped_matmul_kernel(
    x_ptr,
    plane_ptrs,
    bias_ptr,
    slot_of_expert_ptr,
    topk_ids_ptr,
    pair_counts_ptr,
    pairs_by_expert_ptr,
    out_ptr,
    x_stride,
    slot_stride,
    row_stride,
    pairs_by_expert_stride,
    PAIRS_PER_INPUT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
    # Only packed weights have these.
    row_index_ptr=None,
    escapes_ptr=None,
    # Only quantised weights have these.
    column_orders_ptr=None,
    KIND: tl.constexpr = None,
    GROUP_SIZE: tl.constexpr = None,
):
    """The grid is (pair block, row block, expert).

    If there are fewer pairs than experts, the caller passes `topk_ids_ptr`, and the last axis runs
    over pairs instead. An expert's first pair then does the work of all its pairs.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    expert = tl.program_id(2)
    if topk_ids_ptr is not None:
        expert = tl.load(topk_ids_ptr + tl.program_id(2))
        if expert < 0:
            return
        first_pair = tl.load(pairs_by_expert_ptr + expert * pairs_by_expert_stride)
        if first_pair != tl.program_id(2):
            return

    slot = tl.load(slot_of_expert_ptr + expert)
    num_pairs = tl.where(slot < 0, 0, tl.load(pair_counts_ptr + expert))
    slot_offset = slot.to(tl.int64) * slot_stride
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    # Rows past the end wrap around, so that the loads need no row mask.
    wrapped_rows = rows % NUM_ROWS
    expert_plane_ptrs = ()
    for plane in tl.static_range(len(plane_ptrs)):
        expert_plane_ptrs += (plane_ptrs[plane] + slot_offset,)

    for start in range(tl.program_id(0) * BLOCK_PAIRS, num_pairs, tl.num_programs(0) * BLOCK_PAIRS):
        offsets = start + tl.arange(0, BLOCK_PAIRS)[None, :]
        pair_mask = offsets < num_pairs
        pairs = tl.load(pairs_by_expert_ptr + expert * pairs_by_expert_stride + offsets, pair_mask, other=0)
        x_ptrs = x_ptr + pairs // PAIRS_PER_INPUT * x_stride
        row_ptrs = plane_ptrs[0] + slot_offset + wrapped_rows * row_stride
        if row_index_ptr is not None:
            result = packed.dot(
                x_ptrs=x_ptrs,
                token_mask=pair_mask,
                plane_ptrs=expert_plane_ptrs,
                row_index_ptr=row_index_ptr + expert * NUM_ROWS,
                escapes_ptr=escapes_ptr,
                rows=wrapped_rows,
                first_group=0,
                end_group=NUM_COLUMNS // BLOCK_COLUMNS,
                num_groups=NUM_COLUMNS // BLOCK_COLUMNS,
                GROUP_COLUMNS=BLOCK_COLUMNS,
            )
        elif KIND is not None:
            result = quant_dot.dot(
                x_ptrs=x_ptrs,
                token_mask=pair_mask,
                row_ptrs=row_ptrs,
                column_order_ptr=None
                if column_orders_ptr is None
                else column_orders_ptr + expert * NUM_COLUMNS,
                first_block=0,
                end_block=NUM_COLUMNS // BLOCK_COLUMNS,
                NUM_COLUMNS=NUM_COLUMNS,
                KIND=KIND,
                GROUP_SIZE=GROUP_SIZE,
                BLOCK_COLUMNS=BLOCK_COLUMNS,
            )
        else:
            result = _raw_dot(x_ptrs, pair_mask, row_ptrs, NUM_COLUMNS, BLOCK_COLUMNS)
        if bias_ptr is not None:
            result += tl.load(bias_ptr + expert * NUM_ROWS + wrapped_rows).to(tl.float32)
        tl.store(out_ptr + pairs * NUM_ROWS + rows, result, mask=pair_mask & (rows < NUM_ROWS))


@triton.jit
def _grouped_gemv_kernel(
    x_ptr,
    slots_ptr,
    bias_ptr,
    slot_of_expert_ptr,
    topk_ids_ptr,
    out_ptr,
    x_stride,
    SLOT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Multiplies each pair by its expert's quantised matrix on its own. The grid is (row block, pair)."""
    pdl.wait_for_previous_kernel(USE_PDL)
    pair = tl.program_id(1)
    expert = tl.load(topk_ids_ptr + pair)
    slot = tl.load(slot_of_expert_ptr + expert, mask=expert >= 0, other=-1).to(tl.int64)
    if slot < 0:
        return
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    clamped_rows = tl.minimum(rows, NUM_ROWS - 1)
    row_ptrs = slots_ptr + slot * SLOT_STRIDE + clamped_rows * ROW_STRIDE

    x_ptr += pair // PAIRS_PER_INPUT * x_stride
    result = gemv(x_ptr, row_ptrs, NUM_COLUMNS, KIND, GROUP_SIZE, BLOCK_CHUNKS, USE_PDL=False)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + expert * NUM_ROWS + clamped_rows).to(tl.float32)
    tl.store(out_ptr + pair * NUM_ROWS + rows, result, mask=rows < NUM_ROWS)


class _Config(NamedTuple):
    block_pairs: int
    block_rows: int
    num_warps: int
    num_stages: int


def _config(pairs_per_expert: float, weight: Tensor | EncodedWeight) -> _Config:
    if isinstance(weight, Quantised):
        block_pairs = 8 if pairs_per_expert <= 4 else 32
        return _Config(block_pairs=block_pairs, block_rows=32, num_warps=2, num_stages=3)
    if pairs_per_expert > 4:
        return _Config(block_pairs=32, block_rows=64, num_warps=4, num_stages=2)
    if isinstance(weight, Tensor):
        return _Config(block_pairs=16, block_rows=32, num_warps=4, num_stages=3)
    return _Config(block_pairs=8, block_rows=BAND_ROWS, num_warps=1, num_stages=3)


def _weight_arguments(weight: Tensor | EncodedWeight, x: Tensor) -> dict[str, Any]:
    """Returns the kernel's arguments that depend on the weights' format."""
    if isinstance(weight, Packed):
        return {
            "plane_ptrs": weight.planes,
            "row_index_ptr": weight.row_index,
            "escapes_ptr": weight.escapes,
            "BLOCK_COLUMNS": group_columns(x.shape[1]),
        }
    if isinstance(weight, Quantised):
        return {
            "plane_ptrs": (weight.data.view(torch.int32),),
            "column_orders_ptr": weight.column_orders,
            "BLOCK_COLUMNS": quant_dot.block_columns(weight, x),
            **format_arguments(weight.scheme),
        }
    assert isinstance(weight, Tensor), "this format's `can_hold_experts` should be False"
    return {"plane_ptrs": (weight,), "BLOCK_COLUMNS": _RAW_BLOCK_BYTES // x.element_size()}


def linear_experts(x: Tensor, matrices: ExpertMatrices, routing: Routing, out: Tensor) -> None:
    weight = matrices.slots
    # With so few pairs, hardly any two have the same expert.
    has_few_pairs = 2 * len(out) <= len(routing.pair_counts)
    if (
        has_few_pairs
        and isinstance(weight, Quantised)
        and weight.column_orders is None
        and x.element_size() == 2
    ):
        _launch_gemv(x, weight, matrices, routing, out)
    else:
        _launch_matmul(x, matrices, routing, out)


def _launch_gemv(
    x: Tensor, weight: Quantised, matrices: ExpertMatrices, routing: Routing, out: Tensor
) -> None:
    num_pairs, num_rows = out.shape
    words = weight.data.view(torch.int32)
    config = gemv_config(weight.scheme, weight.columns)
    _grouped_gemv_kernel[(triton.cdiv(num_rows, config.block_rows), num_pairs)](
        x_ptr=x,
        slots_ptr=words,
        bias_ptr=matrices.bias,
        slot_of_expert_ptr=matrices.slot_of_expert,
        topk_ids_ptr=routing.topk_ids,
        out_ptr=out,
        x_stride=x.stride(0),
        SLOT_STRIDE=words.stride(0),
        ROW_STRIDE=words.stride(1),
        PAIRS_PER_INPUT=num_pairs // len(x),
        NUM_ROWS=num_rows,
        NUM_COLUMNS=weight.columns,
        BLOCK_ROWS=config.block_rows,
        BLOCK_CHUNKS=config.block_chunks,
        num_warps=config.num_warps,
        **format_arguments(weight.scheme),
        **pdl.launch_options(),
    )


def _launch_matmul(x: Tensor, matrices: ExpertMatrices, routing: Routing, out: Tensor) -> None:
    num_pairs, num_rows = out.shape
    num_experts = len(routing.pair_counts)
    config = _config(num_pairs / num_experts, matrices.slots)
    weight_arguments = _weight_arguments(matrices.slots, x)
    first_plane = weight_arguments["plane_ptrs"][0]

    num_pair_blocks = min(triton.cdiv(num_pairs, num_experts * config.block_pairs), _MAX_PAIR_BLOCKS)
    grid = (num_pair_blocks, triton.cdiv(num_rows, config.block_rows), min(num_pairs, num_experts))
    _grouped_matmul_kernel[grid](
        x_ptr=x,
        bias_ptr=matrices.bias,
        slot_of_expert_ptr=matrices.slot_of_expert,
        topk_ids_ptr=routing.topk_ids if num_pairs < num_experts else None,
        pair_counts_ptr=routing.pair_counts,
        pairs_by_expert_ptr=routing.pairs_by_expert,
        out_ptr=out,
        x_stride=x.stride(0),
        slot_stride=first_plane.stride(0),
        row_stride=first_plane.stride(1),
        pairs_by_expert_stride=routing.pairs_by_expert.stride(0),
        PAIRS_PER_INPUT=num_pairs // len(x),
        NUM_ROWS=num_rows,
        NUM_COLUMNS=x.shape[1],
        BLOCK_PAIRS=config.block_pairs,
        BLOCK_ROWS=config.block_rows,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **weight_arguments,
        **pdl.launch_options(),
    )
