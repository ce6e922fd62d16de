"""Lists a layer's weights by their roles in the decoder, with the checkpoint's tensors that make each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.core.spec import ModelSpec, Part, Weight
from engine.models.families import BARE_PARAMETERS, Family

_LAYER_NORMS = ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm")
_FULL_PRECISION_ROLES = ("router", "delta_rates", "delta_taps", "delta_decay", "delta_norm")

Shapes = dict[str, list[tuple[int, ...]]]
"""For each weight of a layer, in the order of a pass, the shapes of the tensors that it stacks."""


def layer_weights(spec: ModelSpec, config: Any, family: Family, layer: int) -> Iterator[Weight]:
    """Leaves out the roles for which the family names no module."""
    shapes_by_role: Shapes = {role: [(spec.hidden,)] for role in _LAYER_NORMS}
    shapes_by_role |= _attention_shapes(spec, layer)
    shapes_by_role |= _mlp_shapes(spec, family.has_experts(config, layer))
    shapes_by_role["residual_scale"] = [(1,)]

    for role, shapes in shapes_by_role.items():
        modules = _modules(spec, family, layer, role, shapes)
        if not modules:
            continue
        if role == "qkv" and family.keys_are_values(config, layer):
            q_proj, k_proj, _ = modules
            modules = [q_proj, k_proj, k_proj]

        offset = family.norm_offset if role in (*_LAYER_NORMS, "head_norms") else 0
        is_sensitive = offset != 0 or role in _FULL_PRECISION_ROLES
        parts = tuple(Part(_tensor_name(name), shape, offset=offset) for name, shape in modules)
        yield Weight(f"{layer}.{role}", _in_decoder_order(spec, role, parts), layer, sensitive=is_sensitive)
        if role in family.biased_roles(config):
            parts = tuple(Part(f"{name}.bias", shape[:1]) for name, shape in modules)
            yield Weight(f"{layer}.{role}.bias", _in_decoder_order(spec, role, parts), layer)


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
    group = next(group for group in spec.attention_groups if layer in group.layers)
    query_width = spec.attention_width(group)
    kv_width = group.kv_heads * group.head_size
    q_proj_rows = 2 * query_width if spec.gated else query_width
    return {
        "qkv": [(q_proj_rows, hidden), (kv_width, hidden), (kv_width, hidden)],
        "head_norms": [(group.head_size,)] * 2,
        "sinks": [(spec.heads,)],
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
        "expert_scales": [(moe.experts,)],
        "experts.gate_up": [(moe.mlp, hidden)] * 2,
        "experts.down": [(hidden, moe.mlp)],
    }
    if moe.shared is None:
        return moe_shapes
    if moe.shared == "gated":
        # The shared expert's gate is one more row of the router.
        moe_shapes["router"].append((1, hidden))
    else:
        moe_shapes["mlp_norm"] = [(hidden,)] * 3
        moe_shapes["moe_output_norms"] = [(hidden,)] * 2
    return dense_shapes | moe_shapes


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


def _tensor_name(module: str) -> str:
    return module if module.endswith(BARE_PARAMETERS) else f"{module}.weight"


def _in_decoder_order(spec: ModelSpec, role: str, parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """Sorts by kind the rows that a checkpoint has head by head."""
    if role == "qkv" and spec.gated:
        q_proj, *keys_and_values = parts
        queries, gates = _split_heads(q_proj, [spec.head_size] * 2)
        return (*queries, *keys_and_values, *gates)

    delta = spec.gated_delta
    if delta is None or len(parts) > 1:
        return parts
    # A fused projection has each key head's rows together with those of its value heads.
    values_per_key = delta.value_heads // delta.key_heads
    if role == "delta_in":
        widths = [delta.key_size] * 2 + [values_per_key * delta.value_size] * 2
        queries, keys, values, gates = _split_heads(parts[0], widths)
        return (*gates, *queries, *keys, *values)
    if role == "delta_rates":
        write_rates, decay_rates = _split_heads(parts[0], [values_per_key] * 2)
        return (*write_rates, *decay_rates)
    return parts


def _split_heads(part: Part, widths: Sequence[int]) -> list[list[Part]]:
    """Each head of the part has so many rows of each kind. Returns every head's rows, for each kind."""
    kinds = []
    offset = 0
    for width in widths:
        first_rows = part.rows[offset :: sum(widths)]
        kinds.append([replace(part, span=range(row, row + width)) for row in first_rows])
        offset += width
    return kinds
