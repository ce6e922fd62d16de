"""The gated delta rule in plain torch, a token at a time. `engine.core.state` has the state's layout."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.core.state import StateLayout
from engine.device.batch import Batch

LENGTH_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class DeltaLayer:
    blocks: Tensor
    """The bytes of every block of the pool."""
    layout: StateLayout
    offset_bytes: int
    """Of this layer, in any state."""
    taps: Tensor
    """float32 [channel, tap]: the convolution, oldest token first."""
    decay: Tensor
    """float32: for each head the logarithm of its decay's scale, then for each its rate's bias."""


def gated_delta_rule(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    layout, pages = layer.layout, layer.blocks[:, : layer.layout.page_bytes]
    first_page, skipped = divmod(layer.offset_bytes, layout.page_bytes)
    page_count = -(-(skipped + layout.layer_bytes) // layout.page_bytes)
    assert batch.runs is not None
    for row, count, start, boundary, table_start in batch.runs.tolist():
        if count:
            table = batch.block_tables[table_start + first_page :][:page_count]
            own, rows = pages[table], slice(row, row + count)
            _advance(own.view(-1)[skipped:], layer, inputs[rows], start, boundary, out[rows])
            pages[table] = own


def _advance(
    state: Tensor, layer: DeltaLayer, inputs: Tensor, start: int, boundary: int, out: Tensor
) -> None:
    """`inputs` are those of the tokens from `start` on. The state is left at `boundary`."""
    layout, shape, end = layer.layout, layer.layout.shape, start + len(inputs)
    stored, position, tape = state[: layout.layer_bytes].tensor_split(
        [layout.position_offset_bytes, layout.replay_offset_bytes]
    )
    stored, position = stored.view(torch.float32).view(shape.value_heads, shape.key_size, -1), position[:4]
    tape = tape.view(inputs.dtype)[: layout.replay_rows * layout.replay_columns].view(layout.replay_rows, -1)
    first = int(position.view(torch.float32)) if start else 0
    matrices = stored.clone() if first else torch.zeros_like(stored)

    earlier = torch.arange(first - shape.taps + 1, start, device=inputs.device)
    taped = tape[earlier % layout.replay_rows].masked_fill_(earlier[:, None] < 0, 0)
    steps = zip(range(first, end), *_prepare(torch.cat([taped, inputs]).float(), layer), strict=True)
    for at, query, key, value, rate, decay in steps:
        matrices *= decay
        matrices.baddbmm_(key.mT, rate * (value - key @ matrices))
        if at >= start:
            out[at - start] = (query @ matrices).flatten()
        if at + 1 == boundary:
            stored.copy_(matrices)

    kept = torch.arange(max(start, boundary - shape.taps + 1), end, device=inputs.device)
    tape[kept % layout.replay_rows] = inputs[kept - start]
    position.view(torch.float32).fill_(boundary)


def _prepare(inputs: Tensor, layer: DeltaLayer) -> tuple[Tensor, ...]:
    """Queries, keys, values, writing rates and decays, each as [token, value head, 1, size].

    The inputs begin with those that only the convolution sees.
    """
    shape, heads = layer.layout.shape, layer.layout.shape.value_heads
    count, keys = len(inputs) - shape.taps + 1, shape.key_heads * shape.key_size
    mixed = inputs.new_zeros(count, shape.channels)
    for tap in range(shape.taps):
        mixed.addcmul_(inputs[tap : tap + count, : shape.channels], layer.taps[:, tap])
    query, key, value = functional.silu(mixed, inplace=True).tensor_split([keys, 2 * keys], dim=1)

    def unit(each: Tensor) -> Tensor:
        each = each.reshape(count, shape.key_heads, 1, -1)
        each = each * torch.rsqrt(each.square().sum(-1, keepdim=True) + LENGTH_EPSILON)
        return each.repeat_interleave(heads // shape.key_heads, dim=1)

    writing, decaying = inputs[-count:, shape.channels :][:, : 2 * heads].chunk(2, dim=1)
    log_scales, biases = layer.decay.chunk(2)
    decays = torch.exp(-log_scales.exp() * functional.softplus(decaying + biases))
    scalars = (each[:, :, None, None] for each in (writing.sigmoid(), decays))
    return unit(query) * shape.key_size**-0.5, unit(key), value.reshape(count, heads, 1, -1), *scalars
