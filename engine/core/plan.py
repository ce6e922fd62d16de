"""The plan: the one memory budget, and where every weight lives."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Literal

from engine.core.buffers import Buffer
from engine.core.expert_cache import ExpertCache
from engine.core.hardware import Hardware
from engine.core.manifest import Manifest
from engine.core.sizes import ITEM_BYTES, DType, round_up
from engine.core.spec import ModelSpec
from engine.core.state import StateLayout
from engine.core.tile import Tile

BLOCK_TOKENS = 16
SAMPLING_SLICE_ROWS = 8
"""Work that needs a copy of the logits takes this many rows at a time."""
MAX_DRAFT_TOKENS = 31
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
        return 2 * MAX_DRAFT_TOKENS + 1 if self.overlaps else MAX_DRAFT_TOKENS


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
    higher_levels: tuple["Plan", ...] = ()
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
        return (self, *self.higher_levels)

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
