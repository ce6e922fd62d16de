"""A model's shape, free of any one family's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from engine.core.quantisation import Quantisation, QuantScheme
from engine.core.sizes import DType

EMBEDDING = "embedding"
HEAD = "head"
HEAD_TENSOR = "lm_head.weight"

Activation = Literal["silu", "gelu"]
"""GELU is the tanh approximation."""

ZeroPoints = Literal["stored", "symmetric", "field_minus_one", "word_minus_ones"]
"""How a checkpoint's `qzeros` give its zero points.

- `stored`: each field is a zero point.
- `symmetric`: every zero point is the middle code, whichever convention wrote the fields.
- `field_minus_one`: each field is one less than its zero point, as AutoGPTQ writes it.
- `word_minus_ones`: GPTQModel up to 7.7 subtracts those ones from the packed word, so a zero
  point of 0 borrows from the next field.
"""


@dataclass(frozen=True, slots=True)
class Part:
    """A tensor of the checkpoint, or some of its rows."""

    name: str
    shape: tuple[int, ...]
    span: range | None = None
    offset: float = 0
    """Added to every value. Some families store a norm's scale less one."""

    @property
    def rows(self) -> range:
        return self.span or range(self.shape[0])


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix or vector as the decoder uses it: its parts, stacked by rows."""

    name: str
    parts: tuple[Part, ...]
    layer: int | None = None
    sensitive: bool = False
    """Such a vector is kept in float32, and such a matrix is never quantised."""
    scheme: QuantScheme | None = None
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", sum(len(part.rows) for part in self.parts))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.parts[0].shape[1:])

    @property
    def columns(self) -> int:
        return self.parts[0].shape[1]


@dataclass(frozen=True, slots=True)
class LayerSpec:
    window: int | None = None
    """How many tokens a query sees, itself included. None means all before it."""
    rope: int = 0
    """Which of the model's RoPEs it uses."""
    recurrent: bool = False
    """Whether the gated delta rule takes the place of attention."""


@dataclass(frozen=True, slots=True)
class GatedDeltaConfig:
    """The shape of the gated-delta layers."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """How many tokens the convolution sees."""

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """What is convolved: queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.values


@dataclass(frozen=True, slots=True)
class MoEConfig:
    """The shape of the layers that have experts."""

    experts: int
    active: int
    """How many of them a token uses."""
    mlp: int
    normalised: bool
    """Whether the shares of those add up to one."""
    shared: bool
    """Whether every token also uses the layer's dense MLP, with a gate in the router's last row."""


@dataclass(frozen=True, slots=True)
class QuantConfig:
    """How a checkpoint was quantised by its makers."""

    method: Literal["fp8", "awq", "gptq"]
    kind: Quantisation
    group: int
    """The columns that share a scale, or 0 for a whole row."""
    block_rows: int = 1
    """The rows that share one."""
    zeros: ZeroPoints = "stored"
    exponent_scales: bool = False
    """Whether each scale is a byte that holds a power of two, as in MXFP8."""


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
    rotary_size: int
    """How much of a head RoPE turns."""
    attention_scale: float
    gated: bool
    """Whether a gate for each output of attention follows the queries, keys and values."""
    activation: Activation
    embedding_scale: float
    vocabulary: int
    norm_epsilon: float
    ropes: tuple[Mapping[str, Any], ...]
    """The config's `rope_parameters`. The first is that of layers which see the whole context."""
    max_positions: int
    layers: tuple[LayerSpec, ...]
    embedding: Weight
    matrices: tuple[Weight, ...]
    """In the order that a pass multiplies by them. The head is last."""
    vectors: tuple[Weight, ...]
    """Norm scales, biases and convolutions, which are small and always resident."""
    experts: tuple[Weight, ...] = ()
    """Two for each layer that has them: every expert's `gate_up`, and every expert's `down`."""
    moe: MoEConfig | None = None
    gated_delta: GatedDeltaConfig | None = None
    quant_config: QuantConfig | None = None
    surveyed_bits: Mapping[str, int | None] = field(default_factory=dict)
    """Once the weights have been read: the bits that each matrix packs into, or None if it packs badly."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.embedding, *self.matrices, *self.experts, *self.vectors)

    @property
    def tied(self) -> bool:
        return self.matrices[-1].parts == self.embedding.parts

    @property
    def quantisation(self) -> Quantisation | None:
        return next((each.scheme.kind for each in self.weights if each.scheme), None)

    @property
    def attention_layers(self) -> int:
        return sum(not layer.recurrent for layer in self.layers)

    @property
    def kv_values_per_token(self) -> int:
        return self.attention_layers * 2 * self.kv_heads * self.head_size

    @property
    def longest_context(self) -> int:
        rope = self.ropes[0]
        if rope["rope_type"] != "yarn":
            return self.max_positions
        stretched = rope["original_max_position_embeddings"] * (rope.get("factor") or 1)
        return max(self.max_positions, int(stretched))

    @property
    def exact_context(self) -> int:
        """The longest context over which RoPE's frequencies do not depend on the sequence's length."""
        if self.ropes[0]["rope_type"] == "longrope":
            return min(self.max_positions, int(self.ropes[0]["original_max_position_embeddings"]))
        return self.longest_context

    def with_schemes(self, scheme_of: Callable[[Weight], QuantScheme | None]) -> "ModelSpec":
        """Experts share the slots of one cache, so they are quantised all or none."""

        def quantised(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
            return tuple(
                replace(each, scheme=None if each.sensitive else scheme_of(each)) for each in weights
            )

        experts = quantised(self.experts)
        if not all(each.scheme for each in experts):
            experts = tuple(replace(each, scheme=None) for each in experts)
        return replace(self, matrices=quantised(self.matrices), experts=experts)
