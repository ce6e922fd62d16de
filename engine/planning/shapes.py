"""The shapes that passes are padded to, so that a few captured graphs serve them."""

from engine.core.hardware import Hardware
from engine.core.plan import PassShape
from engine.core.sizes import DType
from engine.core.spec import ModelSpec
from engine.core.tile import Tile
from engine.planning.cost import LAUNCH_S_PER_LAYER, matrix_time_s, read_time_s

_DECODES = (1, 2, 4, 8, 16, 32, 64)
MAX_PADDED_DECODES = _DECODES[-1]
_MIXED_TOKENS, _MIXED_DECODES, _MIXED_PREFILLS = (128, 256, 512), (8, 32, 64), 8
# Graphs take VRAM, so a replayed pass must be this much faster than a launched one.
_MIN_GAIN = 1.7


def decode_shapes(hardware: Hardware, sequences: int) -> tuple[PassShape, ...]:
    return tuple(PassShape(size, size) for size in _DECODES if hardware.fused and size <= sequences)


def padded_shapes(
    spec: ModelSpec,
    hardware: Hardware,
    dtype: DType,
    tiles: tuple[Tile, ...],
    step_tokens: int,
    sequences: int,
) -> tuple[PassShape, ...]:
    """Padding a prompt wastes arithmetic, so it is done only where launching would take longer than that."""
    if not hardware.fused or spec.moe:  # a prompt's pass waits for its experts
        return decode_shapes(hardware, sequences)
    layers = [tile for tile in tiles if tile.layer is not None]
    read_s, weights = read_time_s(hardware, sum(t.nbytes for t in layers)), sum(t.weights for t in layers)
    target_s = len(spec.layers) * LAUNCH_S_PER_LAYER / _MIN_GAIN
    mixed = [
        PassShape(tokens, decodes, _MIXED_PREFILLS)
        for tokens in _MIXED_TOKENS
        if tokens <= step_tokens and max(read_s, matrix_time_s(hardware, dtype, weights, tokens)) < target_s
        for decodes in _MIXED_DECODES
        if decodes + _MIXED_PREFILLS <= sequences
    ]
    return (*decode_shapes(hardware, sequences), *mixed)
