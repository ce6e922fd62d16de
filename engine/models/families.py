"""Model families as data: what each calls its tensors, and where it departs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from engine.core.spec import MoEConfig

Modules = Mapping[str, tuple[str, ...]]
"""For each role in a layer, the checkpoint's modules that are stacked to fill it."""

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
    "attended_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "down_norm": ("post_feedforward_layernorm",),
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
    """Its functions are given the transformers config of the text model."""

    modules: Modules = field(default_factory=dict)
    """Those that Llama lacks, or names otherwise."""
    biased: Callable[[Any], set[str]] = lambda config: set()
    """Which of a layer's matrices have a bias."""
    windowed: bool = True
    """Whether the config's sliding window applies."""
    partial_rope: bool = False
    """Whether its `partial_rotary_factor` does."""
    norm_offset: float = 0
    """What is added to the stored scale of a norm."""
    gated: bool = False
    """Whether each query head is followed by a gate for its output."""
    attention_scale: Callable[[Any], float | None] = lambda config: None
    """If it is not one over the root of a head's size."""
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
    return _attention_biases(config) | ({"gate_up", "down"} if config.mlp_bias else set())


def _qwen_mixture(config: Any, shared: bool) -> MoEConfig:
    return MoEConfig(
        experts=config.num_experts,
        active=config.num_experts_per_tok,
        mlp=config.moe_intermediate_size,
        normalised=getattr(config, "norm_topk_prob", True),
        shared=shared,
    )


def _mixtral_mixture(config: Any) -> MoEConfig:
    return MoEConfig(
        experts=config.num_local_experts,
        active=config.num_experts_per_tok,
        mlp=config.intermediate_size,
        normalised=getattr(config, "norm_topk_prob", True),
        shared=False,
    )


_GEMMA3 = Family(
    {**_HEAD_NORMS, **_SANDWICH_NORMS},
    _attention_biases,
    norm_offset=1,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    embedding_scale=lambda config: config.hidden_size**0.5,
)
_QWEN3_5 = Family(
    {**_HEAD_NORMS, **_GATED_DELTA},
    _attention_biases,
    windowed=False,
    partial_rope=True,
    norm_offset=1,
    gated=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    modules={**_QWEN3_5.modules, **_QWEN_EXPERTS, **_SHARED_EXPERT},
    mlp=lambda config: config.shared_expert_intermediate_size,
    moe=lambda config: _qwen_mixture(config, shared=True),
)

FAMILIES = {
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "llama": Family(biased=_llama_biases, windowed=False),
    "mistral": Family(),
    "ministral": Family(),  # what transformers calls a Mistral with `layer_types`
    "mixtral": Family(_MIXTRAL_EXPERTS, moe=_mixtral_mixture),
    "phi3": Family(_FUSED, partial_rope=True),
    "qwen2": Family(biased=lambda config: {"qkv"}),
    "qwen3": Family(_HEAD_NORMS, _attention_biases),
    "qwen3_moe": Family(
        {**_HEAD_NORMS, **_QWEN_EXPERTS},
        _attention_biases,
        moe=lambda config: _qwen_mixture(config, shared=False),
        has_experts=lambda config, layer: (
            layer not in (config.mlp_only_layers or ()) and (layer + 1) % config.decoder_sparse_step == 0
        ),
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
}
"""By the `model_type` of config.json."""
