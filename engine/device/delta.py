"""The gated delta rule in plain torch, a token at a time. `engine.core.state` has the state's layout."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.core.state import StateLayout
from engine.device.batch import NOT_AN_ANCESTOR, Batch

L2_NORM_EPSILON = 1e-6


class TreeStates(NamedTuple):
    """What a layer keeps for each draft token of the trees, in place of a whole state. Each is [row, value].

    A token adds `key.T @ update` to each head's matrix. So the matrix after any token is the root's, plus
    what its ancestors added, each decayed by the difference between their log decays.
    """

    inputs: Tensor
    """For the descendants' convolution, and to advance the state if the token is accepted."""
    keys: Tensor
    updates: Tensor
    log_decays: Tensor
    """float32: each head's decay from the root to the token."""


@dataclass(frozen=True, slots=True)
class DeltaLayer:
    blocks: Tensor
    """The bytes of every block of the KV pool."""
    layout: StateLayout
    offset_bytes: int
    """Where this layer starts within any sequence's state."""
    taps: Tensor
    """float32 [channel, tap]: the convolution's weights, oldest token first."""
    decay: Tensor
    """float32 [2 * head]: each head's `A_log`, and then each head's `dt_bias`."""
    tree_states: TreeStates | None = None


class _Projections(NamedTuple):
    """The recurrence's inputs. Each is float32 [token, value head, 1, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    log_decay: Tensor


class _State(NamedTuple):
    """Views of one layer's state."""

    matrices: Tensor
    position: Tensor
    replay_buffer: Tensor


def gated_delta_rule(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    assert batch.runs is not None
    for first_row, num_tokens, start, boundary, table_start in batch.runs.tolist():
        if num_tokens == 0:
            continue
        page_ids, pages, state = _copy_state(layer, batch.block_tables[table_start:], inputs.dtype)
        rows = slice(first_row, first_row + num_tokens)
        _advance(state, layer, inputs[rows], start, boundary, out[rows])

        num_earlier_taps = layer.layout.config.taps - 1
        kept = torch.arange(max(start, boundary - num_earlier_taps), start + num_tokens, device=inputs.device)
        state.replay_buffer[kept % layer.layout.replay_rows] = inputs[rows][kept - start]
        state.position.fill_(boundary)
        layer.blocks[:, : layer.layout.page_bytes][page_ids] = pages


def gated_delta_trees(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    assert batch.trees is not None
    for tree in batch.trees.each():
        if tree.num_slots == 1:
            continue
        _, _, state = _copy_state(layer, batch.block_tables[tree.state_table_start :], inputs.dtype)
        after_root = tree.root_position + 1
        root_matrices = _advance(state, layer, inputs[:0], after_root, boundary=0, out=out[:0])
        before_tree = _replayed_inputs(state, layer, after_root - layer.layout.config.taps + 1, after_root)

        for row in range(tree.first_row, tree.first_row + tree.num_rows):
            distances = batch.trees.distances[row, 1 : tree.num_slots]
            # Slots rise along a path, so these are in the path's order.
            path = tree.first_state_row + (distances < NOT_AN_ANCESTOR).nonzero()[:, 0]
            if len(path):
                out[row] = _add_to_tree(inputs[row], layer, path, root_matrices, before_tree)


def _add_to_tree(
    inputs: Tensor, layer: DeltaLayer, path: Tensor, root_matrices: Tensor, before_tree: Tensor
) -> Tensor:
    """Returns a draft token's output. `path` has its ancestors' rows of the tree states, and then its own."""
    config = layer.layout.config
    states = layer.tree_states
    assert states is not None
    ancestors = path[:-1]
    own_row = path[-1]
    states.inputs[own_row] = inputs
    recent_inputs = torch.cat([before_tree, states.inputs[path[-config.taps :]]])[-config.taps :]
    query, key, value, beta, log_decay = (each[0] for each in _project(recent_inputs.float(), layer))
    if len(ancestors):
        log_decay = log_decay + states.log_decays[ancestors[-1], :, None, None]

    # These are [value head, ancestor, size].
    heads_per_key = config.value_heads // config.key_heads
    keys = states.keys[ancestors].float().view(-1, config.key_heads, config.key_size)
    keys = keys.repeat_interleave(heads_per_key, dim=1).transpose(0, 1)
    updates = (
        states.updates[ancestors].float().view(-1, config.value_heads, config.value_size).transpose(0, 1)
    )
    updates = updates * torch.exp(log_decay - states.log_decays[ancestors].T[:, :, None])

    def times_matrices(vectors: Tensor) -> Tensor:
        return log_decay.exp() * (vectors @ root_matrices) + (vectors @ keys.mT) @ updates

    update = beta * (value - times_matrices(key))
    states.keys[own_row] = key[::heads_per_key].flatten().to(inputs.dtype)
    states.updates[own_row] = update.flatten().to(inputs.dtype)
    states.log_decays[own_row] = log_decay.flatten()
    return (times_matrices(query) + (query @ key.mT) * update).flatten()


def _copy_state(layer: DeltaLayer, block_table: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, _State]:
    """Returns the blocks that hold the layer's state, a copy of their pages, and views of that copy."""
    layout = layer.layout
    config = layout.config
    first_page, offset_in_page = divmod(layer.offset_bytes, layout.page_bytes)
    num_pages = -(-(offset_in_page + layout.layer_bytes) // layout.page_bytes)
    page_ids = block_table[first_page : first_page + num_pages]
    pages = layer.blocks[:, : layout.page_bytes][page_ids]
    memory = pages.view(-1)[offset_in_page : offset_in_page + layout.layer_bytes]

    matrices = memory[: layout.position_offset_bytes].view(torch.float32)
    replay_buffer = memory[layout.replay_offset_bytes :].view(dtype)
    state = _State(
        matrices=matrices.view(config.value_heads, config.key_size, config.value_size),
        position=memory[layout.position_offset_bytes :][:4].view(torch.float32),
        replay_buffer=replay_buffer[: layout.replay_rows * layout.replay_columns].view(
            layout.replay_rows, -1
        ),
    )
    return page_ids, pages, state


def _replayed_inputs(state: _State, layer: DeltaLayer, start: int, end: int) -> Tensor:
    positions = torch.arange(start, end, device=state.position.device)
    return state.replay_buffer[positions % layer.layout.replay_rows].masked_fill_(positions[:, None] < 0, 0)


def _advance(
    state: _State, layer: DeltaLayer, inputs: Tensor, start: int, boundary: int, out: Tensor
) -> Tensor:
    """Computes the tokens from position `start` on, and returns the matrices after them.

    It saves the matrices as they are at `boundary`.
    """
    # A new sequence's blocks still hold whatever was there before.
    replay_start = int(state.position) if start > 0 else 0
    matrices = state.matrices.clone() if replay_start > 0 else torch.zeros_like(state.matrices)
    replayed = _replayed_inputs(state, layer, replay_start - layer.layout.config.taps + 1, start)

    positions = range(replay_start, start + len(inputs))
    projections = _project(torch.cat([replayed, inputs]).float(), layer)
    for position, query, key, value, beta, log_decay in zip(positions, *projections, strict=True):
        matrices *= log_decay.exp()
        matrices.baddbmm_(key.mT, beta * (value - key @ matrices))
        if position >= start:
            out[position - start] = (query @ matrices).flatten()
        if position + 1 == boundary:
            state.matrices.copy_(matrices)
    return matrices


def _project(inputs: Tensor, layer: DeltaLayer) -> _Projections:
    """The first `taps - 1` rows of `inputs` are earlier tokens that only the convolution reads."""
    config = layer.layout.config
    num_heads = config.value_heads
    num_tokens = len(inputs) - config.taps + 1

    convolved = inputs.new_zeros(num_tokens, config.channels)
    for tap in range(config.taps):
        convolved.addcmul_(inputs[tap : tap + num_tokens, : config.channels], layer.taps[:, tap])
    key_width = config.key_heads * config.key_size
    query, key, value = functional.silu(convolved, inplace=True).tensor_split([key_width, 2 * key_width], 1)

    def l2_normalised(heads: Tensor) -> Tensor:
        heads = heads.reshape(num_tokens, config.key_heads, 1, -1)
        heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)
        return heads.repeat_interleave(num_heads // config.key_heads, dim=1)

    rates = inputs[-num_tokens:, config.channels : config.channels + 2 * num_heads]
    beta_logits, dt = rates.chunk(2, dim=1)
    a_log, dt_bias = layer.decay.chunk(2)
    log_decay = -a_log.exp() * functional.softplus(dt + dt_bias)
    return _Projections(
        query=l2_normalised(query) * config.key_size**-0.5,
        key=l2_normalised(key),
        value=value.reshape(num_tokens, num_heads, 1, -1),
        beta=beta_logits.sigmoid()[:, :, None, None],
        log_decay=log_decay[:, :, None, None],
    )
