"""Builds a ModelSpec from a transformers config."""

from dataclasses import replace
from typing import Any, NamedTuple, get_args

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
    RopeSpec,
    Weight,
)
from engine.models.families import Family, family_of
from engine.models.layer_weights import layer_weights
from engine.models.rope_config import ATTENTION_TYPES, read_query_scaling, read_rope, rope_problem

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_DELTA_HEAD_SIZES = (16, 32, 64, 128)


class _KVShape(NamedTuple):
    kv_heads: int
    head_size: int


def build_spec(name: str, full_config: Any) -> ModelSpec:
    """Of a multimodal model, only the text model counts. Its `model_type` must be in FAMILIES."""
    config = full_config.get_text_config()
    family = family_of(config)
    if problem := _problem_with(config, family):
        raise ModelError(f"Cannot run {name}: {problem}.")
    dtype = str(full_config.dtype or config.dtype or family.default_dtype).removeprefix("torch.")
    spec = _spec_without_weights(name, config, family, dtype)

    matrices: list[Weight] = []
    vectors: list[Weight] = []
    experts: list[Weight] = []
    for layer in range(len(spec.layers)):
        for weight in layer_weights(spec, config, family, layer):
            if len(weight.shape) == 1 or weight.name.endswith("delta_taps"):
                vectors.append(weight)
            elif ".experts." in weight.name:
                experts.append(weight)
            else:
                matrices.append(weight)

    head = spec.embedding.parts[0]
    is_text_model_tied = getattr(config, "tie_word_embeddings", False)
    if not getattr(full_config, "tie_word_embeddings", is_text_model_tied):
        head = Part(HEAD_TENSOR, head.shape)
    final_norm = Part("model.norm.weight", (spec.hidden,), offset=family.norm_offset)
    has_dense_mlp = any(matrix.name.endswith(".down") for matrix in matrices)
    return replace(
        spec,
        mlp=spec.mlp if has_dense_mlp else 0,
        matrices=(*matrices, Weight(HEAD, (head,), sensitive=True)),
        vectors=(*vectors, Weight("final_norm", (final_norm,), sensitive=final_norm.offset != 0)),
        experts=tuple(experts),
        moe=spec.moe if experts else None,
    )


def _spec_without_weights(name: str, config: Any, family: Family, dtype: Any) -> ModelSpec:
    kv_heads, head_size = _kv_shape(config, layer=0)
    ropes, layers = _ropes_and_layers(config, family)
    embedding = Part("model.embed_tokens.weight", (config.vocab_size, config.hidden_size))
    return ModelSpec(
        name=name,
        dtype=dtype if dtype in get_args(DType) else None,
        hidden=config.hidden_size,
        mlp=family.mlp(config),
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=family.attention_scale(config) or head_size**-0.5,
        gated=family.gated,
        activation=family.clamped_swiglu(config) or _ACTIVATIONS[_activation(config)],
        embedding_scale=family.embedding_scale(config),
        vocabulary=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        ropes=ropes,
        max_positions=config.max_position_embeddings,
        layers=layers,
        embedding=Weight(EMBEDDING, (embedding,)),
        matrices=(),
        vectors=(),
        moe=family.moe(config),
        gated_delta=_gated_delta_config(config),
        query_scaling=read_query_scaling(ropes[0].parameters),
        normalises_values=family.normalises_values,
        branch_multiplier=float(family.branch_multiplier(config)),
        logit_scale=float(family.logit_scale(config)),
        logit_cap=family.logit_cap(config),
    )


def _ropes_and_layers(config: Any, family: Family) -> tuple[tuple[RopeSpec, ...], tuple[LayerSpec, ...]]:
    layer_types = _layer_types(config)
    ropes: list[RopeSpec] = []
    layer_by_type = {"linear_attention": LayerSpec(recurrent=True)}
    for layer_type in ATTENTION_TYPES:
        first_layer = layer_types.index(layer_type) if layer_type in layer_types else 0
        shape = _kv_shape(config, first_layer)
        rope = _rope_spec(read_rope(config, layer_type), family, shape.head_size)
        if rope not in ropes:
            ropes.append(rope)

        layer = LayerSpec(rope=ropes.index(rope))
        if layer_type == "sliding_attention" and family.has_sliding_window:
            layer = replace(layer, window=config.sliding_window)
        if shape != _kv_shape(config, layer=0):
            layer = replace(layer, kv_heads=shape.kv_heads, head_size=shape.head_size)
        layer_by_type[layer_type] = layer
    return tuple(ropes), tuple(layer_by_type[layer_type] for layer_type in layer_types)


def _rope_spec(parameters: dict[str, Any], family: Family, head_size: int) -> RopeSpec:
    rotary_size = head_size
    # Proportional RoPE covers the whole head, with zero frequencies for the part that does not rotate.
    if family.partial_rope and parameters["rope_type"] != "proportional":
        rotary_size = int(head_size * (parameters.get("partial_rotary_factor") or 1))
    return RopeSpec(parameters, head_size=head_size, rotary_size=rotary_size)


def _kv_shape(config: Any, layer: int) -> _KVShape:
    if config.is_heterogeneous:
        config = config.per_layer_config[layer]
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return _KVShape(config.num_key_value_heads, head_size)


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _gated_delta_config(config: Any) -> GatedDeltaConfig | None:
    if "linear_attention" not in _layer_types(config):
        return None
    return GatedDeltaConfig(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )


def _problem_with(config: Any, family: Family) -> str | None:
    """Returns why the decoder cannot run this config, or None if it can."""
    layer_types = set(_layer_types(config))
    for layer_type in ATTENTION_TYPES:
        rope = read_rope(config, layer_type)
        if problem := rope_problem(rope, family.scales_queries):
            return problem
        is_partial = (
            rope.get("partial_rotary_factor") not in (1, None) and rope["rope_type"] != "proportional"
        )
        if is_partial and not family.partial_rope:
            return "it rotates only part of each head (partial_rotary_factor), which its family does not"
    if _activation(config) not in _ACTIVATIONS:
        return f"its activation {_activation(config)!r} is not one of {', '.join(_ACTIVATIONS)}"
    if "linear_attention" in layer_types and _ACTIVATIONS[_activation(config)] != "silu":
        return f"its gated-delta layers have the activation {_activation(config)!r}, and only silu works"
    shapes = {(kind, _kv_shape(config, layer)) for layer, kind in enumerate(_layer_types(config))}
    if len(shapes) > len(layer_types):
        return "its per_layer_config gives layers of one type different heads"
    kv_head_counts = [shape.kv_heads for _, shape in shapes]
    moe = family.moe(config)
    if min(config.num_hidden_layers, *kv_head_counts, family.mlp(config), moe.mlp if moe else 1) < 1:
        return "its counts of layers, KV heads and MLP units must be positive"
    if any(config.num_attention_heads % kv_heads for kv_heads in kv_head_counts):
        return "num_attention_heads is not a multiple of num_key_value_heads"
    known_types = set(ATTENTION_TYPES)
    if family.modules_of("delta_in"):
        known_types.add("linear_attention")
    if unknown_types := layer_types - known_types:
        return f"its family has no layers of type {min(unknown_types)!r}"
    if not family.has_sliding_window and "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "its layer_types name sliding_attention, which its family does not have"
    if layer_types == {"linear_attention"}:
        return "it has no attention layer"
    if getattr(config, "decoder_sparse_step", 1) < 1:
        return "decoder_sparse_step must be positive"
    if (logit_cap := family.logit_cap(config)) is not None and logit_cap <= 0:
        return "final_logit_softcapping must be positive"
    if moe and not 1 <= moe.active <= moe.experts:
        return "num_experts_per_tok must lie between one and the number of experts"
    delta = _gated_delta_config(config)
    if delta and not {delta.key_size, delta.value_size}.issubset(_DELTA_HEAD_SIZES):
        return f"the heads of its gated-delta layers must have one of the sizes {_DELTA_HEAD_SIZES}"
    if delta and (delta.key_heads < 1 or delta.value_heads % delta.key_heads):
        return "linear_num_value_heads is not a multiple of linear_num_key_heads"
    return None
