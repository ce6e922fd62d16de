"""Sizes what drafting needs: the slots for trees, and the forward pass that drafts from planes."""

from collections.abc import Sequence
from dataclasses import fields, replace

from engine.core.manifest import Manifest
from engine.core.plan import MAX_DRAFT_TOKENS, DraftPlan, Level, MemoryMap, PassPlan
from engine.core.sizes import ITEM_BYTES, DType
from engine.core.spec import ModelSpec
from engine.core.tile import Tile
from engine.planning import footprint
from engine.planning.placement import draft_tiles
from engine.planning.shapes import MAX_PADDED_DECODES, decode_shapes
from engine.planning.windows import window_buffers

# Draft trees may take one part in this many of the KV cache.
_KV_PARTS_FOR_TREES = 4
# What recurrent layers keep for draft trees may take one part in this many of the VRAM budget.
_BUDGET_PARTS_FOR_TREE_STATES = 32


def num_draft_rows(max_verified_rows: int) -> int:
    """Each row of a draft pass leads to at least two verified rows: its own, and one draft token's."""
    return max(min(MAX_PADDED_DECODES, max_verified_rows // 2), 1)


def num_tree_slots(
    specs: Sequence[ModelSpec],
    dtype: DType,
    *,
    max_verified_rows: int,
    kv_tokens: int,
    budget_bytes: int | None,
) -> int:
    """`specs` has the model's, and any draft model's."""
    # Some tokens are drafted but not verified, and more are drafted during the pass.
    num_slots = min(2 * max_verified_rows, max(kv_tokens // _KV_PARTS_FOR_TREES, MAX_DRAFT_TOKENS))
    slot_bytes = sum(
        buffer.nbytes for spec in specs for buffer in footprint.tree_state_buffers(spec, dtype, 1).values()
    )
    if slot_bytes:
        num_slots = min(num_slots, max_verified_rows)
    if slot_bytes and budget_bytes is not None:
        affordable_slots = budget_bytes // _BUDGET_PARTS_FOR_TREE_STATES // slot_bytes
        num_slots = min(num_slots, max(affordable_slots, MAX_DRAFT_TOKENS))
    return num_slots


def planes_draft(target: Level, max_verified_rows: int) -> DraftPlan | None:
    """Returns a draft that shares the target's weights and KV, if enough planes are resident.

    Its buffers are its own, so that it can run during the target's forward pass. Only those for the
    recurrent layers' trees are the target's.
    """
    tiles = draft_tiles(target.tiles)
    if tiles is None:
        return None
    hardware = target.hardware
    num_rows = num_draft_rows(max_verified_rows)
    buffers = footprint.activation_buffers(
        target.spec,
        target.dtype,
        num_tokens=num_rows,
        num_logit_rows=num_rows,
        max_model_len=target.max_model_len,
        num_state_blocks=target.num_state_blocks,
        num_tree_slots=target.num_tree_slots,
    )
    buffers |= window_buffers(
        target.windows,
        num_tokens=num_rows,
        num_chunks=num_rows,
        max_model_len=target.max_model_len,
        num_tree_slots=target.num_tree_slots,
    )

    def needs_unpacking(tile: Tile) -> bool:
        is_fused = tile.format.has_fused_matmul(num_rows, tile.columns, ITEM_BYTES[target.dtype])
        return not (hardware.fused and is_fused)

    buffers["unpacked"] = footprint.unpacking_buffer(filter(needs_unpacking, tiles), target.dtype)
    return replace(
        as_draft(target, is_separate_model=False),
        memory=MemoryMap(activation_bytes=footprint.activation_bytes(buffers)),
        tiles=tiles,
        manifest=Manifest({}, (range(0),)),
        buffers=buffers,
        num_ring_slots=0,
        max_step_tokens=num_rows,
        max_sequences=num_rows,
        padded_shapes=decode_shapes(hardware, num_rows, has_trees=True),
        uses_cuda_graphs=hardware.fused,
    )


def as_draft(level: Level, is_separate_model: bool) -> DraftPlan:
    values = {each.name: getattr(level, each.name) for each in fields(PassPlan)}
    return DraftPlan(**values, is_separate_model=is_separate_model)
