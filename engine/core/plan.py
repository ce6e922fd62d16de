"""The plan: the one memory budget, and where every weight lives."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from math import prod

from engine.core.hardware import Hardware
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, ITEM_BYTES, DType, round_up
from engine.core.spec import ModelSpec

BLOCK_TOKENS = 16
SAMPLING_SLICE_ROWS = 8
"""Work that needs a copy of the logits takes this many rows at a time."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def input_sizes(tokens: int, sequences: int, context: int) -> list[int]:
    """The lengths of a step's input arrays. Multiples of four keep each aligned to 16 bytes."""
    return [round_up(tokens, 4)] * 3 + [round_up(sequences, 4)] * 4 + [sequences * blocks_for(context)]


@dataclass(frozen=True, slots=True)
class Tile:
    """Consecutive rows of a matrix: the unit that is placed, copied and multiplied."""

    matrix: str
    layer: int | None
    first_row: int
    rows: int
    nbytes: int
    streamed: bool = False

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
class Manifest:
    """The layout of the host arena: the embedding and each streamed tile, flat and page-aligned."""

    offsets: Mapping[str, int]
    regions: tuple[range, ...]
    """Byte ranges that cover the arena and are pinned one by one. No entry spans two."""

    @property
    def nbytes(self) -> int:
        return self.regions[-1].stop


@dataclass(frozen=True, slots=True)
class MemoryMap:
    """Device memory by use. All but the last two are carved from one arena."""

    resident_bytes: int
    ring_bytes: int
    kv_bytes: int
    activation_bytes: int
    logit_bytes: int
    scratch_bytes: int
    """Short-lived tensors that ops and sampling allocate."""
    runtime_bytes: int
    """The CUDA context, loaded kernels, cuBLAS and graphs."""

    @property
    def total_bytes(self) -> int:
        return sum(astuple(self))

    @property
    def arena_bytes(self) -> int:
        return self.total_bytes - self.scratch_bytes - self.runtime_bytes


@dataclass(frozen=True, slots=True)
class Plan:
    spec: ModelSpec
    hardware: Hardware
    dtype: DType
    budget_bytes: int
    memory: MemoryMap
    tiles: tuple[Tile, ...]
    """Every matrix's tiles, in the order of a pass."""
    manifest: Manifest
    buffers: Mapping[str, Buffer]
    ring_slots: int
    kv_blocks: int
    max_model_len: int
    step_tokens: int
    """The most tokens in one pass, and so the longest prefill chunk."""
    max_sequences: int
    shapes: tuple[PassShape, ...]
    """A pass is padded to the first that holds it, with or without graphs, so that both round alike."""
    graphs: bool
    """Whether those passes are captured."""
    notes: tuple[str, ...] = ()
    """What a user should know before relying on this plan."""

    @property
    def streamed_bytes(self) -> int:
        """What crosses the link in each pass."""
        return sum(tile.nbytes for tile in self.tiles if tile.streamed)

    @property
    def host_bytes(self) -> int:
        return self.manifest.nbytes

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * BLOCK_TOKENS

    @property
    def kv_bytes_per_token(self) -> int:
        return self.spec.kv_values_per_token * ITEM_BYTES[self.dtype]
