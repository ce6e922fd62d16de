"""Chooses the sizes of forward passes: the token budget of a step, and the padded shapes."""

from engine.core.expert_cache import ExpertCache
from engine.core.hardware import Hardware
from engine.core.plan import PassShape
from engine.core.sizes import DType
from engine.core.spec import ModelSpec
from engine.core.tile import Tile
from engine.planning.cost import LAUNCH_S_PER_LAYER, arithmetic_time_s, read_time_s, unpack_time_s
from engine.planning.footprint import activation_bytes_per_token

_DECODE_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
MAX_PADDED_DECODES = _DECODE_BATCH_SIZES[-1]

# The shapes of passes that mix prefill with decode.
_MIXED_TOKEN_COUNTS = (128, 256, 512)
_MIXED_DECODE_COUNTS = (8, 32, 64)
_MIXED_NUM_PREFILLS = 8
# CUDA graphs take VRAM, so a replayed pass must be this much faster than a launched one.
_MIN_GRAPH_SPEEDUP = 2.6

_STEP_TOKEN_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# Smaller matmuls leave the GPU's arithmetic partly idle.
_MIN_EFFICIENT_STEP_TOKENS = 256
# A prefill chunk may make a pass this long, even if no transfer hides the time.
_TOLERABLE_PASS_S = 0.1
_TOLERABLE_PREFILL_ONLY_PASS_S = 0.5
# A chunk is long enough that unpacking the weights takes no more than this share of its pass.
_MAX_UNPACKING_SHARE = 0.1
# Rounding down to a power of two could waste half of each pass. This rounds to the nearest.
_ROUND_TO_NEAREST = 1.4
# The activations may take one part in this many of the VRAM budget.
_BUDGET_PARTS_FOR_ACTIVATIONS = 32


def choose_step_tokens(
    spec: ModelSpec,
    hardware: Hardware,
    dtype: DType,
    tiles: tuple[Tile, ...],
    experts: ExpertCache | None,
    *,
    budget_bytes: int | None,
    prefill_only: bool,
) -> int:
    """Returns a step's token budget: about as many tokens as compute while the link is busy anyway.

    On several cards a step has a micro-batch of that size for each. `budget_bytes` is the smallest card's.
    """
    num_weights = sum(tile.num_weights for tile in tiles if tile.layer is not None)
    streamed_bytes = sum(tile.streamed_bytes for tile in tiles)
    if experts:
        num_weights += experts.total_active_weights
        streamed_bytes += experts.total_host_bytes

    link_s = streamed_bytes / hardware.link_bytes_per_s
    unpack_s = sum(unpack_time_s(hardware, dtype, tile) for tile in tiles)
    tolerable_s = _TOLERABLE_PREFILL_ONLY_PASS_S if prefill_only else _TOLERABLE_PASS_S
    # Each card computes only its own part of a micro-batch while its link is busy.
    pass_s = max(hardware.num_gpus * link_s, tolerable_s, unpack_s / _MAX_UNPACKING_SHARE)

    token_s = arithmetic_time_s(hardware, dtype, num_weights, num_tokens=1)
    max_tokens = hardware.num_gpus * max(_ROUND_TO_NEAREST * pass_s / token_s, _MIN_EFFICIENT_STEP_TOKENS)
    if budget_bytes is not None:
        affordable_bytes = budget_bytes / _BUDGET_PARTS_FOR_ACTIVATIONS
        max_tokens = min(max_tokens, affordable_bytes / activation_bytes_per_token(spec, dtype))
    return max((count for count in _STEP_TOKEN_COUNTS if count <= max_tokens), default=_STEP_TOKEN_COUNTS[0])


def decode_shapes(hardware: Hardware, num_logit_rows: int, has_trees: bool = False) -> tuple[PassShape, ...]:
    """Returns the shapes that decode-only passes are padded to."""
    if not hardware.fused:
        return ()
    return tuple(
        PassShape(num_tokens=size, num_decodes=size, has_trees=has_trees)
        for size in _DECODE_BATCH_SIZES
        if size <= num_logit_rows
    )


def padded_shapes(
    spec: ModelSpec,
    hardware: Hardware,
    dtype: DType,
    tiles: tuple[Tile, ...],
    *,
    step_tokens: int,
    num_logit_rows: int,
    has_trees: bool,
) -> tuple[PassShape, ...]:
    """Returns the shapes that passes are padded to, so that a few CUDA graphs serve them."""
    shapes = decode_shapes(hardware, num_logit_rows)
    shapes += _mixed_shapes(spec, hardware, dtype, tiles, step_tokens, num_logit_rows)
    if has_trees:
        shapes += decode_shapes(hardware, num_logit_rows, has_trees=True)
    return shapes


def _mixed_shapes(
    spec: ModelSpec,
    hardware: Hardware,
    dtype: DType,
    tiles: tuple[Tile, ...],
    step_tokens: int,
    num_logit_rows: int,
) -> tuple[PassShape, ...]:
    """Padding a prompt wastes arithmetic, so it is done only where launching would take longer."""
    # A mixture's prefill pass waits for its experts, so it cannot be one graph.
    if not hardware.fused or spec.moe:
        return ()

    layer_tiles = [tile for tile in tiles if tile.layer is not None]
    read_s = read_time_s(hardware, sum(tile.nbytes for tile in layer_tiles))
    num_weights = sum(tile.num_weights for tile in layer_tiles)
    launch_s = len(spec.layers) * LAUNCH_S_PER_LAYER
    shapes = []
    for num_tokens in _MIXED_TOKEN_COUNTS:
        replay_s = max(read_s, arithmetic_time_s(hardware, dtype, num_weights, num_tokens))
        if num_tokens > step_tokens or replay_s >= launch_s / _MIN_GRAPH_SPEEDUP:
            continue
        for num_decodes in _MIXED_DECODE_COUNTS:
            if num_decodes + _MIXED_NUM_PREFILLS <= num_logit_rows:
                shapes.append(PassShape(num_tokens, num_decodes, _MIXED_NUM_PREFILLS))
    return tuple(shapes)
