"""A model's shape, free of any one family's names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.core.sizes import DType

EMBEDDING = "embedding"
HEAD = "head"


@dataclass(frozen=True, slots=True)
class Part:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix or vector as the decoder uses it: its parts, stacked by rows."""

    name: str
    parts: tuple[Part, ...]
    layer: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.parts[0].shape[1:])

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]


@dataclass(frozen=True, slots=True)
class LayerSpec:
    window: int | None = None
    """How many tokens a query sees, itself included. None means all before it."""


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str
    dtype: DType | None
    """The checkpoint's own type, if its config names one."""
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    norm_epsilon: float
    rope: Mapping[str, Any]
    """The config's `rope_parameters`."""
    max_positions: int
    layers: tuple[LayerSpec, ...]
    embedding: Weight
    matrices: tuple[Weight, ...]
    """In the order that a pass multiplies by them. The head is last."""
    vectors: tuple[Weight, ...]
    """Norm scales and biases, which are small and always resident."""
    surveyed_bits: Mapping[str, int | None] = field(default_factory=dict)
    """Once the weights have been read: the bits that each matrix packs into, or None if it packs badly."""

    @property
    def tied(self) -> bool:
        return self.matrices[-1].parts == self.embedding.parts

    @property
    def kv_values_per_token(self) -> int:
        return len(self.layers) * 2 * self.kv_heads * self.head_size

    @property
    def longest_context(self) -> int:
        if self.rope["rope_type"] != "yarn":
            return self.max_positions
        stretched = self.rope["original_max_position_embeddings"] * (self.rope.get("factor") or 1)
        return max(self.max_positions, int(stretched))

    @property
    def exact_context(self) -> int:
        """The longest context over which RoPE's frequencies do not depend on the sequence's length."""
        if self.rope["rope_type"] == "longrope":
            return min(self.max_positions, int(self.rope["original_max_position_embeddings"]))
        return self.longest_context
