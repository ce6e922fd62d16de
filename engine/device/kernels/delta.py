"""The gated delta rule with its causal convolution, in the chunked form of the DeltaNet paper.

`engine.core.state` has the layout of a state, and `Batch.runs` describes each sequence's tokens.
A state's pages are found through the sequence's block table. The pool's memory is passed twice: as
float32 for the matrices, and in the inputs' type for the replay buffer.

Shapes:
    inputs  [num_tokens, REPLAY_COLUMNS], with its own row stride
    out     [num_tokens, NUM_HEADS * VALUE_SIZE], contiguous

A program advances some columns of one head's matrix, from the saved position to the end of the run,
16 positions at a time. The updates within such a chunk depend on each other through a triangular
system, which it solves with matrix products. Chunks always start at multiples of 16, so prefills,
decodes and drafts are computed alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, RUN_FIELDS
from engine.device.batch import Batch
from engine.device.delta import L2_NORM_EPSILON, DeltaLayer

_CHUNK = tl.constexpr(BLOCK_TOKENS)
_RUN_FIELDS = tl.constexpr(RUN_FIELDS)
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)
_FLOAT32_BYTES = 4


@triton.jit
def _load_run(runs_ptr, run):
    """Returns the run's first row, token count, start position, boundary, and block table offset."""
    fields_ptr = runs_ptr + run * _RUN_FIELDS
    return (
        tl.load(fields_ptr),
        tl.load(fields_ptr + 1),
        tl.load(fields_ptr + 2),
        tl.load(fields_ptr + 3),
        tl.load(fields_ptr + 4),
    )


@triton.jit
def _pool_offsets(block_table_ptr, state_offsets, PAGE_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr):
    """Translates offsets within a state to offsets within the pool. All count elements."""
    blocks = tl.load(block_table_ptr + state_offsets // PAGE_SIZE).to(tl.int64)
    return blocks * BLOCK_STRIDE + state_offsets % PAGE_SIZE


@triton.jit
def _replay_offsets(block_table_ptr, replay_offset, positions, column, REPLAY_LAYOUT: tl.constexpr):
    """Returns where in the pool the replay buffer has this column of these positions."""
    PAGE_SIZE: tl.constexpr = REPLAY_LAYOUT[0]
    BLOCK_STRIDE: tl.constexpr = REPLAY_LAYOUT[1]
    REPLAY_ROWS: tl.constexpr = REPLAY_LAYOUT[2]
    REPLAY_COLUMNS: tl.constexpr = REPLAY_LAYOUT[3]
    state_offsets = replay_offset + positions % REPLAY_ROWS * REPLAY_COLUMNS + column
    return _pool_offsets(block_table_ptr, state_offsets, PAGE_SIZE, BLOCK_STRIDE)


@triton.jit
def _input_ptrs(sources, positions, column, REPLAY_LAYOUT: tl.constexpr):
    """Points to a column of each position's inputs. Those before the run are in the replay buffer."""
    run_ptr, inputs_stride, start, replay_pool_ptr, block_table_ptr, replay_offset = sources
    offsets = _replay_offsets(block_table_ptr, replay_offset, tl.maximum(positions, 0), column, REPLAY_LAYOUT)
    run_ptrs = run_ptr + (positions - start) * inputs_stride + column
    return tl.where(positions >= start, run_ptrs, replay_pool_ptr + offsets)


@triton.jit
def _conv_silu(
    sources,
    positions,
    end,
    taps_ptr,
    first_channel,
    NUM_CHANNELS: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    REPLAY_LAYOUT: tl.constexpr,
):
    """Returns silu(convolution) of some channels, as [position, channel]."""
    channels = tl.arange(0, NUM_CHANNELS)[None, :]
    total = tl.zeros([_CHUNK, NUM_CHANNELS], tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        tap_positions = positions - (NUM_TAPS - 1 - tap)
        row_ptrs = tl.multiple_of(_input_ptrs(sources, tap_positions, first_channel, REPLAY_LAYOUT), 16)
        mask = (tap_positions >= 0) & (positions < end)
        x = tl.load(row_ptrs[:, None] + channels, mask=mask[:, None], other=0.0)
        total += x.to(tl.float32) * tl.load(taps_ptr + (first_channel + channels) * NUM_TAPS + tap)
    return total * tl.sigmoid(total)


@triton.jit
def _l2_normalise(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + _L2_NORM_EPSILON)


@triton.jit
def _softplus(x):
    """The series keeps the digits of a small result, which adding one would lose."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small - small * small / 2, tl.log(1 + small))


@triton.jit
def _invert_unit_lower(strictly_lower, PRECISION: tl.constexpr):
    """Returns the inverse of I + strictly_lower. It inverts diagonal blocks of size 2, 4, 8 and 16."""
    rows = tl.arange(0, _CHUNK)[:, None]
    columns = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -strictly_lower, 0.0))
    for level in tl.static_range(1, 4):
        # These are the lower left quarters of the next larger diagonal blocks.
        corners = tl.where((rows ^ columns) >> level == 1, strictly_lower, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["matrices_offset", "replay_offset"])
def _gated_delta_rule_kernel(
    inputs_ptr,
    float_pool_ptr,
    replay_pool_ptr,
    taps_ptr,
    decay_ptr,
    runs_ptr,
    block_tables_ptr,
    out_ptr,
    inputs_stride,
    matrices_offset,
    replay_offset,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    FLOAT_PAGE_SIZE: tl.constexpr,
    FLOAT_BLOCK_STRIDE: tl.constexpr,
    REPLAY_LAYOUT: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Writes the outputs, and saves the matrix at the boundary. The grid is (value block, head, run)."""
    first_row, num_tokens, start, boundary, table_start = _load_run(runs_ptr, tl.program_id(2))
    if num_tokens == 0:
        return
    end = start + num_tokens
    table_ptr = block_tables_ptr + table_start
    run_ptr = inputs_ptr + first_row * inputs_stride
    sources = (run_ptr, inputs_stride, start, replay_pool_ptr, table_ptr, replay_offset)

    # A row of the inputs has the queries, the keys, the values, each head's beta, and each head's dt.
    head = tl.program_id(1)
    first_value = tl.program_id(0) * BLOCK_VALUES
    out_column = head * VALUE_SIZE + first_value
    query_column = head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_SIZE
    key_column = NUM_KEY_HEADS * KEY_SIZE + query_column
    value_column = 2 * NUM_KEY_HEADS * KEY_SIZE + out_column
    beta_column = 2 * NUM_KEY_HEADS * KEY_SIZE + NUM_HEADS * VALUE_SIZE + head
    dt_column = beta_column + NUM_HEADS
    steps = tl.arange(0, _CHUNK)
    values = tl.arange(0, BLOCK_VALUES)[None, :]

    # A new sequence's blocks still hold whatever was there before.
    position_offset = matrices_offset + NUM_HEADS * KEY_SIZE * VALUE_SIZE
    position_offset = _pool_offsets(table_ptr, position_offset, FLOAT_PAGE_SIZE, FLOAT_BLOCK_STRIDE)
    saved_position = tl.load(float_pool_ptr + position_offset, mask=start > 0, other=0.0).to(tl.int32)
    row_offsets = matrices_offset + (head * KEY_SIZE + tl.arange(0, KEY_SIZE)) * VALUE_SIZE + first_value
    row_offsets = _pool_offsets(table_ptr, row_offsets, FLOAT_PAGE_SIZE, FLOAT_BLOCK_STRIDE)
    matrix_ptrs = float_pool_ptr + tl.multiple_of(row_offsets, 16)[:, None] + values
    matrix = tl.where(saved_position > 0, tl.load(matrix_ptrs), 0.0)
    decay_scale = tl.exp(tl.load(decay_ptr + head))
    dt_bias = tl.load(decay_ptr + NUM_HEADS + head)

    for chunk_start in range(saved_position, end, _CHUNK):
        positions = chunk_start + steps
        is_real = positions < end
        query = _conv_silu(sources, positions, end, taps_ptr, query_column, KEY_SIZE, NUM_TAPS, REPLAY_LAYOUT)
        query = _l2_normalise(query) * KEY_SIZE**-0.5
        key = _conv_silu(sources, positions, end, taps_ptr, key_column, KEY_SIZE, NUM_TAPS, REPLAY_LAYOUT)
        key = _l2_normalise(key)
        value = _conv_silu(
            sources, positions, end, taps_ptr, value_column, BLOCK_VALUES, NUM_TAPS, REPLAY_LAYOUT
        )
        beta = tl.load(_input_ptrs(sources, positions, beta_column, REPLAY_LAYOUT), mask=is_real, other=0.0)
        dt = tl.load(_input_ptrs(sources, positions, dt_column, REPLAY_LAYOUT), mask=is_real, other=0.0)
        beta = tl.where(is_real, tl.sigmoid(beta.to(tl.float32)), 0.0)[:, None]

        log_decays = tl.where(is_real, -decay_scale * _softplus(dt.to(tl.float32) + dt_bias), 0.0)
        cumulative_log_decays = tl.cumsum(log_decays, 0)
        chunk_log_decay = tl.sum(log_decays)
        # Entry [i, j] is how much of position j's update is left at position i.
        log_pair_decays = cumulative_log_decays[:, None] - cumulative_log_decays[None, :]
        pair_decays = tl.exp(tl.where(steps[:, None] >= steps[None, :], log_pair_decays, float("-inf")))
        matrix_decays = tl.exp(cumulative_log_decays)[:, None]

        # Each position's update corrects what the matrix and the earlier updates predict for its key.
        key_overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION) * pair_decays * beta
        inverse = _invert_unit_lower(tl.where(steps[:, None] > steps[None, :], key_overlaps, 0.0), PRECISION)
        errors = beta * (value - matrix_decays * tl.dot(key, matrix, input_precision=PRECISION))
        updates = tl.dot(inverse, errors, input_precision=PRECISION)

        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * pair_decays
        result = matrix_decays * tl.dot(query, matrix, input_precision=PRECISION)
        result = tl.dot(scores, updates, result, input_precision=PRECISION)
        out_rows = (first_row + positions - start)[:, None]
        out_ptrs = out_ptr + out_rows * (NUM_HEADS * VALUE_SIZE) + out_column + values
        tl.store(out_ptrs, result, mask=(is_real & (positions >= start))[:, None])

        decayed_keys = tl.trans(key * tl.exp(chunk_log_decay - cumulative_log_decays)[:, None])
        matrix = tl.dot(decayed_keys, updates, matrix * tl.exp(chunk_log_decay), input_precision=PRECISION)
        if chunk_start + _CHUNK == boundary:
            tl.store(matrix_ptrs, matrix)


@triton.jit(do_not_specialize=["position_offset", "replay_offset"])
def _save_inputs_kernel(
    inputs_ptr,
    float_pool_ptr,
    replay_pool_ptr,
    runs_ptr,
    block_tables_ptr,
    inputs_stride,
    position_offset,
    replay_offset,
    NUM_TAPS: tl.constexpr,
    FLOAT_PAGE_SIZE: tl.constexpr,
    FLOAT_BLOCK_STRIDE: tl.constexpr,
    REPLAY_LAYOUT: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Saves the boundary's position, and the inputs to replay from it. The grid is (column block, run).

    This is a kernel of its own, because every program of the other must first read the old ones.
    """
    first_row, num_tokens, start, boundary, table_start = _load_run(runs_ptr, tl.program_id(1))
    if num_tokens == 0:
        return
    end = start + num_tokens
    table_ptr = block_tables_ptr + table_start
    first_column = tl.program_id(0) * BLOCK_COLUMNS
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]

    for block_start in range(tl.maximum(start, boundary - NUM_TAPS + 1), end, BLOCK_ROWS):
        positions = block_start + tl.arange(0, BLOCK_ROWS)[:, None]
        row_ptrs = inputs_ptr + (first_row + positions - start) * inputs_stride
        values = tl.load(row_ptrs + first_column + columns, mask=positions < end)
        offsets = _replay_offsets(table_ptr, replay_offset, positions, first_column, REPLAY_LAYOUT)
        tl.store(replay_pool_ptr + offsets + columns, values, mask=positions < end)

    if first_column == 0:
        offset = _pool_offsets(table_ptr, position_offset, FLOAT_PAGE_SIZE, FLOAT_BLOCK_STRIDE)
        tl.store(float_pool_ptr + offset, boundary.to(tl.float32))


def gated_delta_rule(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    assert batch.runs is not None
    layout = layer.layout
    config = layout.config
    item_bytes = inputs.element_size()
    float_pool = layer.blocks.view(torch.float32)
    replay_pool = layer.blocks.view(inputs.dtype)
    replay_page_size = layout.page_bytes // item_bytes
    shared_arguments = {
        "inputs_ptr": inputs,
        "float_pool_ptr": float_pool,
        "replay_pool_ptr": replay_pool,
        "runs_ptr": batch.runs,
        "block_tables_ptr": batch.block_tables,
        "inputs_stride": inputs.stride(0),
        "replay_offset": (layer.offset_bytes + layout.replay_offset_bytes) // item_bytes,
        "NUM_TAPS": config.taps,
        "FLOAT_PAGE_SIZE": layout.page_bytes // _FLOAT32_BYTES,
        "FLOAT_BLOCK_STRIDE": float_pool.stride(0),
        "REPLAY_LAYOUT": (replay_page_size, replay_pool.stride(0), layout.replay_rows, layout.replay_columns),
    }

    # A prefill has few runs, so it takes narrower blocks to fill the GPU.
    block_values = min(config.value_size, 32 if batch.max_query_length > 1 else 64)
    _gated_delta_rule_kernel[(config.value_size // block_values, config.value_heads, len(batch.runs))](
        taps_ptr=layer.taps,
        decay_ptr=layer.decay,
        out_ptr=out,
        matrices_offset=layer.offset_bytes // _FLOAT32_BYTES,
        NUM_KEY_HEADS=config.key_heads,
        NUM_HEADS=config.value_heads,
        KEY_SIZE=config.key_size,
        VALUE_SIZE=config.value_size,
        BLOCK_VALUES=block_values,
        PRECISION="ieee" if inputs.dtype == torch.float32 else "tf32",
        num_warps=4,
        num_stages=1,
        **shared_arguments,
    )
    _save_inputs_kernel[(layout.replay_columns // layout.alignment, len(batch.runs))](
        position_offset=(layer.offset_bytes + layout.position_offset_bytes) // _FLOAT32_BYTES,
        BLOCK_COLUMNS=layout.alignment,
        BLOCK_ROWS=4,
        num_warps=1,
        **shared_arguments,
    )
