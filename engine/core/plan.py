"""The plan: the one memory budget, and where every weight lives."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from math import prod
from typing import Literal

from engine.core.hardware import Hardware
from engine.core.planes import escape_capacity
from engine.core.quantisation import Scheme
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, round_up
from engine.core.spec import ModelSpec, Weight
from engine.core.state import StateLayout

BLOCK_TOKENS = 16
SAMPLING_SLICE_ROWS = 8
"""Work that needs a copy of the logits takes this many rows at a time."""
MOST_DRAFT_TOKENS = 31
"""The most drafted tokens that one pass verifies for a sequence."""
RUN_FIELDS = 5
"""The width of `Batch.runs`."""

DraftSource = Literal["planes", "ngram", "draft"]
KvDType = DType | Literal["fp8"]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def input_sizes(tokens: int, sequences: int, context: int, state_blocks: int) -> list[int]:
    """The lengths of a step's input arrays. Multiples of four keep each aligned to 16 bytes."""
    rows, tables = round_up(sequences, 4), sequences * (blocks_for(context) + state_blocks)
    return [round_up(tokens, 4)] * 3 + [rows] * 4 + [rows * RUN_FIELDS * bool(state_blocks), tables]


@dataclass(frozen=True, slots=True)
class Tile:
    """Consecutive rows of a matrix: the unit that is placed and copied."""

    matrix: str
    layer: int | None
    first_row: int
    rows: int
    columns: int
    cut_rows: int
    """How many rows cuBLAS multiplies by at a time. A tile starts at a multiple of this."""
    widths: tuple[int, ...]
    """The bits that each plane holds of a weight, from the top. A raw or quantised tile is one plane."""
    resident_planes: int
    """The rest stream, in one copy."""
    scheme: Scheme | None = None

    @property
    def weights(self) -> int:
        return self.rows * self.columns

    @property
    def bits(self) -> int:
        return sum(self.widths)

    @property
    def resident_bits(self) -> int:
        return sum(self.widths[: self.resident_planes])

    @property
    def cut_weights(self) -> int:
        return self.cut_rows * self.columns

    @property
    def packed(self) -> bool:
        return len(self.widths) > 1

    @property
    def raw(self) -> bool:
        return not (self.packed or self.scheme)

    @property
    def streamed(self) -> bool:
        return self.resident_planes < len(self.widths)

    @property
    def plane_bytes(self) -> list[int]:
        if self.scheme:
            return [self.nbytes]
        return [self.weights * width // 8 for width in self.widths]

    @property
    def nbytes(self) -> int:
        return (
            self.rows * self.scheme.row_bytes(self.columns) if self.scheme else self.weights * self.bits // 8
        )

    @property
    def streamed_bytes(self) -> int:
        if self.scheme:
            return self.streamed * self.nbytes
        return self.weights * sum(self.widths[self.resident_planes :]) // 8

    @property
    def name(self) -> str:
        return f"{self.matrix}[{self.first_row}:{self.first_row + self.rows}]"


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor to carve from the device arena."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return round_up(prod(self.shape) * ITEM_BYTES[self.dtype], DEVICE_ALIGNMENT_BYTES)


SHARING_BUFFERS = ("delta_in", "gate_up", "expert_gate_up", "logits")
"""The largest buffers lie in the same bytes, since no two are in use at once."""


def vector_buffer(vector: Weight, dtype: DType) -> Buffer:
    return Buffer(vector.shape, "float32" if vector.sensitive else dtype)


def index_buffers(rows: int, columns: int) -> tuple[Buffer, Buffer]:
    """A packed matrix's row index and escapes, which are always resident."""
    return Buffer((rows + 1,), "int32"), Buffer((escape_capacity(rows, columns),), "int32")


@dataclass(frozen=True, slots=True)
class ExpertCache:
    """An expert is one record of bytes, the same in host RAM as in a slot of VRAM."""

    tiles: tuple[Tile, Tile]
    """Of any one expert: its `gate_up` and its `down`."""
    layers: tuple[int, ...]
    per_layer: int
    active: int
    slots: int
    scan_tokens: int
    """A pass of this many tokens needs nearly every expert, so it fetches all, a layer ahead."""
    resident: bool = False
    """Whether every expert has a slot for good, and no copy in host RAM."""
    keeps: bool = True
    """Whether an expert outlasts its pass."""

    @property
    def count(self) -> int:
        return len(self.layers) * self.per_layer

    @property
    def record_bytes(self) -> int:
        return sum(round_up(tile.nbytes, DEVICE_ALIGNMENT_BYTES) for tile in self.tiles)

    @property
    def host_bytes(self) -> int:
        return 0 if self.resident else self.count * self.record_bytes

    @property
    def hit_rate(self) -> float:
        """Expected if every expert is as likely as any other. Real models favour some, and hit more."""
        return self.keeps * self.slots / self.count

    def wanted(self, tokens: int) -> float:
        """How many experts a pass looks up over all layers, by the same assumption."""
        unused = (1 - self.active / self.per_layer) ** tokens
        return self.count * (1 if tokens >= self.scan_tokens else 1 - unused)


def ledger_buffers(cache: ExpertCache) -> list[Buffer]:
    """The fields of `engine.device.experts.Ledger`, with room for a slot for every expert."""
    return [
        Buffer((len(cache.layers), cache.per_layer), "int32"),
        Buffer((cache.count,), "int32"),
        Buffer((cache.count,), "int64"),
        Buffer((3,), "int64"),
        Buffer((1 + cache.per_layer,), "int32"),
    ]


@dataclass(frozen=True, slots=True)
class PassShape:
    tokens: int
    decodes: int
    prefills: int = 0
    """Chunks of more than one token."""

    def holds(self, other: "PassShape") -> bool:
        return (
            bool(self.prefills) == bool(other.prefills)
            and self.decodes >= other.decodes
            and self.prefills >= other.prefills
            and self.tokens - self.decodes >= other.tokens - other.decodes
        )


DISK_STAGING = tuple(f"staging {index}" for index in range(8))


def experts_entry(layer: int) -> str:
    return f"{layer}.experts"


@dataclass(frozen=True, slots=True)
class Manifest:
    """The layout of a host arena, flat and page-aligned."""

    entries: Mapping[str, range]
    """The embedding, each layer's experts, the disk's staging buffers, and what any level streams of each
    tile. A level that streams less takes the end."""
    regions: tuple[range, ...]
    """Byte ranges that cover the arena and are pinned one by one. No entry spans two."""
    filed: Mapping[str, range] = field(default_factory=dict)
    """The tiles that stream from disk instead, with their places in the file."""

    @property
    def nbytes(self) -> int:
        return self.regions[-1].stop


@dataclass(frozen=True, slots=True)
class MemoryMap:
    """Device memory by use. All but the last two are carved from one arena."""

    resident_bytes: int = 0
    expert_bytes: int = 0
    ring_bytes: int = 0
    kv_bytes: int = 0
    """With a draft model's KV and any recurrent states, which lie in the same blocks."""
    activation_bytes: int = 0
    """With the logits."""
    draft_bytes: int = 0
    """The draft's buffers, with a draft model's weights."""
    scratch_bytes: int = 0
    """Short-lived tensors that ops and sampling allocate."""
    runtime_bytes: int = 0
    """The CUDA context, loaded kernels, cuBLAS and graphs."""

    @property
    def total_bytes(self) -> int:
        return sum(astuple(self))

    @property
    def weight_bytes(self) -> int:
        return self.resident_bytes + self.expert_bytes

    @property
    def arena_bytes(self) -> int:
        return self.total_bytes - self.scratch_bytes - self.runtime_bytes


@dataclass(frozen=True, slots=True)
class Speculation:
    source: DraftSource
    depth: int | None
    """How many tokens to draft for each pass. None adapts."""
    rows: int
    """The most chunks in a pass that verifies drafts. Each drafted token is one."""
    draft: "Plan | None" = None
    """How the draft runs, unless it is n-grams. Top planes use the weights and KV of the plan above them."""
    overlaps: bool = False
    """Whether drafting goes on while a pass waits for the link."""

    @property
    def lookahead_tokens(self) -> int:
        """How far beyond its last token a sequence may store KV."""
        return 2 * MOST_DRAFT_TOKENS + 1 if self.overlaps else MOST_DRAFT_TOKENS


@dataclass(frozen=True, slots=True)
class Plan:
    """One split of the device's memory. The plan that an engine loads is the lowest level of a ladder."""

    spec: ModelSpec
    hardware: Hardware
    dtype: DType
    kv_dtype: KvDType
    budget_bytes: int
    memory: MemoryMap
    tiles: tuple[Tile, ...]
    """Every matrix's tiles, in the order of a pass."""
    manifest: Manifest
    buffers: Mapping[str, Buffer]
    ring_slots: int
    kv_blocks: int
    max_model_len: int
    """What the highest level holds."""
    step_tokens: int
    """The most tokens in one pass, drafts aside, and so the longest prefill chunk."""
    max_sequences: int
    shapes: tuple[PassShape, ...]
    """A pass is padded to the first that holds it, with or without graphs, so that both round alike."""
    graphs: bool
    """Whether those passes are captured."""
    experts: ExpertCache | None = None
    state: StateLayout | None = None
    state_blocks: int = 0
    """What each sequence takes from the pool for its recurrent state, with a draft model's."""
    speculation: Speculation | None = None
    roomier: tuple["Plan", ...] = ()
    """The levels above. Each streams more of the same tiles or caches fewer experts, to hold more KV."""
    burst_level: int = 0
    """The highest level that many requests may call for. Above it, making some wait serves more tokens."""
    disk_folder: str | None = None
    """Where the file of the tiles on disk belongs, if not in the user's cache."""
    host_blocks: int = 0
    """The size of the KV tier in host RAM."""
    prefill_only: bool = False
    """Whether it is for a replica that hands every reply over after its first token."""
    notes: tuple[str, ...] = ()
    """What a user should know before relying on this plan."""

    @property
    def levels(self) -> tuple["Plan", ...]:
        return (self, *self.roomier)

    @property
    def burst(self) -> "Plan":
        return self.levels[self.burst_level]

    @property
    def arena_bytes(self) -> int:
        return max(level.memory.arena_bytes for level in self.levels)

    @property
    def streamed_bytes(self) -> int:
        """What crosses the link in each pass, experts aside."""
        return sum(tile.streamed_bytes for tile in self.tiles)

    @property
    def disk_bytes(self) -> int:
        """What of that is read from disk."""
        return sum(map(len, self.manifest.filed.values()))

    @property
    def weight_bytes(self) -> int:
        """What a pass of one token multiplies by, wherever it lives."""
        experts = self.experts
        active_bytes = len(experts.layers) * experts.active * experts.record_bytes if experts else 0
        return sum(tile.nbytes for tile in self.tiles) + active_bytes

    @property
    def host_bytes(self) -> int:
        """All that is pinned."""
        draft_bytes = self.draft.host_bytes if self.draft else 0
        return self.manifest.nbytes + draft_bytes + self.host_blocks * self.block_bytes

    @property
    def draft(self) -> "Plan | None":
        return self.speculation.draft if self.speculation else None

    @property
    def pass_tokens(self) -> int:
        """The most tokens in one pass, with drafts."""
        return self.buffers["residual"].shape[0]

    @property
    def logit_rows(self) -> int:
        """The most chunks in one pass, with drafts."""
        return self.buffers["logits"].shape[0]

    @property
    def kv_tokens(self) -> int:
        """For one sequence."""
        return (self.kv_blocks - self.state_blocks) * BLOCK_TOKENS

    def sequences_of(self, tokens: int) -> float:
        """How many of this length the pool holds."""
        return self.kv_blocks * BLOCK_TOKENS / (tokens + self.state_blocks * BLOCK_TOKENS)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.spec.kv_values_per_token * ITEM_BYTES[self.kv_dtype]

    @property
    def block_bytes(self) -> int:
        """With a draft model's KV."""
        return self.memory.kv_bytes // self.kv_blocks
