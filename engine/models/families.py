"""Model families as data: each one's tensor names, and how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from engine.core.spec import MoEConfig

Modules = Mapping[str, tuple[str, ...]]
"""For each weight of a layer, by its role in the decoder, the checkpoint's modules that it stacks."""

_LLAMA: Modules = {
    "attention_norm": ("input_layernorm",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_HEAD_NORMS: Modules = {"head_norms": ("self_attn.q_norm", "self_attn.k_norm")}
_SANDWICH_NORMS: Modules = {
    "attention_output_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "mlp_output_norm": ("post_feedforward_layernorm",),
}
_FUSED: Modules = {"qkv": ("self_attn.qkv_proj",), "gate_up": ("mlp.gate_up_proj",)}
_GATED_DELTA: Modules = {
    "delta_in": ("linear_attn.in_proj_z", "linear_attn.in_proj_qkv"),
    "delta_rates": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "delta_taps": ("linear_attn.conv1d",),
    "delta_decay": ("linear_attn.A_log", "linear_attn.dt_bias"),
    "delta_norm": ("linear_attn.norm",),
    "delta_out": ("linear_attn.out_proj",),
}
_QWEN_EXPERTS: Modules = {
    "router": ("mlp.gate",),
    "experts.gate_up": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    "experts.down": ("mlp.experts.{}.down_proj",),
}
_SHARED_EXPERT: Modules = {
    "router": ("mlp.gate", "mlp.shared_expert_gate"),
    "gate_up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "down": ("mlp.shared_expert.down_proj",),
}
_MIXTRAL_EXPERTS: Modules = {
    "router": ("block_sparse_moe.gate",),
    "experts.gate_up": ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    "experts.down": ("block_sparse_moe.experts.{}.w2",),
}


@dataclass(frozen=True, slots=True)
class Family:
    """Each function here takes the transformers config of the text model."""

    modules: Modules = field(default_factory=dict)
    """The modules that Llama lacks, or has under other names."""
    biased_roles: Callable[[Any], set[str]] = lambda config: set()
    """Which of a layer's matrices have a bias."""
    has_sliding_window: bool = True
    """Whether the config's sliding window applies."""
    partial_rope: bool = False
    """Whether the config's `partial_rotary_factor` applies."""
    norm_offset: float = 0
    """What is added to the stored scale of a norm."""
    gated: bool = False
    """Whether each query head is followed by a gate for its output."""
    attention_scale: Callable[[Any], float | None] = lambda config: None
    """None means `head_size ** -0.5`."""
    embedding_scale: Callable[[Any], float] = lambda config: 1
    mlp: Callable[[Any], int] = lambda config: config.intermediate_size
    """The width of a dense MLP."""
    moe: Callable[[Any], MoEConfig | None] = lambda config: None
    has_experts: Callable[[Any, int], bool] = lambda config, layer: True

    def modules_of(self, role: str) -> tuple[str, ...]:
        return self.modules.get(role, _LLAMA.get(role, ()))


def _attention_biases(config: Any) -> set[str]:
    return {"qkv", "out"} if config.attention_bias else set()


def _llama_biases(config: Any) -> set[str]:
    roles = _attention_biases(config)
    if config.mlp_bias:
        roles |= {"gate_up", "down"}
    return roles


def _qwen_moe(config: Any, shared: bool) -> MoEConfig:
    return MoEConfig(
        experts=config.num_experts,
        active=config.num_experts_per_tok,
        mlp=config.moe_intermediate_size,
        normalised=getattr(config, "norm_topk_prob", True),
        shared=shared,
    )


def _mixtral_moe(config: Any) -> MoEConfig:
    return MoEConfig(
        experts=config.num_local_experts,
        active=config.num_experts_per_tok,
        mlp=config.intermediate_size,
        normalised=getattr(config, "norm_topk_prob", True),
        shared=False,
    )


_GEMMA3 = Family(
    modules={**_HEAD_NORMS, **_SANDWICH_NORMS},
    biased_roles=_attention_biases,
    norm_offset=1,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    embedding_scale=lambda config: config.hidden_size**0.5,
)
_QWEN3_5 = Family(
    modules={**_HEAD_NORMS, **_GATED_DELTA},
    biased_roles=_attention_biases,
    has_sliding_window=False,
    partial_rope=True,
    norm_offset=1,
    gated=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    modules={**_QWEN3_5.modules, **_QWEN_EXPERTS, **_SHARED_EXPERT},
    mlp=lambda config: config.shared_expert_intermediate_size,
    moe=lambda config: _qwen_moe(config, shared=True),
)

FAMILIES = {
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "llama": Family(biased_roles=_llama_biases, has_sliding_window=False),
    "mistral": Family(),
    # This is what transformers calls a Mistral that has `layer_types`.
    "ministral": Family(),
    "mixtral": Family(modules=_MIXTRAL_EXPERTS, moe=_mixtral_moe),
    "phi3": Family(modules=_FUSED, partial_rope=True),
    "qwen2": Family(biased_roles=lambda config: {"qkv"}),
    "qwen3": Family(modules=_HEAD_NORMS, biased_roles=_attention_biases),
    "qwen3_moe": Family(
        modules={**_HEAD_NORMS, **_QWEN_EXPERTS},
        biased_roles=_attention_biases,
        moe=lambda config: _qwen_moe(config, shared=False),
        has_experts=lambda config, layer: (
            layer not in (config.mlp_only_layers or ()) and (layer + 1) % config.decoder_sparse_step == 0
        ),
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
}
"""The supported families, by the `model_type` of config.json."""
