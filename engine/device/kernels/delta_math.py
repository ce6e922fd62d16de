"""What the gated delta kernels share: finding a state in the pool, and one chunk of the recurrence.

`engine.core.state` has the layout of a state. Its pages are found through the sequence's block table.
The pool's memory is passed twice: as float32 for the matrices, and in the inputs' type for the replay
buffer. A row of the inputs has the queries, the keys, the values, each head's beta, and each head's dt.

A chunk is 16 tokens. Their updates to a head's matrix depend on each other through a triangular system,
which is solved with matrix products, as in the DeltaNet paper.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS
from engine.device.delta import L2_NORM_EPSILON, DeltaLayer

CHUNK = tl.constexpr(BLOCK_TOKENS)
MAX_SEQUENCES_AT_ONCE = 4
"""So many fill a GPU. A pass with trees has far more rows, and even an idle program for each takes time."""
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)
_FLOAT32_BYTES = 4


def state_arguments(layer: DeltaLayer, dtype: torch.dtype) -> dict[str, object]:
    """Returns the arguments by which a kernel finds the layer's state. Offsets count elements."""
    layout = layer.layout
    float_pool = layer.blocks.view(torch.float32)
    replay_pool = layer.blocks.view(dtype)
    replay_page_size = layout.page_bytes // dtype.itemsize
    return {
        "float_pool_ptr": float_pool,
        "replay_pool_ptr": replay_pool,
        "matrices_offset": layer.offset_bytes // _FLOAT32_BYTES,
        "replay_offset": (layer.offset_bytes + layout.replay_offset_bytes) // dtype.itemsize,
        "FLOAT_LAYOUT": (layout.page_bytes // _FLOAT32_BYTES, float_pool.stride(0)),
        "REPLAY_LAYOUT": (replay_page_size, replay_pool.stride(0), layout.replay_rows, layout.replay_columns),
    }


def head_arguments(layer: DeltaLayer, inputs: Tensor, block_values: int) -> dict[str, object]:
    """Returns the arguments of a kernel whose programs each take some columns of one head's matrix."""
    config = layer.layout.config
    return {
        "taps_ptr": layer.taps,
        "decay_ptr": layer.decay,
        "HEADS": (config.key_heads, config.value_heads, config.key_size, config.value_size, block_values),
        "NUM_TAPS": config.taps,
        "PRECISION": "ieee" if inputs.dtype == torch.float32 else "tf32",
        "num_stages": 1,
    }


@triton.jit
def pool_offsets(block_table_ptr, state_offsets, LAYOUT: tl.constexpr):
    """Translates offsets within a state to offsets within the pool."""
    PAGE_SIZE: tl.constexpr = LAYOUT[0]
    BLOCK_STRIDE: tl.constexpr = LAYOUT[1]
    blocks = tl.load(block_table_ptr + state_offsets // PAGE_SIZE).to(tl.int64)
    return blocks * BLOCK_STRIDE + state_offsets % PAGE_SIZE


@triton.jit
def replay_offsets(block_table_ptr, replay_offset, positions, column, REPLAY_LAYOUT: tl.constexpr):
    """Returns where in the pool the replay buffer has this column of these positions."""
    REPLAY_ROWS: tl.constexpr = REPLAY_LAYOUT[2]
    REPLAY_COLUMNS: tl.constexpr = REPLAY_LAYOUT[3]
    state_offsets = replay_offset + positions % REPLAY_ROWS * REPLAY_COLUMNS + column
    return pool_offsets(block_table_ptr, state_offsets, REPLAY_LAYOUT)


@triton.jit
def load_matrix(
    float_pool_ptr, table_ptr, matrices_offset, has_state, HEADS: tl.constexpr, FLOAT_LAYOUT: tl.constexpr
):
    """Returns pointers to this program's part of the saved matrix, its values, and its position."""
    NUM_HEADS: tl.constexpr = HEADS[1]
    KEY_SIZE: tl.constexpr = HEADS[2]
    VALUE_SIZE: tl.constexpr = HEADS[3]
    BLOCK_VALUES: tl.constexpr = HEADS[4]
    # A new sequence's blocks still hold whatever was there before.
    position_offset = pool_offsets(
        table_ptr, matrices_offset + NUM_HEADS * KEY_SIZE * VALUE_SIZE, FLOAT_LAYOUT
    )
    position = tl.load(float_pool_ptr + position_offset, mask=has_state, other=0.0).to(tl.int32)
    rows = tl.program_id(1) * KEY_SIZE + tl.arange(0, KEY_SIZE)
    row_offsets = pool_offsets(
        table_ptr, matrices_offset + rows * VALUE_SIZE + tl.program_id(0) * BLOCK_VALUES, FLOAT_LAYOUT
    )
    matrix_ptrs = (
        float_pool_ptr + tl.multiple_of(row_offsets, 16)[:, None] + tl.arange(0, BLOCK_VALUES)[None, :]
    )
    return matrix_ptrs, tl.where(position > 0, tl.load(matrix_ptrs), 0.0), position


@triton.jit
def _input_ptrs(sources, tap: tl.constexpr, column, REPLAY_LAYOUT: tl.constexpr):
    """Points to a column of the inputs of each token's predecessor at this distance."""
    new_inputs_ptr, new_inputs_stride, start, replay_pool_ptr, table_ptr, replay_offset, places = sources
    offsets = replay_offsets(table_ptr, replay_offset, tl.maximum(places[tap], 0), column, REPLAY_LAYOUT)
    new_ptrs = new_inputs_ptr + (places[tap] - start) * new_inputs_stride + column
    return tl.where(places[tap] >= start, new_ptrs, replay_pool_ptr + offsets)


@triton.jit
def _conv_silu(
    sources, is_real, taps_ptr, first_channel, NUM_CHANNELS: tl.constexpr, REPLAY_LAYOUT: tl.constexpr
):
    """Returns silu(convolution) of some channels, as [token, channel]."""
    places = sources[6]
    NUM_TAPS: tl.constexpr = len(places)
    channels = tl.arange(0, NUM_CHANNELS)[None, :]
    total = tl.zeros([CHUNK, NUM_CHANNELS], tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        row_ptrs = tl.multiple_of(_input_ptrs(sources, NUM_TAPS - 1 - tap, first_channel, REPLAY_LAYOUT), 16)
        mask = (places[NUM_TAPS - 1 - tap] >= 0) & is_real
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
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -strictly_lower, 0.0))
    for level in tl.static_range(1, 4):
        # These are the lower left quarters of the next larger diagonal blocks.
        corners = tl.where((rows ^ columns) >> level == 1, strictly_lower, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def consecutive_places(positions, NUM_TAPS: tl.constexpr):
    """Returns the `places` of tokens that follow one another."""
    places = ()
    for distance in tl.static_range(NUM_TAPS):
        places += (positions - distance,)
    return places


@triton.jit
def key_column_of(head, HEADS: tl.constexpr):
    """Returns where a value head's key starts among the keys, and so its query among the queries."""
    return head // (HEADS[1] // HEADS[0]) * HEADS[2]


@triton.jit
def project(sources, is_real, taps_ptr, decay_ptr, HEADS: tl.constexpr, REPLAY_LAYOUT: tl.constexpr):
    """Returns a chunk's queries, keys, values, betas and log decays, for this program's head.

    The last of `sources` is `places`: each token's own, its predecessor's, and so on. Places from `start`
    on are rows of the new inputs, and those before it are positions in the replay buffer.
    """
    NUM_HEADS: tl.constexpr = HEADS[1]
    KEY_SIZE: tl.constexpr = HEADS[2]
    VALUE_SIZE: tl.constexpr = HEADS[3]
    BLOCK_VALUES: tl.constexpr = HEADS[4]
    KEYS_WIDTH: tl.constexpr = HEADS[0] * KEY_SIZE
    head = tl.program_id(1)
    query_column = key_column_of(head, HEADS)
    value_column = head * VALUE_SIZE + tl.program_id(0) * BLOCK_VALUES + 2 * KEYS_WIDTH
    beta_column = head + 2 * KEYS_WIDTH + NUM_HEADS * VALUE_SIZE

    query = _l2_normalise(_conv_silu(sources, is_real, taps_ptr, query_column, KEY_SIZE, REPLAY_LAYOUT))
    key = _l2_normalise(
        _conv_silu(sources, is_real, taps_ptr, query_column + KEYS_WIDTH, KEY_SIZE, REPLAY_LAYOUT)
    )
    value = _conv_silu(sources, is_real, taps_ptr, value_column, BLOCK_VALUES, REPLAY_LAYOUT)
    beta = tl.load(_input_ptrs(sources, 0, beta_column, REPLAY_LAYOUT), mask=is_real, other=0.0)
    dt = tl.load(_input_ptrs(sources, 0, beta_column + NUM_HEADS, REPLAY_LAYOUT), mask=is_real, other=0.0)
    beta = tl.where(is_real, tl.sigmoid(beta.to(tl.float32)), 0.0)[:, None]
    log_decays = -tl.exp(tl.load(decay_ptr + head)) * _softplus(
        dt.to(tl.float32) + tl.load(decay_ptr + NUM_HEADS + head)
    )
    return query * KEY_SIZE**-0.5, key, value, beta, tl.where(is_real, log_decays, 0.0)


@triton.jit
def decays_between(later_log_decays, earlier_log_decays, is_after):
    """Entry [i, j] is how much of token j's update is left at token i. The log decays are cumulative."""
    return tl.exp(tl.where(is_after, later_log_decays[:, None] - earlier_log_decays[None, :], float("-inf")))


@triton.jit
def solve_updates(key, beta, errors, pair_decays, PRECISION: tl.constexpr):
    """A token's update corrects what is predicted for its key. `errors` omit the chunk's own updates."""
    steps = tl.arange(0, CHUNK)
    key_overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION) * pair_decays * beta
    inverse = _invert_unit_lower(tl.where(steps[:, None] > steps[None, :], key_overlaps, 0.0), PRECISION)
    return tl.dot(inverse, beta * errors, input_precision=PRECISION)


@triton.jit
def advance_chunk(matrix, projections, PRECISION: tl.constexpr):
    """Returns the outputs of consecutive tokens, and the matrix after them."""
    query, key, value, beta, log_decays = projections
    steps = tl.arange(0, CHUNK)
    cumulative_log_decays = tl.cumsum(log_decays, 0)
    chunk_log_decay = tl.sum(log_decays)
    pair_decays = decays_between(
        cumulative_log_decays, cumulative_log_decays, steps[:, None] >= steps[None, :]
    )
    matrix_decays = tl.exp(cumulative_log_decays)[:, None]

    errors = value - matrix_decays * tl.dot(key, matrix, input_precision=PRECISION)
    updates = solve_updates(key, beta, errors, pair_decays, PRECISION)
    scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * pair_decays
    outputs = matrix_decays * tl.dot(query, matrix, input_precision=PRECISION)
    outputs = tl.dot(scores, updates, outputs, input_precision=PRECISION)

    decayed_keys = tl.trans(key * tl.exp(chunk_log_decay - cumulative_log_decays)[:, None])
    return outputs, tl.dot(decayed_keys, updates, matrix * tl.exp(chunk_log_decay), input_precision=PRECISION)
