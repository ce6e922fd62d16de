"""Everything that follows from a placement, a KV size and a source of drafts, whether it fits or not."""

from dataclasses import dataclass, field, fields, replace

from engine.core.expert_cache import ExpertCache
from engine.core.hardware import Hardware
from engine.core.manifest import Manifest
from engine.core.plan import (
    BLOCK_TOKENS,
    MAX_DRAFT_TOKENS,
    DraftPlan,
    DraftSource,
    KvDType,
    Level,
    MemoryMap,
    PassPlan,
    Speculation,
    blocks_for,
)
from engine.core.planes import fuses
from engine.core.settings import EngineSettings
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, round_up
from engine.core.spec import ModelSpec
from engine.core.state import StateLayout
from engine.core.tile import Tile
from engine.planning import footprint
from engine.planning.cost import matrix_time_s, pass_time_s, unpack_time_s
from engine.planning.manifests import lay_out_host
from engine.planning.placement import cut_tiles, top_planes
from engine.planning.shapes import MAX_PADDED_DECODES, decode_shapes, padded_shapes

MAX_SEQUENCES = 128
MIN_KV_TOKENS, AMPLE_KV_TOKENS = 4096, 16384
_AMPLE_SEQUENCES = 32
# A link this slow hides the launch of a layer's kernels, so graphs would only take VRAM.
_LAUNCHES_HIDDEN_S_PER_LAYER = 0.002
_STEP_TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# A prefill chunk may stretch a pass to this even when it does not ride free, and further if it is alone.
_TOLERABLE_PASS_S, _TOLERABLE_PREFILL_PASS_S = 0.1, 0.5
_EFFICIENT_STEP_TOKENS = 256
_UNPACKING_SHARE = 0.1
# Each verified token takes a row of logits. Where launches show, a pass must also fit a graph.
_VERIFIED_ROWS = 256


@dataclass(frozen=True, slots=True)
class LevelBudget:
    """What the foot of a ladder provides for the levels above it."""

    kv_tokens: int
    step_tokens: int
    shared: MemoryMap = field(default_factory=MemoryMap)
    """The most that any level needs of the memory that never moves."""


@dataclass(frozen=True, slots=True)
class Builder:
    spec: ModelSpec
    hardware: Hardware
    settings: EngineSettings
    dtype: DType
    budget_bytes: int | None
    tile_bytes: int
    ring_slots: int
    source: DraftSource | None
    draft_spec: ModelSpec | None
    prefill_only: bool = False
    """For a replica that hands every reply over after its first token."""
    reach: LevelBudget | None = None
    experts: ExpertCache | None = None
    roomy_tokens: int = AMPLE_KV_TOKENS
    """The most KV for which a fixed pool makes weights stream."""

    @property
    def kv_dtype(self) -> KvDType:
        return "fp8" if self.settings.kv_dtype == "fp8" else self.dtype

    @property
    def kv_bytes_per_token(self) -> int:
        """With a draft model's."""
        specs = [self.spec, self.draft_spec] if self.draft_spec else [self.spec]
        return sum(spec.kv_values_per_token for spec in specs) * ITEM_BYTES[self.kv_dtype]

    @property
    def block_bytes(self) -> int:
        return round_up(BLOCK_TOKENS * self.kv_bytes_per_token, DEVICE_ALIGNMENT_BYTES)

    @property
    def state_blocks(self) -> int:
        states = (self._state(spec) for spec in (self.spec, self.draft_spec) if spec)
        return max((state.end_page for state in states if state), default=0)

    @property
    def drafts_from_planes(self) -> bool:
        """Whether it could."""
        return not (self.spec.quantisation or self.spec.moe)

    @property
    def context(self) -> int:
        return self.settings.max_model_len or self.spec.exact_context

    @property
    def useful_tokens(self) -> int:
        """No load could fill a larger pool."""
        return self.with_states(MAX_SEQUENCES * self.context, MAX_SEQUENCES)

    @property
    def ample_tokens(self) -> int:
        return min(self.with_states(AMPLE_KV_TOKENS, _AMPLE_SEQUENCES), self.useful_tokens)

    def with_states(self, tokens: int, sequences: int) -> int:
        """The size of a pool with so much KV for so many. Any pool has one state beside its tokens."""
        return tokens + (sequences - 1) * self.state_blocks * BLOCK_TOKENS

    def kv_blocks(self, default_tokens: int) -> int:
        useful_tokens = min(default_tokens, self.useful_tokens)
        min_tokens = 2 if self.reach else self.settings.max_model_len or 2
        return blocks_for(self.settings.kv_tokens or max(useful_tokens, min_tokens)) + self.state_blocks

    def build(self, tiles: tuple[Tile, ...], kv_blocks: int) -> Level:
        """The plan does not speculate if its source is planes and too few of them are resident."""
        state_blocks, hidden = self.state_blocks, self._hides_launches(tiles)
        kv_tokens = (kv_blocks - state_blocks) * BLOCK_TOKENS
        step_tokens = min(self.reach.step_tokens if self.reach else self._step_tokens(tiles), kv_tokens)
        max_tokens = max(kv_tokens, self.reach.kv_tokens if self.reach else 0)
        held = (blocks_for(max_tokens) + state_blocks) // (1 + state_blocks)
        held = 2 * held - 1 if state_blocks else held  # so that it is rounded up to a power of two
        sequences = self._logit_rows(min(MAX_SEQUENCES, held, step_tokens))
        verified = MAX_PADDED_DECODES if self.hardware.fused and not hidden else _VERIFIED_ROWS
        if self.source == "ngram" or self.prefill_only:  # which gain too rarely to be worth more logits
            verified = min(verified, max(sequences, MAX_DRAFT_TOKENS + 1) if state_blocks else sequences)
        verified = self._logit_rows(verified) if self.source else 0
        context = min(self.context, max_tokens)
        return self._whole(tiles, _Sizes(kv_blocks, context, step_tokens, sequences, verified, not hidden))

    def build_above(self, foot: Level, tiles: tuple[Tile, ...], kv_blocks: int) -> Level:
        """A level that works in the buffers of `foot`."""
        verified, graphs = foot.max_pass_tokens - foot.max_step_tokens, not self._hides_launches(tiles)
        sizes = _Sizes(
            kv_blocks, foot.max_model_len, foot.max_step_tokens, foot.max_sequences, verified, graphs
        )
        return self._whole(tiles, sizes)

    def _whole(self, tiles: tuple[Tile, ...], sizes: "_Sizes") -> Level:
        plan = self._speculating(self._one_model(self.spec, tiles, sizes), sizes)
        shared = self.reach.shared if self.reach else MemoryMap()
        memory = replace(
            plan.memory,
            kv_bytes=sizes.kv_blocks * self.block_bytes,
            draft_bytes=max(plan.memory.draft_bytes, shared.draft_bytes),
            runtime_bytes=max(plan.memory.runtime_bytes, shared.runtime_bytes),
        )
        return replace(plan, memory=memory, budget_bytes=self.budget_bytes or memory.total_bytes)

    def _speculating(self, plan: Level, sizes: "_Sizes") -> Level:
        if self.source is None:
            return plan
        speculation = Speculation(self.source, self.settings.draft_tokens, sizes.verified)
        if self.source == "ngram":
            return replace(plan, speculation=speculation)
        if self.draft_spec is not None:
            tiles = cut_tiles(self.draft_spec, ITEM_BYTES[self.dtype], self.tile_bytes)
            draft = self._one_model(self.draft_spec, tiles, replace(sizes, verified=0, graphs=True))
            return self._with_draft(plan, speculation, _as_draft(draft, True))
        if tops := top_planes(plan.tiles):
            return self._with_draft(plan, speculation, self._planes_draft(plan, tops, sizes.verified))
        return plan

    def _state(self, spec: ModelSpec) -> StateLayout | None:
        if spec.gated_delta is None:
            return None
        before = None if spec is self.spec else self._state(self.spec)
        layers = len(spec.layers) - spec.attention_layers
        return StateLayout(
            spec.gated_delta, self.dtype, layers, self.block_bytes, before.end_page if before else 0
        )

    def _link_s(self, tiles: tuple[Tile, ...]) -> float:
        return sum(tile.streamed_bytes for tile in tiles) / self.hardware.link_bytes_per_s

    def _hides_launches(self, tiles: tuple[Tile, ...]) -> bool:
        return self._link_s(tiles) >= len(self.spec.layers) * _LAUNCHES_HIDDEN_S_PER_LAYER

    def _one_model(self, spec: ModelSpec, tiles: tuple[Tile, ...], sizes: "_Sizes") -> Level:
        hardware, dtype = self.hardware, self.dtype
        # Verified tokens have room of their own, so that prompts never crowd them out.
        tokens, rows = sizes.step_tokens + sizes.verified, max(sizes.sequences, sizes.verified)
        experts = self.experts if spec.moe else None
        buffers = footprint.step_buffers(spec, dtype, tokens, rows, sizes.context, self.state_blocks)
        all_tiles = (*tiles, *experts.tiles) if experts else tiles
        buffers["unpacked"] = footprint.unpacking_buffer(all_tiles, dtype)
        shapes = padded_shapes(spec, hardware, dtype, tiles, sizes.step_tokens, rows)
        graphs = hardware.fused and sizes.graphs
        slot_bytes = round_up(max(tile.streamed_bytes for tile in tiles), DEVICE_ALIGNMENT_BYTES)
        memory = MemoryMap(
            activation_bytes=footprint.activation_bytes(buffers),
            resident_bytes=footprint.resident_bytes(spec, dtype, tiles, experts),
            expert_bytes=experts.slots * experts.record_bytes if experts else 0,
            ring_bytes=self.ring_slots * slot_bytes,
            scratch_bytes=footprint.scratch_bytes(spec, hardware, dtype, all_tiles, tokens, sizes.context),
            runtime_bytes=footprint.runtime_bytes(hardware, tiles, graphs * len(shapes)),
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
            num_ring_slots=self.ring_slots if slot_bytes else 0,
            num_kv_blocks=sizes.kv_blocks,
            max_model_len=sizes.context,
            max_step_tokens=sizes.step_tokens,
            max_sequences=sizes.sequences,
            padded_shapes=shapes,
            uses_cuda_graphs=graphs,
            experts=experts,
            state=self._state(spec),
            num_state_blocks=self.state_blocks,
        )

    def _planes_draft(self, plan: Level, tiles: tuple[Tile, ...], verified: int) -> DraftPlan:
        """It shares the weights and KV. Its buffers are its own, so that it can run during an exact pass."""
        hardware, dtype = self.hardware, self.dtype
        rows = max(min(plan.max_sequences, MAX_PADDED_DECODES, verified // 2), 1)
        buffers = footprint.step_buffers(
            plan.spec, dtype, rows, rows, plan.max_model_len, plan.num_state_blocks
        )
        unfused = [t for t in tiles if not (hardware.fused and fuses(rows, t.columns, ITEM_BYTES[dtype]))]
        buffers["unpacked"] = footprint.unpacking_buffer(unfused, dtype)
        return replace(
            _as_draft(plan, False),
            memory=MemoryMap(activation_bytes=footprint.activation_bytes(buffers)),
            tiles=tiles,
            manifest=Manifest({}, (range(0),)),
            buffers=buffers,
            num_ring_slots=0,
            max_step_tokens=rows,
            max_sequences=rows,
            padded_shapes=decode_shapes(hardware, rows),
            uses_cuda_graphs=hardware.fused,
        )

    def _with_draft(self, plan: Level, speculation: Speculation, draft: DraftPlan) -> Level:
        memory = replace(
            plan.memory,
            draft_bytes=draft.memory.arena_bytes,
            runtime_bytes=plan.memory.runtime_bytes + footprint.draft_runtime_bytes(draft),
        )
        # The link must leave the device idle for long enough to be worth the extra step that this takes.
        overlaps = self.hardware.overlap and self._link_s(plan.tiles) > 4 * pass_time_s(draft)
        overlaps &= not plan.num_state_blocks  # a draft that ran ahead would write over the tape
        return replace(
            plan,
            memory=memory,
            speculation=replace(speculation, draft=draft, drafts_while_verifying=overlaps),
        )

    def _logit_rows(self, wanted: int) -> int:
        """Within a 32nd of the budget, and a power of two so that any batch has room for its padding."""
        if self.budget_bytes is not None:
            wanted = min(wanted, max(self.budget_bytes // 32 // (4 * self.spec.vocabulary), 1))
        return 1 << (wanted.bit_length() - 1)

    def _step_tokens(self, tiles: tuple[Tile, ...]) -> int:
        """As many tokens as compute while the link is busy anyway, within a 32nd of the budget."""
        hardware, dtype = self.hardware, self.dtype
        weights, link_s = sum(tile.weights for tile in tiles if tile.layer is not None), self._link_s(tiles)
        if experts := self.experts:
            weights += len(experts.layers) * experts.active * sum(tile.weights for tile in experts.tiles)
            link_s += experts.host_bytes / hardware.link_bytes_per_s
        token_s = matrix_time_s(hardware, dtype, weights, 1)
        unpack_s = sum(unpack_time_s(hardware, dtype, tile) for tile in tiles)
        tolerable_s = _TOLERABLE_PREFILL_PASS_S if self.prefill_only else _TOLERABLE_PASS_S
        pass_s = max(link_s, tolerable_s, unpack_s / _UNPACKING_SHARE)
        # Rounding down to a power of two would waste up to half of each pass, so round to the nearest.
        most = max(1.4 * pass_s / token_s, _EFFICIENT_STEP_TOKENS)
        if self.budget_bytes is not None:
            token_bytes = sum(
                b.nbytes for b in footprint.step_buffers(self.spec, dtype, 64, 0, 0, 0).values()
            )
            most = min(most, 64 * self.budget_bytes / 32 / token_bytes)
        return max((n for n in _STEP_TOKENS if n <= most), default=_STEP_TOKENS[0])


@dataclass(frozen=True, slots=True)
class _Sizes:
    kv_blocks: int
    context: int
    step_tokens: int
    sequences: int
    verified: int
    """The most rows of a pass that verifies drafts."""
    graphs: bool


def _as_draft(level: Level, is_separate_model: bool) -> DraftPlan:
    values = {each.name: getattr(level, each.name) for each in fields(PassPlan)}
    return DraftPlan(**values, is_separate_model=is_separate_model)
