"""Model families as data: each one's tensor names, and how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from engine.core.sizes import DType
from engine.core.spec import ClampedSwiGLU, MoEConfig, SharedExpert

Modules = Mapping[str, tuple[str, ...]]
"""For each weight of a layer, by its role in the decoder, the checkpoint's modules that it stacks."""

BARE_PARAMETERS = ("A_log", "dt_bias", "sinks", "layer_scalar", "router.scale", "per_expert_scale")
"""Names in `Modules` that end like this are tensors, and not modules that have a `weight`."""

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
_FUSED_GATED_DELTA: Modules = {
    "delta_in": ("linear_attn.in_proj_qkvz",),
    "delta_rates": ("linear_attn.in_proj_ba",),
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
_GRANITE_EXPERTS: Modules = {
    "router": ("block_sparse_moe.router.layer",),
    "experts.gate_up": ("block_sparse_moe.experts.{}.gate_proj", "block_sparse_moe.experts.{}.up_proj"),
    "experts.down": ("block_sparse_moe.experts.{}.down_proj",),
}
_GEMMA4_EXPERTS: Modules = {
    "mlp_norm": ("pre_feedforward_layernorm", "pre_feedforward_layernorm_2", "router.scale"),
    "router": ("router.proj",),
    "expert_scales": ("router.per_expert_scale",),
    "experts.gate_up": ("experts.{}.gate_proj", "experts.{}.up_proj"),
    "experts.down": ("experts.{}.down_proj",),
    "moe_output_norms": ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
}


@dataclass(frozen=True, slots=True)
class Family:
    """Each function here takes the transformers config of the text model."""

    modules: Modules = field(default_factory=dict)
    """The modules that Llama lacks, or has under other names."""
    applied_keys: tuple[str, ...] = ()
    """The keys in `engine.models.config_keys` that this family applies, and others refuse."""
    supported_values: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Keys that transformers applies to this family, and the only values of them that the decoder can."""
    default_dtype: DType | None = None
    """The type of the published checkpoints, if their configs name none."""
    biased_roles: Callable[[Any], set[str]] = lambda config: set()
    """Which of a layer's matrices have a bias."""
    has_sliding_window: bool = True
    """Whether the config's sliding window applies."""
    partial_rope: bool = False
    """Whether the config's `partial_rotary_factor` applies."""
    scales_queries: bool = False
    """Whether RoPE's `llama_4_scaling_beta` applies."""
    norm_offset: float = 0
    """What is added to the stored scale of a norm."""
    gated: bool = False
    """Whether each query head is followed by a gate for its output."""
    normalises_values: bool = False
    keys_are_values: Callable[[Any, int], bool] = lambda config, layer: False
    """Whether a layer's `k_proj` gives its values too."""
    attention_scale: Callable[[Any], float | None] = lambda config: None
    """None means `head_size ** -0.5`."""
    embedding_scale: Callable[[Any], float] = lambda config: 1
    branch_multiplier: Callable[[Any], float] = lambda config: 1
    logit_scale: Callable[[Any], float] = lambda config: 1
    logit_cap: Callable[[Any], float | None] = lambda config: None
    clamped_swiglu: Callable[[Any], ClampedSwiGLU | None] = lambda config: None
    """None means the config's activation."""
    mlp: Callable[[Any], int] = lambda config: config.intermediate_size
    """The width of a dense MLP."""
    moe: Callable[[Any], MoEConfig | None] = lambda config: None
    has_experts: Callable[[Any, int], bool] = lambda config, layer: True
    has_mtp_head: bool = False
    """Whether the config's `mtp_num_hidden_layers` describes a head like Qwen3.5's."""

    def modules_of(self, role: str) -> tuple[str, ...]:
        return self.modules.get(role, _LLAMA.get(role, ()))


def _attention_biases(config: Any) -> set[str]:
    return {"qkv", "out"} if config.attention_bias else set()


def _llama_biases(config: Any) -> set[str]:
    roles = _attention_biases(config)
    if config.mlp_bias:
        roles |= {"gate_up", "down"}
    return roles


def _qwen_moe(config: Any, shared: SharedExpert | None = None) -> MoEConfig:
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
    )


def _gemma4_moe(config: Any) -> MoEConfig:
    return MoEConfig(
        experts=config.num_experts or 0,
        active=config.top_k_experts or 0,
        mlp=config.moe_intermediate_size or 0,
        normalised=True,
        shared="normed",
        router_scale=config.hidden_size**-0.5,
    )


def _gpt_oss_swiglu(config: Any) -> ClampedSwiGLU:
    # Older versions of transformers have no defaults for these in the config.
    return ClampedSwiGLU(
        alpha=float(getattr(config, "swiglu_alpha", 1.702)),
        limit=float(getattr(config, "swiglu_limit", 7.0)),
    )


_GEMMA3 = Family(
    modules={**_HEAD_NORMS, **_SANDWICH_NORMS},
    biased_roles=_attention_biases,
    norm_offset=1,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    embedding_scale=lambda config: config.hidden_size**0.5,
)
_GEMMA4 = Family(
    modules={**_HEAD_NORMS, **_SANDWICH_NORMS, "residual_scale": ("layer_scalar",)},
    applied_keys=(
        "attention_k_eq_v",
        "enable_moe_block",
        "final_logit_softcapping",
        "global_head_dim",
        "per_layer_config",
        "use_bidirectional_attention",
    ),
    supported_values={
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        # With "vision", only the tokens of an image see later ones.
        "use_bidirectional_attention": ("vision",),
    },
    biased_roles=_attention_biases,
    normalises_values=True,
    keys_are_values=lambda config, layer: (
        config.attention_k_eq_v and config.layer_types[layer] == "full_attention"
    ),
    attention_scale=lambda config: 1,
    embedding_scale=lambda config: config.hidden_size**0.5,
    logit_cap=lambda config: config.final_logit_softcapping,
)
_GEMMA4_MOE = replace(_GEMMA4, modules={**_GEMMA4.modules, **_GEMMA4_EXPERTS}, moe=_gemma4_moe)
_GPT_OSS = Family(
    modules={**_QWEN_EXPERTS, "router": ("mlp.router",), "sinks": ("self_attn.sinks",)},
    applied_keys=("swiglu_alpha", "swiglu_limit"),
    supported_values={"hidden_act": ("silu", "swish")},
    default_dtype="bfloat16",
    biased_roles=lambda config: _attention_biases(config) | {"router", "experts.gate_up", "experts.down"},
    clamped_swiglu=_gpt_oss_swiglu,
    moe=_mixtral_moe,
)
_GRANITE_MOE = Family(
    modules=_GRANITE_EXPERTS,
    applied_keys=("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"),
    biased_roles=_attention_biases,
    has_sliding_window=False,
    attention_scale=lambda config: config.attention_multiplier,
    embedding_scale=lambda config: config.embedding_multiplier,
    branch_multiplier=lambda config: config.residual_multiplier,
    logit_scale=lambda config: 1 / config.logits_scaling,
    moe=_mixtral_moe,
)
_QWEN3 = Family(modules=_HEAD_NORMS, biased_roles=_attention_biases)
_QWEN3_MOE = replace(
    _QWEN3,
    modules={**_HEAD_NORMS, **_QWEN_EXPERTS},
    moe=_qwen_moe,
    has_experts=lambda config, layer: (
        layer not in (config.mlp_only_layers or ()) and (layer + 1) % config.decoder_sparse_step == 0
    ),
)
_QWEN3_5 = Family(
    modules={**_HEAD_NORMS, **_GATED_DELTA},
    biased_roles=_attention_biases,
    has_sliding_window=False,
    partial_rope=True,
    norm_offset=1,
    gated=True,
    has_mtp_head=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    modules={**_QWEN3_5.modules, **_QWEN_EXPERTS, **_SHARED_EXPERT},
    mlp=lambda config: config.shared_expert_intermediate_size,
    moe=lambda config: _qwen_moe(config, shared="gated"),
)
_QWEN3_NEXT = replace(
    _QWEN3_5_MOE,
    modules={**_QWEN3_5_MOE.modules, **_FUSED_GATED_DELTA},
    # A layer without experts would have a dense MLP of another width than the shared expert's.
    supported_values={"mlp_only_layers": ([],), "decoder_sparse_step": (1,)},
)

FAMILIES = {
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": _GPT_OSS,
    "granitemoe": _GRANITE_MOE,
    "llama": Family(biased_roles=_llama_biases, has_sliding_window=False),
    "mistral": Family(),
    # This is what transformers calls a Mistral that has `layer_types`.
    "ministral": Family(),
    "ministral3": Family(scales_queries=True),
    "mixtral": Family(modules=_MIXTRAL_EXPERTS, moe=_mixtral_moe),
    "phi3": Family(modules=_FUSED, partial_rope=True),
    "qwen2": Family(biased_roles=lambda config: {"qkv"}),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl_text": replace(_QWEN3, has_sliding_window=False),
    "qwen3_vl_moe_text": replace(_QWEN3_MOE, has_sliding_window=False),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
}
"""The supported families, by the `model_type` of the text model."""

_MULTIMODAL_TYPES = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
)
MODEL_TYPES = sorted([*FAMILIES, *_MULTIMODAL_TYPES])
"""What the `model_type` of config.json may be."""


def family_of(config: Any) -> Family:
    """`config` is a text model's, and its `model_type` must be in FAMILIES."""
    family = FAMILIES[config.model_type]
    if family is _GEMMA4 and getattr(config, "enable_moe_block", False):
        return _GEMMA4_MOE
    return family
