"""The gated delta rule for the tokens of draft trees. `engine.device.kernels.delta` has the shapes.

A program takes some columns of one head's matrix, and brings them from the saved position to the root. It
then computes the tree's rows a chunk at a time, without changing that matrix again. A token's ancestors in
its own chunk come in through the chunk's mask, and the others through `TreeStates`.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.device import batch as batch_layout
from engine.device.batch import Batch, TreeRow
from engine.device.delta import DeltaLayer
from engine.device.kernels import pdl
from engine.device.kernels.delta_math import (
    CHUNK,
    MAX_SEQUENCES_AT_ONCE,
    advance_chunk,
    consecutive_places,
    decays_between,
    head_arguments,
    key_column_of,
    load_matrix,
    project,
    solve_updates,
    state_arguments,
)

_NOT_AN_ANCESTOR = tl.constexpr(batch_layout.NOT_AN_ANCESTOR)
_FIRST_STATE_ROW_FIELD = tl.constexpr(TreeRow._fields.index("first_state_row"))
_SLOT_FIELD = tl.constexpr(len(TreeRow._fields))
_BLOCK_SLOTS = tl.constexpr(64)
_BLOCK_COLUMNS = 1024
_BLOCK_VALUES = 64


@triton.jit
def _keep_inputs_kernel(
    inputs_ptr,
    tree_inputs_ptr,
    fields_ptr,
    inputs_stride,
    FIELDS_STRIDE: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Copies each draft token's inputs to its row of the tree states. The grid is (column block, row)."""
    pdl.wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(1)
    slot = tl.load(fields_ptr + row * FIELDS_STRIDE + _SLOT_FIELD)
    state_row = tl.load(fields_ptr + row * FIELDS_STRIDE + _FIRST_STATE_ROW_FIELD) + slot - 1
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    if slot > 0:
        values = tl.load(inputs_ptr + row * inputs_stride + columns, mask=columns < NUM_COLUMNS)
        tl.store(tree_inputs_ptr + state_row * NUM_COLUMNS + columns, values, mask=columns < NUM_COLUMNS)


@triton.jit
def _compute_tree(
    first_row,
    trees,
    tree_states,
    pool,
    weights,
    out_ptr,
    FIELDS_STRIDE: tl.constexpr,
    DISTANCES_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    FLOAT_LAYOUT: tl.constexpr,
    REPLAY_LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Writes this program's columns of one tree's outputs and states."""
    fields_ptr, distances_ptr = trees
    tree_inputs_ptr, tree_keys_ptr, tree_updates_ptr, tree_log_decays_ptr = tree_states
    float_pool_ptr, replay_pool_ptr, block_tables_ptr, matrices_offset, replay_offset = pool
    taps_ptr, decay_ptr = weights
    NUM_HEADS: tl.constexpr = HEADS[1]
    KEY_SIZE: tl.constexpr = HEADS[2]
    VALUE_SIZE: tl.constexpr = HEADS[3]
    BLOCK_VALUES: tl.constexpr = HEADS[4]
    KEYS_WIDTH: tl.constexpr = HEADS[0] * KEY_SIZE
    VALUES_WIDTH: tl.constexpr = NUM_HEADS * VALUE_SIZE
    REPLAY_COLUMNS: tl.constexpr = REPLAY_LAYOUT[3]
    tree_ptr = fields_ptr + first_row * FIELDS_STRIDE
    end_row = first_row + tl.load(tree_ptr + 1)
    root_position = tl.load(tree_ptr + 2)
    num_slots = tl.load(tree_ptr + 3)
    first_state_row = tl.load(tree_ptr + _FIRST_STATE_ROW_FIELD)
    table_ptr = block_tables_ptr + tl.load(tree_ptr + 5)

    # These point to this program's columns of the tree states, as if slot 0 had a row.
    head = tl.program_id(1)
    value_columns = (head * VALUE_SIZE + tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES))[
        None, :
    ]
    key_columns = (key_column_of(head, HEADS) + tl.arange(0, KEY_SIZE))[None, :]
    key_ptrs = tree_keys_ptr + (first_state_row - 1) * KEYS_WIDTH + key_columns
    update_ptrs = tree_updates_ptr + (first_state_row - 1) * VALUES_WIDTH + value_columns
    log_decay_ptr = tree_log_decays_ptr + (first_state_row - 1) * NUM_HEADS + head
    # A token's place is its slot after the root's position, so the tree's inputs are the new ones.
    inputs_ptr = tree_inputs_ptr + first_state_row * REPLAY_COLUMNS
    start = root_position + 1

    # The root's own run has left the saved position within one chunk of the root.
    _, matrix, saved_position = load_matrix(
        float_pool_ptr, table_ptr, matrices_offset, start > 0, HEADS, FLOAT_LAYOUT
    )
    positions = saved_position + tl.arange(0, CHUNK)
    replayed = (
        inputs_ptr,
        REPLAY_COLUMNS,
        start,
        replay_pool_ptr,
        table_ptr,
        replay_offset,
        consecutive_places(positions, NUM_TAPS),
    )
    _, matrix = advance_chunk(
        matrix, project(replayed, positions < start, taps_ptr, decay_ptr, HEADS, REPLAY_LAYOUT), PRECISION
    )

    for chunk_row in range(first_row, end_row, CHUNK):
        rows = chunk_row + tl.arange(0, CHUNK)
        slot_ptrs = fields_ptr + rows * FIELDS_STRIDE + _SLOT_FIELD
        slots = tl.load(slot_ptrs, mask=rows < end_row, other=0)
        is_token = slots > 0
        places = ()
        for distance in tl.static_range(NUM_TAPS):
            places += (root_position + tl.load(slot_ptrs + distance, mask=is_token, other=0),)
        sources = (inputs_ptr, REPLAY_COLUMNS, start, replay_pool_ptr, table_ptr, replay_offset, places)
        query, key, value, beta, log_decays = project(
            sources, is_token, taps_ptr, decay_ptr, HEADS, REPLAY_LAYOUT
        )

        # A token's decay from the root adds up its path in this chunk, and what is stored before that.
        distance_ptrs = distances_ptr + rows[:, None] * DISTANCES_STRIDE
        distances = tl.load(
            distance_ptrs + slots[None, :], mask=is_token[:, None] & is_token[None, :], other=_NOT_AN_ANCESTOR
        )
        is_on_path = distances.to(tl.int32) < _NOT_AN_ANCESTOR
        parent_slots = tl.load(slot_ptrs + 1, mask=is_token, other=0)
        has_stored_parent = (parent_slots > 0) & (tl.sum(is_on_path.to(tl.int32), axis=1) == 1)
        log_decays += tl.load(log_decay_ptr + parent_slots * NUM_HEADS, mask=has_stored_parent, other=0.0)
        log_decays = tl.sum(tl.where(is_on_path, log_decays[None, :], 0.0), axis=1)

        matrix_decays = tl.exp(log_decays)[:, None]
        predictions = matrix_decays * tl.dot(key, matrix, input_precision=PRECISION)
        outputs = matrix_decays * tl.dot(query, matrix, input_precision=PRECISION)
        for first_slot in range(0, tl.max(slots), _BLOCK_SLOTS):
            others = first_slot + tl.arange(0, _BLOCK_SLOTS)
            is_in_chunk = tl.max((slots[:, None] == others[None, :]).to(tl.int32), axis=0) > 0
            is_stored = (others > 0) & (others < num_slots) & ~is_in_chunk
            mask = is_token[:, None] & is_stored[None, :]
            is_ancestor = (
                tl.load(distance_ptrs + others[None, :], mask=mask, other=_NOT_AN_ANCESTOR).to(tl.int32)
                < _NOT_AN_ANCESTOR
            )
            # A slot that none of these rows sees may hold anything, NaN included.
            is_seen = tl.max(is_ancestor.to(tl.int32), axis=0) > 0
            keys = tl.trans(
                tl.load(key_ptrs + others[:, None] * KEYS_WIDTH, mask=is_seen[:, None], other=0.0)
            )
            stored = tl.load(update_ptrs + others[:, None] * VALUES_WIDTH, mask=is_seen[:, None], other=0.0)
            stored_log_decays = tl.load(log_decay_ptr + others * NUM_HEADS, mask=is_seen, other=0.0)

            decays = decays_between(log_decays, stored_log_decays, is_ancestor)
            key_overlaps = tl.dot(key.to(keys.dtype), keys, input_precision=PRECISION) * decays
            query_overlaps = tl.dot(query.to(keys.dtype), keys, input_precision=PRECISION) * decays
            predictions = tl.dot(key_overlaps.to(keys.dtype), stored, predictions, input_precision=PRECISION)
            outputs = tl.dot(query_overlaps.to(keys.dtype), stored, outputs, input_precision=PRECISION)

        pair_decays = decays_between(log_decays, log_decays, is_on_path)
        updates = solve_updates(key, beta, value - predictions, pair_decays, PRECISION)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * pair_decays
        outputs = tl.dot(scores, updates, outputs, input_precision=PRECISION)
        tl.store(out_ptr + rows[:, None] * VALUES_WIDTH + value_columns, outputs, mask=is_token[:, None])

        # Programs that share a head write the same keys and decays. Each reads only after its own writes.
        tl.store(key_ptrs + slots[:, None] * KEYS_WIDTH, key, mask=is_token[:, None])
        tl.store(update_ptrs + slots[:, None] * VALUES_WIDTH, updates, mask=is_token[:, None])
        tl.store(log_decay_ptr + slots * NUM_HEADS, log_decays, mask=is_token)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["num_rows", "matrices_offset", "replay_offset"])
def _gated_delta_trees_kernel(
    tree_states,
    float_pool_ptr,
    replay_pool_ptr,
    taps_ptr,
    decay_ptr,
    fields_ptr,
    draft_starts_ptr,
    distances_ptr,
    block_tables_ptr,
    out_ptr,
    num_rows,
    matrices_offset,
    replay_offset,
    FIELDS_STRIDE: tl.constexpr,
    DISTANCES_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    FLOAT_LAYOUT: tl.constexpr,
    REPLAY_LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """The grid is (value block, head, tree). If there are more trees, a program takes several in turn."""
    pdl.wait_for_previous_kernel(USE_PDL)
    tree = tl.program_id(2)
    first_row = tl.load(draft_starts_ptr + tree * FIELDS_STRIDE)
    while first_row >= 0:
        _compute_tree(
            first_row,
            (fields_ptr, distances_ptr),
            tree_states,
            (float_pool_ptr, replay_pool_ptr, block_tables_ptr, matrices_offset, replay_offset),
            (taps_ptr, decay_ptr),
            out_ptr,
            FIELDS_STRIDE,
            DISTANCES_STRIDE,
            HEADS,
            NUM_TAPS,
            FLOAT_LAYOUT,
            REPLAY_LAYOUT,
            PRECISION,
        )
        tree += tl.num_programs(2)
        first_row = tl.load(draft_starts_ptr + tree * FIELDS_STRIDE, mask=tree < num_rows, other=-1)


def gated_delta_trees(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    assert batch.trees is not None
    assert layer.tree_states is not None
    config = layer.layout.config
    fields = batch.trees.fields
    num_columns = layer.layout.replay_columns
    _keep_inputs_kernel[(triton.cdiv(num_columns, _BLOCK_COLUMNS), len(fields))](
        inputs_ptr=inputs,
        tree_inputs_ptr=layer.tree_states.inputs,
        fields_ptr=fields,
        inputs_stride=inputs.stride(0),
        FIELDS_STRIDE=fields.stride(0),
        NUM_COLUMNS=num_columns,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
        **pdl.launch_options(),
    )
    block_values = min(config.value_size, _BLOCK_VALUES)
    num_trees = min(len(fields), MAX_SEQUENCES_AT_ONCE)
    _gated_delta_trees_kernel[(config.value_size // block_values, config.value_heads, num_trees)](
        tree_states=tuple(layer.tree_states),
        fields_ptr=fields,
        draft_starts_ptr=batch.trees.draft_starts,
        distances_ptr=batch.trees.distances,
        block_tables_ptr=batch.block_tables,
        out_ptr=out,
        num_rows=len(fields),
        FIELDS_STRIDE=fields.stride(0),
        DISTANCES_STRIDE=batch.trees.distances.stride(0),
        num_warps=8,
        **pdl.launch_options(),
        **head_arguments(layer, inputs, block_values),
        **state_arguments(layer, inputs.dtype),
    )
