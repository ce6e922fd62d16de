"""The gated delta rule in plain torch, a token at a time. `engine.core.state` has the state's layout."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.core.state import StateLayout
from engine.device.batch import Batch

L2_NORM_EPSILON = 1e-6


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


class _Projections(NamedTuple):
    """The recurrence's inputs. Each is float32 [token, value head, 1, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    decay: Tensor


def gated_delta_rule(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    layout = layer.layout
    pages = layer.blocks[:, : layout.page_bytes]
    first_page, offset_in_page = divmod(layer.offset_bytes, layout.page_bytes)
    num_pages = -(-(offset_in_page + layout.layer_bytes) // layout.page_bytes)

    assert batch.runs is not None
    for first_row, num_tokens, start, boundary, table_start in batch.runs.tolist():
        if num_tokens == 0:
            continue
        page_ids = batch.block_tables[table_start + first_page :][:num_pages]
        state_pages = pages[page_ids]
        state = state_pages.view(-1)[offset_in_page : offset_in_page + layout.layer_bytes]
        rows = slice(first_row, first_row + num_tokens)
        _advance(state, layer, inputs[rows], start, boundary, out[rows])
        pages[page_ids] = state_pages


def _advance(
    state: Tensor, layer: DeltaLayer, inputs: Tensor, start: int, boundary: int, out: Tensor
) -> None:
    """Computes the tokens from position `start` on, and saves the state as it is at `boundary`."""
    layout = layer.layout
    config = layout.config
    end = start + len(inputs)
    num_earlier_taps = config.taps - 1

    saved_matrices = state[: layout.position_offset_bytes].view(torch.float32)
    saved_matrices = saved_matrices.view(config.value_heads, config.key_size, config.value_size)
    saved_position = state[layout.position_offset_bytes :][:4].view(torch.float32)
    replay_buffer = state[layout.replay_offset_bytes :].view(inputs.dtype)
    replay_buffer = replay_buffer[: layout.replay_rows * layout.replay_columns].view(layout.replay_rows, -1)

    # A new sequence's blocks still hold whatever was there before.
    replay_start = int(saved_position) if start > 0 else 0
    matrices = saved_matrices.clone() if replay_start > 0 else torch.zeros_like(saved_matrices)
    replay_positions = torch.arange(replay_start - num_earlier_taps, start, device=inputs.device)
    replayed = replay_buffer[replay_positions % layout.replay_rows]
    replayed.masked_fill_(replay_positions[:, None] < 0, 0)

    projections = _project(torch.cat([replayed, inputs]).float(), layer)
    for position, query, key, value, beta, decay in zip(range(replay_start, end), *projections, strict=True):
        matrices *= decay
        matrices.baddbmm_(key.mT, beta * (value - key @ matrices))
        if position >= start:
            out[position - start] = (query @ matrices).flatten()
        if position + 1 == boundary:
            saved_matrices.copy_(matrices)

    kept_positions = torch.arange(max(start, boundary - num_earlier_taps), end, device=inputs.device)
    replay_buffer[kept_positions % layout.replay_rows] = inputs[kept_positions - start]
    saved_position.fill_(boundary)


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
    decay = torch.exp(-a_log.exp() * functional.softplus(dt + dt_bias))
    return _Projections(
        query=l2_normalised(query) * config.key_size**-0.5,
        key=l2_normalised(key),
        value=value.reshape(num_tokens, num_heads, 1, -1),
        beta=beta_logits.sigmoid()[:, :, None, None],
        decay=decay[:, :, None, None],
    )
