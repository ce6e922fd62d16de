"""Builds the specs of the drafters that ship with models: Qwen's MTP heads, and Gemma 4's assistants."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from engine.core.errors import ModelError
from engine.core.spec import DrafterConfig, ModelSpec, Part, Weight
from engine.models.families import family_of
from engine.models.specs import build_spec

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


def build_mtp_spec(target: ModelSpec, full_config: Any) -> ModelSpec | None:
    """Returns None unless the config describes a head of one layer that shares the target's embedding."""
    config = deepcopy(full_config.get_text_config())
    family = family_of(config)
    has_one_layer = getattr(config, "mtp_num_hidden_layers", 0) == 1
    if not family.has_mtp_head or not has_one_layer or getattr(config, "mtp_use_dedicated_embeddings", False):
        return None
    config.num_hidden_layers = 1
    config.layer_types = ["full_attention"]
    spec = build_spec(target.name, config)

    def in_head(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(replace(weight, parts=tuple(map(_in_mtp_head, weight.parts))) for weight in weights)

    def norm(name: str, module: str) -> Weight:
        return Weight(
            name, (Part(f"mtp.{module}.weight", (spec.hidden,), offset=family.norm_offset),), sensitive=True
        )

    projection = Weight("input_projection", (Part("mtp.fc.weight", (spec.hidden, 2 * spec.hidden)),), layer=0)
    norms = (norm("embedding_norm", "pre_fc_norm_embedding"), norm("state_norm", "pre_fc_norm_hidden"))
    return replace(
        spec,
        dtype=target.dtype,
        # The last matrix is the output head.
        matrices=(projection, *in_head(spec.matrices[:-1])),
        experts=in_head(spec.experts),
        vectors=(*norms, *in_head(spec.vectors)),
        drafter=DrafterConfig("mtp", target_hidden=spec.hidden),
        # Tools often leave the head unquantised without saying so. Its tensors show which it is.
        quant_config=target.quant_config,
    )


def _in_mtp_head(part: Part) -> Part:
    return replace(part, name=part.name.replace("model.", "mtp.", 1))


def assistant_text_fields(model: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of an ordinary Gemma 4 with the assistant's layers."""
    if fields.get("use_ordered_embeddings"):
        raise ModelError(
            f"Cannot run {model}: it sets use_ordered_embeddings, which Headrace does not apply."
        )
    text_fields = fields.get("text_config")
    if not isinstance(text_fields, dict) or not isinstance(fields.get("backbone_hidden_size"), int):
        raise ModelError(f"The config.json of {model} needs a text_config and a backbone_hidden_size.")
    outer_keys = ("dtype", "torch_dtype", "quantization", "quantization_config")
    return {
        "model_type": fields["model_type"].replace("_assistant", "_text"),
        **text_fields,
        **{key: fields[key] for key in outer_keys if fields.get(key)},
        "tie_word_embeddings": fields.get("tie_word_embeddings", True),
        "num_kv_shared_layers": 0,
    }


def as_assistant(spec: ModelSpec, target_hidden: int) -> ModelSpec:
    """Turns the spec of that Gemma 4 into the assistant's, which projects neither keys nor values."""

    def without_kv(weight: Weight) -> Weight:
        if weight.name.endswith((".qkv", ".qkv.bias")):
            return replace(weight, parts=weight.parts[:1])
        if weight.name.endswith(".head_norms"):
            # The kernel wants a scale for the keys too.
            return replace(weight, parts=weight.parts[:1] * 2)
        return weight

    *layer_matrices, head = map(without_kv, spec.matrices)
    into = Weight("input_projection", (Part("pre_projection.weight", (spec.hidden, 2 * target_hidden)),))
    out_of = Weight("output_projection", (Part("post_projection.weight", (target_hidden, spec.hidden)),))
    return replace(
        spec,
        matrices=(into, *layer_matrices, out_of, head),
        vectors=tuple(map(without_kv, spec.vectors)),
        embedding_scale=target_hidden**0.5,
        logit_cap=None,
        drafter=DrafterConfig("assistant", target_hidden),
    )
