"""The device memory that weights and a pass take."""

from collections.abc import Iterable, Mapping

from engine.core.buffers import SHARING_BUFFERS, Buffer, vector_buffer
from engine.core.expert_cache import ExpertCache, slot_table_buffers
from engine.core.hardware import Hardware
from engine.core.plan import SAMPLING_SLICE_ROWS, DraftPlan, input_sizes
from engine.core.planes import index_buffers, slice_weights
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, KiB, MiB, round_up
from engine.core.spec import ModelSpec
from engine.core.state import REPLAY_BUFFER_TOKENS, StateLayout
from engine.core.tile import Tile

# By NVML on an H200, whose many multiprocessors should make its context larger than a 16 GB card's.
_CUDA_RUNTIME_BYTES = 880 * MiB
_GRAPH_BYTES = 128 * KiB
# The loader's staged tile, split attention's partial sums, and the slack of torch's allocator.
_CUDA_SCRATCH_BYTES = 96 * MiB
# For each weight of the slice that torch's ops are packing or unpacking.
_PACKING_BYTES = 24
# A draft's graphs are whole passes, and its stream has its own cuBLAS workspace and allocator blocks.
_DRAFT_GRAPH_BYTES, _DRAFT_STREAM_BYTES = 4 * MiB, 40 * MiB


def resident_bytes(
    spec: ModelSpec, dtype: DType, tiles: tuple[Tile, ...], experts: ExpertCache | None
) -> int:
    planes = (nbytes for tile in tiles for nbytes in tile.plane_bytes[: tile.resident_planes])
    packed = {tile.matrix for tile in tiles if tile.packed}
    buffers = [vector_buffer(vector, dtype) for vector in spec.vectors]
    buffers += [each for m in spec.matrices if m.name in packed for each in index_buffers(m.rows, m.columns)]
    if experts:
        buffers += slot_table_buffers(experts)
        indexed = spec.experts if experts.tiles[0].packed else ()
        buffers += [each for matrix in indexed for each in index_buffers(matrix.rows, matrix.columns)]
    return sum(round_up(n, DEVICE_ALIGNMENT_BYTES) for n in planes) + sum(each.nbytes for each in buffers)


def unpacking_buffer(tiles: Iterable[Tile], dtype: DType) -> Buffer:
    return Buffer((max((tile.cut_weights for tile in tiles if not tile.raw), default=0),), dtype)


def step_buffers(
    spec: ModelSpec, dtype: DType, tokens: int, sequences: int, context: int, state_blocks: int
) -> dict[str, Buffer]:
    """Every tensor that a pass reads or writes. Fixed addresses make passes replayable as graphs."""
    buffers = {
        "inputs": Buffer((sum(input_sizes(tokens, sequences, context, state_blocks)),), "int32"),
        "frequencies": Buffer((len(spec.ropes), spec.rotary_size // 2), "float32"),
        "rotations": Buffer((len(spec.ropes), tokens, 2, spec.rotary_size // 2), "float32"),
        # The residual and what is added to it can pass float16's largest value.
        "residual": Buffer((tokens, spec.hidden), "float32"),
        "branch": Buffer((tokens, spec.hidden), "float32"),
        "normed": Buffer((tokens, spec.hidden), dtype),
        "qkv": Buffer((tokens, (spec.heads * (1 + spec.gated) + 2 * spec.kv_heads) * spec.head_size), dtype),
        "attended": Buffer((tokens, spec.heads * spec.head_size), dtype),
        "gate_up": Buffer((tokens, 2 * spec.mlp), dtype),
        "last": Buffer((sequences, spec.hidden), dtype),
        "logits": Buffer((sequences, spec.vocabulary), "float32"),
    }
    if delta := spec.gated_delta:
        buffers["delta_in"] = Buffer(
            (tokens, delta.values + StateLayout(delta, dtype, 0, 0).replay_columns), dtype
        )
        buffers["recalled"] = Buffer((tokens, delta.values), dtype)
    if mixture := spec.moe:
        buffers |= {
            "scores": Buffer((tokens, mixture.experts + mixture.shared), "float32"),
            "chosen": Buffer((tokens, mixture.active), "int32"),
            "shares": Buffer((tokens, mixture.active), "float32"),
            "member_counts": Buffer((mixture.experts,), "int32"),
            "members": Buffer((mixture.experts, tokens), "int32"),
            "expert_gate_up": Buffer((tokens * mixture.active, 2 * mixture.mlp), dtype),
            "expert_results": Buffer((tokens * mixture.active, spec.hidden), dtype),
        }
    return buffers


def activation_bytes(buffers: Mapping[str, Buffer]) -> int:
    shared = [each.nbytes for name, each in buffers.items() if name in SHARING_BUFFERS]
    return sum(each.nbytes for each in buffers.values()) - sum(shared) + max(shared)


def scratch_bytes(
    spec: ModelSpec, hardware: Hardware, dtype: DType, tiles: tuple[Tile, ...], tokens: int, context: int
) -> int:
    nbytes = 3 * SAMPLING_SLICE_ROWS * spec.vocabulary * 4
    # The CPU's BLAS repacks the tile that it multiplies by.
    cut_weights = max(tile.cut_weights for tile in tiles)
    nbytes += 2 * cut_weights * ITEM_BYTES[dtype] if hardware.is_cpu else _CUDA_SCRATCH_BYTES
    if hardware.is_cpu and not all(tile.raw for tile in tiles):
        nbytes += _PACKING_BYTES * min(slice_weights(on_cpu=True), cut_weights)
    if not hardware.fused:  # the reference ops also make float32 copies of activations
        nbytes += context * attention_scratch_bytes(spec, dtype, tokens)
        nbytes += 16 * tokens * spec.heads * spec.head_size
        if delta := spec.gated_delta:
            nbytes += 4 * (
                8 * (tokens + REPLAY_BUFFER_TOKENS) * delta.channels + 3 * delta.values * delta.key_size
            )
        if mixture := spec.moe:
            nbytes += 12 * tokens * max(spec.hidden, 2 * mixture.mlp)
    return nbytes


def attention_scratch_bytes(spec: ModelSpec, dtype: DType, tokens: int) -> int:
    """For each token of context, the reference ops make a mask and gather one layer's KV."""
    return 6 * tokens + 4 * spec.kv_heads * spec.head_size * ITEM_BYTES[dtype]


def runtime_bytes(hardware: Hardware, tiles: tuple[Tile, ...], captures: int) -> int:
    """Each captured pass is one graph, and one more for every matrix that streams."""
    graphs = captures * (1 + len({tile.matrix for tile in tiles if tile.streamed}))
    return 0 if hardware.is_cpu else _CUDA_RUNTIME_BYTES + graphs * _GRAPH_BYTES


def draft_runtime_bytes(draft: DraftPlan) -> int:
    return 0 if draft.hardware.is_cpu else _DRAFT_STREAM_BYTES + len(draft.padded_shapes) * _DRAFT_GRAPH_BYTES
