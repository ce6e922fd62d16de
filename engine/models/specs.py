"""Builds a ModelSpec from a transformers config."""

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
_LAYER_NORMS = ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm")
_FULL_PRECISION_ROLES = ("router", "delta_rates", "delta_taps", "delta_decay", "delta_norm")
_DELTA_HEAD_SIZES = (16, 32, 64, 128)

Shapes = dict[str, list[tuple[int, ...]]]
"""For each weight of a layer, in the order of a pass, the shapes of the tensors that it stacks."""


def build_spec(name: str, full_config: Any) -> ModelSpec:
    """The config's `model_type` must be in FAMILIES. Of a multimodal model, only the text model counts."""
    family = FAMILIES[full_config.model_type]
    config = full_config.get_text_config()
    if problem := _problem_with(config, family):
        raise ModelError(f"Cannot run {name}: {problem}.")
    dtype = str(full_config.dtype or config.dtype).removeprefix("torch.")
    spec = _spec_without_weights(name, config, family, dtype)

    matrices: list[Weight] = []
    vectors: list[Weight] = []
    experts: list[Weight] = []
    for layer in range(len(spec.layers)):
        for weight in _layer_weights(spec, config, family, layer):
            if ".experts." in weight.name:
                experts.append(weight)
            elif len(weight.shape) == 2 and not weight.name.endswith("delta_taps"):
                matrices.append(weight)
            else:
                vectors.append(weight)

    head = spec.embedding.parts[0]
    if not getattr(full_config, "tie_word_embeddings", config.tie_word_embeddings):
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
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    ropes = read_ropes(config)
    window = config.sliding_window if family.has_sliding_window else None
    layer_by_type = {
        "full_attention": LayerSpec(),
        "sliding_attention": LayerSpec(window, rope=len(ropes) - 1),
        "linear_attention": LayerSpec(recurrent=True),
    }
    rotary_size = head_size
    # Proportional RoPE covers the whole head, with zero frequencies for the part that does not rotate.
    if family.partial_rope and ropes[0]["rope_type"] != "proportional":
        rotary_size = int(head_size * (ropes[0].get("partial_rotary_factor") or 1))
    embedding = Part("model.embed_tokens.weight", (config.vocab_size, config.hidden_size))
    return ModelSpec(
        name=name,
        dtype=dtype if dtype in get_args(DType) else None,
        hidden=config.hidden_size,
        mlp=family.mlp(config),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        rotary_size=rotary_size,
        attention_scale=family.attention_scale(config) or head_size**-0.5,
        gated=family.gated,
        activation=_ACTIVATIONS[_activation(config)],
        embedding_scale=family.embedding_scale(config),
        vocabulary=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        ropes=ropes,
        max_positions=config.max_position_embeddings,
        layers=tuple(layer_by_type[kind] for kind in _layer_types(config)),
        embedding=Weight(EMBEDDING, (embedding,)),
        matrices=(),
        vectors=(),
        moe=family.moe(config),
        gated_delta=_gated_delta_config(config),
    )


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


def _attention_shapes(spec: ModelSpec, layer: int) -> Shapes:
    hidden = spec.hidden
    delta = spec.gated_delta
    if delta and spec.layers[layer].recurrent:
        return {
            "delta_in": [(delta.values, hidden), (delta.channels, hidden)],
            "delta_rates": [(delta.value_heads, hidden)] * 2,
            "delta_taps": [(delta.channels, delta.taps)],
            "delta_decay": [(delta.value_heads,)] * 2,
            "delta_norm": [(delta.value_size,)],
            "delta_out": [(hidden, delta.values)],
        }
    query_width = spec.heads * spec.head_size
    kv_width = spec.kv_heads * spec.head_size
    q_proj_rows = 2 * query_width if spec.gated else query_width
    return {
        "qkv": [(q_proj_rows, hidden), (kv_width, hidden), (kv_width, hidden)],
        "head_norms": [(spec.head_size,)] * 2,
        "out": [(hidden, query_width)],
    }


def _mlp_shapes(spec: ModelSpec, has_experts: bool) -> Shapes:
    hidden = spec.hidden
    moe = spec.moe
    dense_shapes: Shapes = {"gate_up": [(spec.mlp, hidden)] * 2, "down": [(hidden, spec.mlp)]}
    if moe is None or not has_experts:
        return dense_shapes

    moe_shapes: Shapes = {
        "router": [(moe.experts, hidden)],
        "experts.gate_up": [(moe.mlp, hidden)] * 2,
        "experts.down": [(hidden, moe.mlp)],
    }
    if not moe.shared:
        return moe_shapes
    # The shared expert is the dense MLP, and its gate is one more row of the router.
    moe_shapes["router"].append((1, hidden))
    return dense_shapes | moe_shapes


def _layer_weights(spec: ModelSpec, config: Any, family: Family, layer: int) -> Iterator[Weight]:
    shapes_by_role: Shapes = {role: [(spec.hidden,)] for role in _LAYER_NORMS}
    shapes_by_role |= _attention_shapes(spec, layer)
    shapes_by_role |= _mlp_shapes(spec, family.has_experts(config, layer))

    for role, shapes in shapes_by_role.items():
        modules = _modules(spec, family, layer, role, shapes)
        if not modules:
            continue
        offset = family.norm_offset if role in (*_LAYER_NORMS, "head_norms") else 0
        # `A_log` and `dt_bias` are parameters, not modules.
        suffix = "" if role == "delta_decay" else ".weight"
        parts_by_name = {role: tuple(Part(name + suffix, shape, offset=offset) for name, shape in modules)}
        if role in family.biased_roles(config):
            parts_by_name[f"{role}.bias"] = tuple(Part(f"{name}.bias", shape[:1]) for name, shape in modules)

        is_sensitive = offset != 0 or role in _FULL_PRECISION_ROLES
        for name, parts in parts_by_name.items():
            if role == "qkv" and spec.gated:
                parts = _with_gates_last(parts, spec.head_size)
            yield Weight(f"{layer}.{name}", parts, layer, sensitive=is_sensitive)


def _modules(
    spec: ModelSpec, family: Family, layer: int, role: str, shapes: list[tuple[int, ...]]
) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the name and shape of each module that the role's weight stacks, if the family has it."""
    names = [f"model.layers.{layer}.{module}" for module in family.modules_of(role)]
    if not names:
        return []
    # Some checkpoints have them stacked already.
    if len(names) < len(shapes):
        total_rows = sum(shape[0] for shape in shapes)
        shapes = [(total_rows, *shapes[0][1:])]
    modules = list(zip(names, shapes, strict=True))
    if spec.moe and role.startswith("experts."):
        return [(name.format(expert), shape) for expert in range(spec.moe.experts) for name, shape in modules]
    return modules


def _with_gates_last(parts: tuple[Part, ...], head_size: int) -> tuple[Part, ...]:
    """`q_proj` has each head's query followed by its gate. This moves the gates after the values."""
    q_proj, *keys_and_values = parts
    heads = [replace(q_proj, span=range(row, row + head_size)) for row in q_proj.rows[::head_size]]
    queries = heads[::2]
    gates = heads[1::2]
    return (*queries, *keys_and_values, *gates)


def _problem_with(config: Any, family: Family) -> str | None:
    """Returns why the decoder cannot run this config, or None if it can."""
    layer_types = set(_layer_types(config))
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
    if "linear_attention" in layer_types and _ACTIVATIONS[_activation(config)] != "silu":
        return f"its gated-delta layers have the activation {_activation(config)!r}, and only silu works"
    if min(config.num_hidden_layers, config.num_key_value_heads, family.mlp(config)) < 1:
        return "its counts of layers, KV heads and MLP units must be positive"
    if config.num_attention_heads % config.num_key_value_heads:
        return "num_attention_heads is not a multiple of num_key_value_heads"
    known_types = {"full_attention", "sliding_attention"}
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
    moe = family.moe(config)
    if moe and not 1 <= moe.active <= moe.experts:
        return "num_experts_per_tok must lie between one and the number of experts"
    delta = _gated_delta_config(config)
    if delta and not {delta.key_size, delta.value_size}.issubset(_DELTA_HEAD_SIZES):
        return f"the heads of its gated-delta layers must have one of the sizes {_DELTA_HEAD_SIZES}"
    if delta and (delta.key_heads < 1 or delta.value_heads % delta.key_heads):
        return "linear_num_value_heads is not a multiple of linear_num_key_heads"
    return None
