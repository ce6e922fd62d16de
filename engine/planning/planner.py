"""Divides the VRAM budget between weights, KV and the pass's own buffers."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from engine.core.errors import PlanError
from engine.core.hardware import Hardware
from engine.core.plan import BLOCK_TOKENS, Buffer, MemoryMap, Plan, Tile, blocks_for
from engine.core.settings import EngineSettings
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, GiB, MiB, format_size, round_up
from engine.core.spec import HEAD, ModelSpec
from engine.planning import footprint
from engine.planning.cost import matrix_time_s
from engine.planning.placement import TILE_BYTES, cut_tiles, lay_out_host, stream_evenly, stream_layers
from engine.planning.shapes import padded_shapes

RING_SLOTS = 4
_MAX_SEQUENCES = 128
# A link this slow hides the launch of a layer's kernels several times over, so graphs would only take VRAM.
_LAUNCHES_HIDDEN_S_PER_LAYER = 0.003
_STEP_TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# A prefill chunk may stretch a pass to this even when it does not ride free.
_TOLERABLE_PASS_S = 0.1
_EFFICIENT_STEP_TOKENS = 256

_LEAST_KV_TOKENS = 4096
_MOST_KV_TOKENS_WHEN_STREAMING = 16384
_CPU_KV_TOKENS, _CPU_KV_BYTES = 8192, GiB


def make_plan(
    spec: ModelSpec,
    hardware: Hardware,
    settings: EngineSettings,
    *,
    tile_bytes: int = TILE_BYTES,
    ring_slots: int = RING_SLOTS,
) -> Plan:
    """The plan that streams the fewest bytes for the KV wanted. Raises PlanError if none fits."""
    _check_settings(spec, hardware, settings)
    dtype = _choose_dtype(spec, hardware, settings)
    budget_bytes = settings.vram or hardware.vram_bytes
    planner = _Planner(spec, hardware, settings, dtype, budget_bytes, ring_slots)
    tiles = cut_tiles(spec, ITEM_BYTES[dtype], tile_bytes)
    if settings.resident_layers is not None:
        tiles = stream_layers(tiles, len(spec.layers), len(spec.layers) - settings.resident_layers)
    plan = planner.unbounded(tiles) if budget_bytes is None else planner.within(budget_bytes, tiles)
    if not _fits(plan):
        raise planner.refusal(plan, tiles)
    return replace(plan, notes=_notes(plan))


@dataclass(frozen=True, slots=True)
class _Planner:
    spec: ModelSpec
    hardware: Hardware
    settings: EngineSettings
    dtype: DType
    budget_bytes: int | None
    ring_slots: int

    @property
    def kv_bytes_per_token(self) -> int:
        return self.spec.kv_values_per_token * ITEM_BYTES[self.dtype]

    @property
    def context(self) -> int:
        return self.settings.max_model_len or self.spec.exact_context

    def unbounded(self, tiles: tuple[Tile, ...]) -> Plan:
        return self._build(
            tiles, self._kv_blocks(min(_CPU_KV_TOKENS, _CPU_KV_BYTES // self.kv_bytes_per_token))
        )

    def within(self, budget_bytes: int, tiles: tuple[Tile, ...]) -> Plan:
        """The best plan that fits, or else the smallest."""
        least_tokens = min(_LEAST_KV_TOKENS, budget_bytes // 4 // self.kv_bytes_per_token)
        plan = self._build(tiles, self._kv_blocks(least_tokens))
        over_bytes = plan.memory.total_bytes - budget_bytes
        if over_bytes <= 0:
            # What the weights leave goes to KV, as far as it could ever be used.
            counts = range(plan.kv_blocks, self._kv_blocks(_MAX_SEQUENCES * self.context) + 1)
            fitting = bisect_left(counts, True, key=lambda n: not _fits(self._build(tiles, n)))
            return self._build(tiles, counts[fitting - 1])

        # Each byte of KV now sends a byte of weights over the link, so KV may slow a pass by an eighth.
        roomy_tokens = min(over_bytes // 8 // self.kv_bytes_per_token, _MOST_KV_TOKENS_WHEN_STREAMING)
        for tokens in (max(least_tokens, roomy_tokens), least_tokens, least_tokens // 4):
            plan = self._stream_until_it_fits(tiles, self._kv_blocks(tokens))
            if _fits(plan):
                break
        return plan

    def _kv_blocks(self, default_tokens: int) -> int:
        useful_tokens = min(default_tokens, _MAX_SEQUENCES * self.context)
        return blocks_for(self.settings.kv_tokens or max(useful_tokens, self.settings.max_model_len or 2))

    def _stream_until_it_fits(self, tiles: tuple[Tile, ...], kv_blocks: int) -> Plan:
        """Streaming adds a ring and lengthens the chunk, so the shortfall is met in a few rounds."""
        by_layers = self.settings.resident_layers is not None
        movable = {HEAD} if by_layers else {matrix.name for matrix in self.spec.matrices}
        movable_bytes = sum(tile.nbytes for tile in tiles if tile.matrix in movable)
        plan = self._build(tiles, kv_blocks)
        moved_bytes = 0
        while not _fits(plan) and moved_bytes < movable_bytes:
            moved_bytes += plan.memory.total_bytes - plan.budget_bytes
            plan = self._build(stream_evenly(tiles, movable, moved_bytes), kv_blocks)
        return plan

    def _build(self, tiles: tuple[Tile, ...], kv_blocks: int) -> Plan:
        """Everything that follows from a placement and a KV size, whether it fits or not."""
        spec, dtype = self.spec, self.dtype
        kv_tokens = kv_blocks * BLOCK_TOKENS
        context = min(self.context, kv_tokens)
        link_s = sum(tile.nbytes for tile in tiles if tile.streamed) / self.hardware.link_bytes_per_s
        step_tokens = self._step_tokens(tiles, link_s, kv_tokens)
        sequences = min(_MAX_SEQUENCES, kv_blocks, step_tokens)
        if self.budget_bytes is not None:
            sequences = min(sequences, max(self.budget_bytes // 32 // (4 * spec.vocabulary), 1))
        sequences = 1 << (sequences.bit_length() - 1)  # so that any batch has room for its padding
        buffers = footprint.step_buffers(spec, dtype, step_tokens, sequences, context)
        shapes = padded_shapes(spec, self.hardware, dtype, tiles, step_tokens, sequences)
        graphs = self.hardware.fused and link_s < len(spec.layers) * _LAUNCHES_HIDDEN_S_PER_LAYER

        slot_bytes = max((_aligned(tile) for tile in tiles if tile.streamed), default=0)
        memory = MemoryMap(
            resident_bytes=sum(_aligned(tile) for tile in tiles if not tile.streamed)
            + sum(Buffer(vector.shape, dtype).nbytes for vector in spec.vectors),
            ring_bytes=self.ring_slots * slot_bytes,
            kv_bytes=round_up(kv_tokens * self.kv_bytes_per_token, DEVICE_ALIGNMENT_BYTES),
            activation_bytes=sum(buffer.nbytes for name, buffer in buffers.items() if name != "logits"),
            logit_bytes=buffers["logits"].nbytes,
            scratch_bytes=footprint.scratch_bytes(spec, self.hardware, dtype, tiles, step_tokens, context),
            runtime_bytes=footprint.runtime_bytes(self.hardware, tiles, graphs * len(shapes)),
        )
        return Plan(
            spec=spec,
            hardware=self.hardware,
            dtype=dtype,
            budget_bytes=self.budget_bytes or memory.total_bytes,
            memory=memory,
            tiles=tiles,
            manifest=lay_out_host(spec, ITEM_BYTES[dtype], tiles),
            buffers=buffers,
            ring_slots=self.ring_slots if slot_bytes else 0,
            kv_blocks=kv_blocks,
            max_model_len=context,
            step_tokens=step_tokens,
            max_sequences=sequences,
            shapes=shapes,
            graphs=graphs,
        )

    def _step_tokens(self, tiles: tuple[Tile, ...], link_s: float, kv_tokens: int) -> int:
        """As many tokens as compute while the link is busy anyway, within a 32nd of the budget."""
        layer_bytes = sum(tile.nbytes for tile in tiles if tile.layer is not None)
        token_s = matrix_time_s(self.hardware, self.dtype, layer_bytes, 1)
        # Rounding down to a power of two would waste up to half of each pass, so round to the nearest.
        most = max(1.4 * max(link_s, _TOLERABLE_PASS_S) / token_s, _EFFICIENT_STEP_TOKENS)
        if self.budget_bytes is not None:
            token_bytes = sum(
                b.nbytes for b in footprint.step_buffers(self.spec, self.dtype, 64, 0, 0).values()
            )
            most = min(most, 64 * self.budget_bytes / 32 / token_bytes)
        return min(max((n for n in _STEP_TOKENS if n <= most), default=_STEP_TOKENS[0]), kv_tokens)

    def refusal(self, plan: Plan, tiles: tuple[Tile, ...]) -> PlanError:
        settings, budget_bytes = self.settings, plan.budget_bytes
        while not _fits(plan):  # defaults grow with the budget, so search for one that is really enough
            enough_bytes = round_up(plan.memory.total_bytes, MiB)
            plan = replace(self, budget_bytes=enough_bytes).within(enough_bytes, tiles)
        memory = plan.memory
        other_bytes = memory.total_bytes - memory.kv_bytes - memory.resident_bytes
        given = {
            "--resident-layers": settings.resident_layers,
            "--kv-tokens": settings.kv_tokens,
            "--max-model-len": settings.max_model_len,
        }
        lower = " or ".join(flag for flag, value in given.items() if value)
        return PlanError(
            f"{self.spec.name} needs {format_size(memory.total_bytes)} of VRAM and the budget is "
            f"{format_size(budget_bytes)}: {format_size(memory.resident_bytes)} of resident weights, "
            f"{format_size(memory.kv_bytes)} for {plan.kv_tokens} tokens of KV, and "
            f"{format_size(other_bytes)} for the ring, activations and runtime. "
            f"Raise --vram to {plan.budget_bytes // MiB}MiB{f', or lower {lower}' if lower else ''}."
        )


def _aligned(tile: Tile) -> int:
    return round_up(tile.nbytes, DEVICE_ALIGNMENT_BYTES)


def _fits(plan: Plan) -> bool:
    return plan.memory.total_bytes <= plan.budget_bytes


def _check_settings(spec: ModelSpec, hardware: Hardware, settings: EngineSettings) -> None:
    if settings.vram and hardware.vram_bytes is not None and settings.vram > hardware.vram_bytes:
        raise PlanError(
            f"--vram is {format_size(settings.vram)}, but {hardware.name} has "
            f"{format_size(hardware.vram_bytes)} free. Lower --vram or leave it out."
        )
    if (settings.resident_layers or 0) > len(spec.layers):
        raise PlanError(
            f"--resident-layers is {settings.resident_layers}, but {spec.name} has {len(spec.layers)} layers."
        )
    context = settings.max_model_len or 0
    if context > spec.longest_context:
        raise PlanError(
            f"--max-model-len is {context}, but {spec.name} reaches {spec.longest_context} tokens."
        )
    if settings.kv_tokens and context > settings.kv_tokens:
        raise PlanError(
            f"--max-model-len {context} does not fit in --kv-tokens {settings.kv_tokens}. "
            "Raise --kv-tokens or lower --max-model-len."
        )


def _choose_dtype(spec: ModelSpec, hardware: Hardware, settings: EngineSettings) -> DType:
    if settings.dtype != "auto":
        return settings.dtype
    if spec.dtype == "bfloat16" and not hardware.is_cpu and not hardware.fused:
        return "float16"  # cards too old for Triton have no fast bfloat16 either
    return spec.dtype or "float32"


def _notes(plan: Plan) -> tuple[str, ...]:
    spec, notes = plan.spec, []
    if spec.dtype is None:
        notes.append(f"config.json names no dtype; running in {plan.dtype}, which --dtype changes.")
    elif plan.dtype not in (spec.dtype, "float32"):
        notes.append(f"Lossy: the checkpoint's {spec.dtype} weights are rounded to {plan.dtype}.")
    if plan.max_model_len > spec.exact_context:
        notes.append(
            f"LongRoPE's long factors apply to every request; transformers uses the short ones up to "
            f"{spec.exact_context} tokens. Leave out --max-model-len to match it."
        )
    return tuple(notes)
