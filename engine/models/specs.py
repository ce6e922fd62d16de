"""From a transformers config and its family to a ModelSpec."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from engine.core.errors import ModelError
from engine.core.sizes import DType
from engine.core.spec import (
    EMBEDDING,
    HEAD,
    HEAD_TENSOR,
    Activation,
    GatedDeltaConfig,
    LayerSpec,
    ModelSpec,
    Part,
    Weight,
)
from engine.models.families import FAMILIES, Family
from engine.models.rope_config import read_ropes, rope_problem

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")
_SENSITIVE = ("router", "delta_rates", "delta_taps", "delta_decay", "delta_norm")
_DELTA_HEAD_SIZES = (16, 32, 64, 128)

Shapes = dict[str, list[tuple[int, ...]]]
"""For each role in a layer, in the order of a pass, the shapes that are stacked in it."""


def build_spec(name: str, whole: Any) -> ModelSpec:
    """`whole` is a transformers config whose `model_type` is in FAMILIES. Only its text model counts."""
    family, config = FAMILIES[whole.model_type], whole.get_text_config()
    if problem := _problem_with(config, family):
        raise ModelError(f"Cannot run {name}: {problem}.")
    spec = _outline(name, config, family, str(whole.dtype or config.dtype).removeprefix("torch."))
    matrices: list[Weight] = []
    vectors: list[Weight] = []
    experts: list[Weight] = []
    for layer in range(len(spec.layers)):
        for weight in _layer_weights(spec, config, family, layer):
            is_matrix = len(weight.shape) == 2 and not weight.name.endswith("delta_taps")
            (experts if ".experts." in weight.name else matrices if is_matrix else vectors).append(weight)

    head = table = spec.embedding.parts[0]
    if not getattr(whole, "tie_word_embeddings", config.tie_word_embeddings):
        head = Part(HEAD_TENSOR, table.shape)
    norm = Part("model.norm.weight", (spec.hidden,), offset=family.norm_offset)
    dense = any(each.name.endswith(".down") for each in matrices)
    return replace(
        spec,
        mlp=spec.mlp if dense else 0,
        matrices=(*matrices, Weight(HEAD, (head,), sensitive=True)),
        vectors=(*vectors, Weight("final_norm", (norm,), sensitive=bool(norm.offset))),
        experts=tuple(experts),
        moe=spec.moe if experts else None,
    )


def _outline(name: str, config: Any, family: Family, dtype: Any) -> ModelSpec:
    """All but the weights."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    ropes = read_ropes(config)
    kinds = _layer_types(config)
    window = config.sliding_window if family.windowed else None
    layers = {
        "full_attention": LayerSpec(),
        "sliding_attention": LayerSpec(window, rope=len(ropes) - 1),
        "linear_attention": LayerSpec(recurrent=True),
    }
    turned = family.partial_rope and ropes[0].get("partial_rotary_factor")
    table = Part("model.embed_tokens.weight", (config.vocab_size, config.hidden_size))
    return ModelSpec(
        name=name,
        dtype=dtype if dtype in get_args(DType) else None,
        hidden=config.hidden_size,
        mlp=family.mlp(config),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        rotary_size=int(head_size * turned)
        if turned and ropes[0]["rope_type"] != "proportional"
        else head_size,
        attention_scale=family.attention_scale(config) or head_size**-0.5,
        gated=family.gated,
        activation=_ACTIVATIONS[_activation(config)],
        embedding_scale=family.embedding_scale(config),
        vocabulary=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        ropes=ropes,
        max_positions=config.max_position_embeddings,
        layers=tuple(layers[kind] for kind in kinds),
        embedding=Weight(EMBEDDING, (table,)),
        matrices=(),
        vectors=(),
        moe=family.moe(config),
        gated_delta=_recurrence(config),
    )


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _recurrence(config: Any) -> GatedDeltaConfig | None:
    if "linear_attention" not in _layer_types(config):
        return None
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    sizes = config.linear_key_head_dim, config.linear_value_head_dim
    return GatedDeltaConfig(*heads, *sizes, config.linear_conv_kernel_dim)


def _mixer_shapes(spec: ModelSpec, layer: int) -> Shapes:
    hidden, query, key = spec.hidden, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    if (delta := spec.gated_delta) and spec.layers[layer].recurrent:
        return {
            "delta_in": [(delta.values, hidden), (delta.channels, hidden)],
            "delta_rates": [(delta.value_heads, hidden)] * 2,
            "delta_taps": [(delta.channels, delta.taps)],
            "delta_decay": [(delta.value_heads,)] * 2,
            "delta_norm": [(delta.value_size,)],
            "delta_out": [(hidden, delta.values)],
        }
    return {
        "qkv": [(query * (1 + spec.gated), hidden), (key, hidden), (key, hidden)],
        "head_norms": [(spec.head_size,)] * 2,
        "out": [(hidden, query)],
    }


def _mlp_shapes(spec: ModelSpec, has_experts: bool) -> Shapes:
    hidden, mixture = spec.hidden, spec.moe
    dense: Shapes = {"gate_up": [(spec.mlp, hidden)] * 2, "down": [(hidden, spec.mlp)]}
    if mixture is None or not has_experts:
        return dense
    return (dense if mixture.shared else {}) | {
        "router": [(mixture.experts, hidden), *[(1, hidden)] * mixture.shared],
        "experts.gate_up": [(mixture.mlp, hidden)] * 2,
        "experts.down": [(hidden, mixture.mlp)],
    }


def _layer_weights(spec: ModelSpec, config: Any, family: Family, layer: int) -> Iterator[Weight]:
    norms = ("attention_norm", "attended_norm", "mlp_norm", "down_norm")
    roles: Shapes = {role: [(spec.hidden,)] for role in norms}
    roles |= _mixer_shapes(spec, layer) | _mlp_shapes(spec, family.has_experts(config, layer))
    for role, shapes in roles.items():
        stems = [f"model.layers.{layer}.{module}" for module in family.modules_of(role)]
        if not stems:
            continue
        if len(stems) < len(shapes):  # the checkpoint has them stacked already
            shapes = [(sum(shape[0] for shape in shapes), *shapes[0][1:])]
        modules = list(zip(stems, shapes, strict=True))
        if spec.moe and role.startswith("experts."):
            modules = [(stem.format(n), shape) for n in range(spec.moe.experts) for stem, shape in modules]
        offset = family.norm_offset if role in (*norms, "head_norms") else 0
        suffix = "" if role == "delta_decay" else ".weight"
        parts = {role: tuple(Part(stem + suffix, shape, offset=offset) for stem, shape in modules)}
        if role in family.biased(config):
            parts[f"{role}.bias"] = tuple(Part(f"{stem}.bias", shape[:1]) for stem, shape in modules)
        for name, each in parts.items():
            stacked = _gates_last(each, spec.head_size) if role == "qkv" and spec.gated else each
            yield Weight(f"{layer}.{name}", stacked, layer, sensitive=bool(offset) or role in _SENSITIVE)


def _gates_last(parts: tuple[Part, ...], head_size: int) -> tuple[Part, ...]:
    """The first part has each head's query followed by its gate."""
    both, *keys_and_values = parts
    halves = [replace(both, span=range(row, row + head_size)) for row in both.rows[::head_size]]
    return (*halves[::2], *keys_and_values, *halves[1::2])


def _problem_with(config: Any, family: Family) -> str | None:
    kinds, mixture = _layer_types(config), family.moe(config)
    for rope in read_ropes(config):
        if problem := rope_problem(rope):
            return problem
        is_partial = (
            rope.get("partial_rotary_factor") not in (1, None) and rope["rope_type"] != "proportional"
        )
        if is_partial and not family.partial_rope:
            return "it rotates only part of each head (partial_rotary_factor), which its family does not"
    if _activation(config) not in _ACTIVATIONS:
        return f"its activation {_activation(config)!r} is not one of {', '.join(_ACTIVATIONS)}"
    if "linear_attention" in kinds and _ACTIVATIONS[_activation(config)] != "silu":
        return f"its gated-delta layers have the activation {_activation(config)!r}, and only silu works"
    if min(config.num_hidden_layers, config.num_key_value_heads, family.mlp(config)) < 1:
        return "its counts of layers, KV heads and MLP units must be positive"
    if config.num_attention_heads % config.num_key_value_heads:
        return "num_attention_heads is not a multiple of num_key_value_heads"
    if unknown := set(kinds) - set(_LAYER_TYPES if family.modules_of("delta_in") else _LAYER_TYPES[:2]):
        return f"its family has no layers of type {min(unknown)!r}"
    if not family.windowed and "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "its layer_types name sliding_attention, which its family does not have"
    if set(kinds) == {"linear_attention"}:
        return "it has no attention layer"
    if getattr(config, "decoder_sparse_step", 1) < 1:
        return "decoder_sparse_step must be positive"
    if mixture and not 1 <= mixture.active <= mixture.experts:
        return "num_experts_per_tok must lie between one and the number of experts"
    if (delta := _recurrence(config)) and not {delta.key_size, delta.value_size} <= {*_DELTA_HEAD_SIZES}:
        return f"the heads of its gated-delta layers must have one of the sizes {_DELTA_HEAD_SIZES}"
    if delta and (delta.key_heads < 1 or delta.value_heads % delta.key_heads):
        return "linear_num_value_heads is not a multiple of linear_num_key_heads"
    return None
