"""Builds a level from its tiles and the size of its KV cache, whether the result fits or not."""

from dataclasses import dataclass, field, replace

from engine.core.expert_cache import ExpertCache
from engine.core.formats.base import WeightFormat
from engine.core.formats.cells import choose_cell_format
from engine.core.formats.packed import choose_packed_format
from engine.core.hardware import Hardware
from engine.core.plan import (
    BLOCK_TOKENS,
    MAX_DRAFT_TOKENS,
    DraftMethod,
    DraftPlan,
    KvDType,
    Level,
    MemoryMap,
    Speculation,
    blocks_for,
    kv_tokens_in,
)
from engine.core.settings import EngineSettings
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, round_up
from engine.core.spec import HEAD, ModelSpec
from engine.core.state import StateLayout
from engine.core.tile import Tile
from engine.core.windows import WindowLayout
from engine.planning import footprint
from engine.planning.cost import pass_time_s
from engine.planning.draft_plans import as_draft, drafter_draft, num_draft_rows, num_tree_slots, planes_draft
from engine.planning.manifests import lay_out_host
from engine.planning.placement import TILE_BYTES, cut_tiles
from engine.planning.shapes import MAX_PADDED_DECODES, choose_step_tokens, decode_shapes, padded_shapes
from engine.planning.windows import block_values_per_token, choose_windows, kv_tokens_to_hold, window_buffers

RING_SLOTS = 4
MAX_SEQUENCES = 128
MIN_KV_TOKENS = 4096
"""Weights stream before the KV cache gets smaller than this, unless the budget is tiny."""
AMPLE_KV_TOKENS = 16384
"""A KV cache of this size is enough for a burst of ordinary requests."""

_AMPLE_SEQUENCES = 32
# If a layer's weights take this long to stream, that hides the launch of its kernels, and
# CUDA graphs would only take VRAM.
_LAUNCHES_HIDDEN_S_PER_LAYER = 0.002
# The most rows of logits for verifying drafts, in a pass that need not fit a CUDA graph.
_MAX_VERIFIED_ROWS = 256
# The logits may take one part in this many of the VRAM budget.
_BUDGET_PARTS_FOR_LOGITS = 32
# The reference attention's scratch may take one part in this many of the VRAM budget.
_BUDGET_PARTS_FOR_SCRATCH = 32
# Drafting during a pass is worth its cost only if the link is busy for this many draft passes.
_MIN_OVERLAPPED_DRAFT_STEPS = 4


@dataclass(frozen=True, slots=True)
class LevelBudget:
    """What a base level provides for the levels above it, which work in its buffers."""

    kv_tokens: int
    """The size of the top level's KV cache."""
    step_tokens: int
    shared_memory: MemoryMap = field(default_factory=MemoryMap)
    """The most that any level needs of the memory that is not resized between levels."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Limits:
    """The limits that size a level's buffers."""

    num_kv_blocks: int
    max_model_len: int
    max_step_tokens: int
    max_sequences: int
    max_verified_rows: int
    """The most rows of logits in a pass that verifies drafts."""
    num_tree_slots: int
    wants_cuda_graphs: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class LevelBuilder:
    spec: ModelSpec
    draft_spec: ModelSpec | None
    hardware: Hardware
    settings: EngineSettings
    dtype: DType
    budget_bytes: int | None
    """None on the CPU without --vram, where every level fits."""
    prefill_only: bool = False
    tile_bytes: int = TILE_BYTES
    ring_slots: int = RING_SLOTS
    source: DraftMethod | None = None
    experts: ExpertCache | None = None
    level_budget: LevelBudget | None = None
    """None builds a level whose KV cache has a fixed size."""
    max_fixed_kv_tokens: int = AMPLE_KV_TOKENS
    """The largest fixed KV cache for which weights are made to stream."""
    windows: WindowLayout = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "windows", choose_windows(self.spec, self.draft_spec))

    @property
    def kv_dtype(self) -> KvDType:
        return "fp8" if self.settings.kv_dtype == "fp8" else self.dtype

    @property
    def kv_bytes_per_token(self) -> int:
        """This includes a draft model's KV."""
        num_values = block_values_per_token(self.spec, self.draft_spec, self.windows)
        return self.windows.blocks_per_position * num_values * ITEM_BYTES[self.kv_dtype]

    @property
    def block_bytes(self) -> int:
        nbytes = BLOCK_TOKENS * self.kv_bytes_per_token // self.windows.blocks_per_position
        return round_up(nbytes, DEVICE_ALIGNMENT_BYTES)

    @property
    def num_state_blocks(self) -> int:
        """The KV blocks that one sequence's recurrent state takes, a draft model's included."""
        layouts = [self._state_layout(spec) for spec in (self.spec, self.draft_spec) if spec]
        return max((layout.end_page for layout in layouts if layout), default=0)

    @property
    def can_draft_from_planes(self) -> bool:
        return not self.spec.has_4_bit_weights and not self.spec.moe

    @property
    def streamable_matrices(self) -> set[str]:
        """An MTP head drafts with the output head, so that stays resident."""
        names = {matrix.name for matrix in self.spec.matrices}
        return names - {HEAD} if self.source == "mtp" else names

    @property
    def max_model_len(self) -> int:
        return self.settings.max_model_len or self.spec.exact_context

    @property
    def max_useful_kv_tokens(self) -> int:
        """No load could fill a larger KV cache."""
        return self.tokens_with_states(MAX_SEQUENCES * self.max_model_len, MAX_SEQUENCES)

    @property
    def ample_kv_tokens(self) -> int:
        return min(self.tokens_with_states(AMPLE_KV_TOKENS, _AMPLE_SEQUENCES), self.max_useful_kv_tokens)

    def tokens_with_states(self, num_tokens: int, num_sequences: int) -> int:
        """Returns the size of a KV cache that holds these tokens and these sequences' states.

        Every KV cache has room for one state beyond its size in tokens.
        """
        return num_tokens + (num_sequences - 1) * self.num_state_blocks * BLOCK_TOKENS

    def num_kv_blocks(self, default_tokens: int) -> int:
        """Returns the blocks of a KV cache of this size, unless the settings ask for another."""
        min_tokens = 2
        if self.settings.max_model_len and not self.level_budget:
            min_tokens = kv_tokens_to_hold(self.windows, self.settings.max_model_len)
        num_tokens = max(min(default_tokens, self.max_useful_kv_tokens), min_tokens)
        return self.blocks_of_size(self.settings.kv_tokens or num_tokens)

    def blocks_of_size(self, kv_tokens: int) -> int:
        """Returns the blocks of a KV cache that holds so many tokens of every layer, and one state."""
        return blocks_for(kv_tokens) * self.windows.blocks_per_position + self.num_state_blocks

    def affordable_context(self, num_pass_tokens: int) -> int:
        """Returns the longest context worth having. The reference attention needs scratch for all of it."""
        if self.hardware.fused or self.budget_bytes is None:
            return self.max_model_len
        token_bytes = footprint.attention_scratch_bytes(self.spec, self.dtype, num_pass_tokens)
        return self.budget_bytes // _BUDGET_PARTS_FOR_SCRATCH // token_bytes

    def packed_formats(self) -> dict[str, WeightFormat]:
        """Returns the packed format of each matrix that can be packed, by its name."""
        # A mixture would gain room for only a few experts by unpacking a whole matrix in every pass.
        must_be_fused = self.spec.moe is not None
        formats: dict[str, WeightFormat] = {}
        for matrix in self.spec.matrices:
            packed_format = choose_packed_format(self.spec, matrix, self.dtype)
            if packed_format is None:
                continue
            if not must_be_fused or packed_format.has_fused_matmul(1, matrix.columns, ITEM_BYTES[self.dtype]):
                formats[matrix.name] = packed_format
        return formats

    def cell_formats(self) -> dict[str, WeightFormat]:
        """Returns the cell format of each matrix that can have one, by its name."""
        formats: dict[str, WeightFormat] = {}
        for matrix in self.spec.matrices:
            if cell_format := choose_cell_format(self.spec, matrix, self.dtype):
                formats[matrix.name] = cell_format
        return formats

    def can_serve(self, level: Level) -> bool:
        """Returns whether the level fits, and drafts from planes if this builder is to."""
        lacks_planes = self.source == "planes" and level.speculation is None
        return level.fits and not lacks_planes

    def build(self, tiles: tuple[Tile, ...], num_kv_blocks: int) -> Level:
        """Returns a level with buffers of its own.

        It does not speculate if its source is planes and too few of them are resident.
        """
        kv_tokens = kv_tokens_in(num_kv_blocks - self.num_state_blocks, self.windows)
        if self.level_budget:
            step_tokens = self.level_budget.step_tokens
            top_kv_tokens = max(kv_tokens, self.level_budget.kv_tokens)
        else:
            step_tokens = self._step_tokens(tiles)
            top_kv_tokens = kv_tokens
        step_tokens = min(step_tokens, kv_tokens)

        wants_cuda_graphs = self._wants_cuda_graphs(tiles)
        max_sequences = self._max_sequences(top_kv_tokens, step_tokens)
        max_verified_rows = self._max_verified_rows(max_sequences, wants_cuda_graphs)
        limits = _Limits(
            num_kv_blocks=num_kv_blocks,
            max_model_len=self._context(top_kv_tokens, step_tokens + max_verified_rows),
            max_step_tokens=step_tokens,
            max_sequences=max_sequences,
            max_verified_rows=max_verified_rows,
            num_tree_slots=self._num_tree_slots(max_verified_rows, top_kv_tokens),
            wants_cuda_graphs=wants_cuda_graphs,
        )
        return self._build_level(tiles, limits)

    def build_above(self, base_level: Level, tiles: tuple[Tile, ...], num_kv_blocks: int) -> Level:
        """Returns a level that works in the base level's buffers."""
        limits = _Limits(
            num_kv_blocks=num_kv_blocks,
            max_model_len=base_level.max_model_len,
            max_step_tokens=base_level.max_step_tokens,
            max_sequences=base_level.max_sequences,
            max_verified_rows=base_level.max_pass_tokens - base_level.max_step_tokens,
            num_tree_slots=base_level.num_tree_slots,
            wants_cuda_graphs=self._wants_cuda_graphs(tiles),
        )
        return self._build_level(tiles, limits)

    def _step_tokens(self, tiles: tuple[Tile, ...]) -> int:
        return choose_step_tokens(
            self.spec,
            self.hardware,
            self.dtype,
            tiles,
            self.experts,
            budget_bytes=self.budget_bytes,
            prefill_only=self.prefill_only,
        )

    def _context(self, kv_tokens: int, num_pass_tokens: int) -> int:
        """Returns the context for a KV cache of this size. Sliding windows may make it the larger."""
        num_blocks = kv_tokens // BLOCK_TOKENS * self.windows.blocks_per_position
        longest_tokens = self.windows.longest_sequence(num_blocks) * BLOCK_TOKENS
        if not self.settings.max_model_len:
            longest_tokens = min(longest_tokens, self.affordable_context(num_pass_tokens))
        return min(self.max_model_len, max(kv_tokens, longest_tokens))

    def _max_sequences(self, kv_tokens: int, step_tokens: int) -> int:
        state_blocks = self.num_state_blocks
        # Each sequence takes at least one block of KV, and its state.
        num_held = (blocks_for(kv_tokens) + state_blocks) // (1 + state_blocks)
        if state_blocks:
            # States make the count small, so it is rounded up to a power of two, not down.
            num_held = 2 * num_held - 1
        return self._affordable_logit_rows(min(MAX_SEQUENCES, num_held, step_tokens))

    def _max_verified_rows(self, max_sequences: int, wants_cuda_graphs: bool) -> int:
        if self.source is None:
            return 0
        num_rows = _MAX_VERIFIED_ROWS
        if self.hardware.fused and wants_cuda_graphs:
            num_rows = MAX_PADDED_DECODES
        if self.source == "ngram" or self.prefill_only:
            # These drafts pay too rarely to be worth a larger buffer of logits.
            existing_rows = max_sequences
            if self.num_state_blocks:
                existing_rows = max(existing_rows, MAX_DRAFT_TOKENS + 1)
            num_rows = min(num_rows, existing_rows)
        return self._affordable_logit_rows(num_rows)

    def _num_tree_slots(self, max_verified_rows: int, kv_tokens: int) -> int:
        if self.source != "planes" and self.draft_spec is None:
            return 0
        return num_tree_slots(
            [spec for spec in (self.spec, self.draft_spec) if spec],
            self.dtype,
            max_verified_rows=max_verified_rows,
            kv_tokens=kv_tokens,
            budget_bytes=self.budget_bytes,
        )

    def _affordable_logit_rows(self, num_rows: int) -> int:
        """Returns a power of two, so that any batch has room for its padding."""
        if self.budget_bytes is not None:
            row_bytes = self.spec.vocabulary * ITEM_BYTES["float32"]
            affordable_rows = self.budget_bytes // _BUDGET_PARTS_FOR_LOGITS // row_bytes
            num_rows = min(num_rows, max(affordable_rows, 1))
        return 1 << (num_rows.bit_length() - 1)

    def _link_time_s(self, tiles: tuple[Tile, ...]) -> float:
        return sum(tile.streamed_bytes for tile in tiles) / self.hardware.link_bytes_per_s

    def _wants_cuda_graphs(self, tiles: tuple[Tile, ...]) -> bool:
        return self._link_time_s(tiles) < len(self.spec.layers) * _LAUNCHES_HIDDEN_S_PER_LAYER

    def _state_layout(self, spec: ModelSpec) -> StateLayout | None:
        if spec.gated_delta is None:
            return None
        # A draft model's state follows the target model's.
        first_page = 0
        if spec is not self.spec and (target_layout := self._state_layout(self.spec)):
            first_page = target_layout.end_page
        num_layers = len(spec.layers) - spec.attention_layers
        return StateLayout(spec.gated_delta, self.dtype, num_layers, self.block_bytes, first_page)

    def _build_level(self, tiles: tuple[Tile, ...], limits: _Limits) -> Level:
        level = self._build_pass(self.spec, tiles, limits)
        speculation = self._build_speculation(level, limits)

        draft_bytes = 0
        runtime_bytes = level.memory.runtime_bytes
        if speculation and speculation.draft:
            draft_bytes = speculation.draft.memory.arena_bytes
            runtime_bytes += footprint.draft_runtime_bytes(speculation.draft)
        if self.level_budget:
            draft_bytes = max(draft_bytes, self.level_budget.shared_memory.draft_bytes)
            runtime_bytes = max(runtime_bytes, self.level_budget.shared_memory.runtime_bytes)

        memory = replace(
            level.memory,
            kv_bytes=limits.num_kv_blocks * self.block_bytes,
            draft_bytes=draft_bytes,
            runtime_bytes=runtime_bytes,
        )
        budget_bytes = self.budget_bytes or memory.total_bytes
        return replace(level, memory=memory, speculation=speculation, budget_bytes=budget_bytes)

    def _build_pass(self, spec: ModelSpec, tiles: tuple[Tile, ...], limits: _Limits) -> Level:
        """Returns one model's forward pass. Its memory leaves out the KV cache and any draft."""
        hardware = self.hardware
        dtype = self.dtype
        experts = self.experts if spec.moe else None
        all_tiles = (*tiles, *experts.total_tiles) if experts else tiles

        # Draft tokens have room of their own, so that prompts never crowd them out.
        num_tokens = limits.max_step_tokens + limits.max_verified_rows
        num_logit_rows = max(limits.max_sequences, limits.max_verified_rows)
        if spec is not self.spec:
            num_logit_rows = max(limits.max_sequences, num_draft_rows(limits.max_verified_rows))
        buffers = footprint.activation_buffers(
            spec,
            dtype,
            num_tokens=num_tokens,
            num_logit_rows=num_logit_rows,
            max_model_len=limits.max_model_len,
            num_state_blocks=self.num_state_blocks,
            num_tree_slots=limits.num_tree_slots,
        )
        buffers |= footprint.tree_state_buffers(spec, dtype, limits.num_tree_slots)
        windows = self.windows if spec is self.spec else WindowLayout()
        buffers |= window_buffers(
            windows,
            num_tokens=num_tokens,
            num_chunks=num_logit_rows,
            max_model_len=limits.max_model_len,
            num_tree_slots=limits.num_tree_slots,
        )
        buffers["unpacked"] = footprint.unpacking_buffer(all_tiles, dtype)

        shapes = padded_shapes(spec, hardware, dtype, tiles, limits.max_step_tokens, num_logit_rows)
        if limits.num_tree_slots:
            shapes += decode_shapes(hardware, num_logit_rows, has_trees=True)
        uses_cuda_graphs = hardware.fused and limits.wants_cuda_graphs
        num_captured_shapes = len(shapes) if uses_cuda_graphs else 0
        ring_slot_bytes = round_up(max(tile.streamed_bytes for tile in tiles), DEVICE_ALIGNMENT_BYTES)
        memory = MemoryMap(
            activation_bytes=footprint.activation_bytes(buffers),
            resident_bytes=footprint.resident_bytes(spec, dtype, tiles, experts),
            expert_bytes=experts.total_slot_bytes if experts else 0,
            ring_bytes=self.ring_slots * ring_slot_bytes,
            scratch_bytes=footprint.scratch_bytes(
                spec, hardware, dtype, all_tiles, num_tokens, limits.max_model_len
            ),
            runtime_bytes=footprint.runtime_bytes(hardware, tiles, num_captured_shapes),
        )
        return Level(
            spec=spec,
            hardware=hardware,
            dtype=dtype,
            kv_dtype=self.kv_dtype,
            budget_bytes=self.budget_bytes or memory.total_bytes,
            memory=memory,
            tiles=tiles,
            manifest=lay_out_host(spec, ITEM_BYTES[dtype], tiles, experts),
            buffers=buffers,
            num_ring_slots=self.ring_slots if ring_slot_bytes else 0,
            num_kv_blocks=limits.num_kv_blocks,
            max_model_len=limits.max_model_len,
            max_step_tokens=limits.max_step_tokens,
            max_sequences=limits.max_sequences,
            padded_shapes=shapes,
            uses_cuda_graphs=uses_cuda_graphs,
            experts=experts,
            state=self._state_layout(spec),
            num_tree_slots=limits.num_tree_slots,
            num_state_blocks=self.num_state_blocks,
            windows=windows,
        )

    def _build_speculation(self, target: Level, limits: _Limits) -> Speculation | None:
        if self.source is None:
            return None
        speculation = Speculation(
            source=self.source,
            num_draft_tokens=self.settings.draft_tokens,
            max_verified_rows=limits.max_verified_rows,
        )
        if self.source == "planes":
            draft = planes_draft(target, limits.max_verified_rows)
            if draft is None:
                return None
        elif self.draft_spec is not None and self.draft_spec.drafter:
            draft = drafter_draft(self.draft_spec, target, limits.max_verified_rows, self.tile_bytes)
            return replace(speculation, draft=draft)
        elif self.draft_spec is not None:
            draft = self._build_draft_model(self.draft_spec, limits)
        else:
            # This source proposes tokens without a forward pass.
            return speculation

        link_is_slow = self._link_time_s(target.tiles) > _MIN_OVERLAPPED_DRAFT_STEPS * pass_time_s(draft)
        can_overlap_drafting = (
            self.hardware.overlap
            and link_is_slow
            # With recurrent layers each slot takes VRAM, so the slots all go to the tree that is verified.
            and not target.num_state_blocks
            # How far such drafting gets depends on times, and a fixed length must not.
            and self.settings.draft_tokens is None
        )
        return replace(speculation, draft=draft, can_overlap_drafting=can_overlap_drafting)

    def _build_draft_model(self, spec: ModelSpec, limits: _Limits) -> DraftPlan:
        tiles = cut_tiles(spec, ITEM_BYTES[self.dtype], self.tile_bytes)
        draft_limits = replace(limits, wants_cuda_graphs=True)
        return as_draft(self._build_pass(spec, tiles, draft_limits), is_separate_model=True)
